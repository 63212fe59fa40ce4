// The API token, which is kept for as long as the tab.

const KEY = "kiln-token";

/** This emits `refused` when the service wants another token, and `entered` when the user has given one. */
export const tokenEvents = new EventTarget();

export function token() {
  return sessionStorage.getItem(KEY);
}

export function authorization() {
  return token() ? { Authorization: `Bearer ${token()}` } : {};
}

export function enterToken(value) {
  sessionStorage.setItem(KEY, value);
  tokenEvents.dispatchEvent(new Event("entered"));
}

/** Reloading leaves nothing of the tenant's on the screen or in the form. */
export function forgetToken() {
  sessionStorage.removeItem(KEY);
  location.reload();
}

/** Waits until there is a token to try in place of one that was `refused`. */
export async function replacementOf(refused, why, signal) {
  signal?.throwIfAborted();
  if (token() !== refused) return;
  tokenEvents.dispatchEvent(new CustomEvent("refused", { detail: why }));
  await new Promise((resolve) => {
    tokenEvents.addEventListener("entered", resolve, { once: true });
    signal?.addEventListener("abort", resolve, { once: true });
  });
}
