// A link to an artifact. A browser sends no token with a link, so with one the page fetches the file itself.

import { fill, h } from "../common/dom.js";
import { percent, size } from "../common/format.js";
import { artifactPath, request, urlOf } from "./api.js";
import { token } from "./token.js";

const KEPT_MILLISECONDS = 60_000;

/** `attempt` runs an action, and shows its error. */
export function downloadLink(id, { name, size: bytes }, isPrimary, attempt) {
  const label = name.endsWith(".whl") ? "Python wheel" : name; // A wheel's own name is too long for a button.
  const [path, text] = [artifactPath(id, name), isPrimary ? `Download ${label} (${size(bytes)})` : label];
  const link = h(isPrimary ? "a.button.primary" : "a.button", { href: urlOf(path), download: name, onclick }, text);

  async function onclick(event) {
    if (!token()) return;
    event.preventDefault();
    if (link.ariaBusy) return;
    link.ariaBusy = "true";
    await attempt(save);
    fill(link, text).ariaBusy = null;
  }

  async function save() {
    const blob = await request("GET", path, { onProgress: (share) => fill(link, `${label}: ${percent(share)}`) });
    const saved = h("a", { href: URL.createObjectURL(blob), download: name });
    saved.click();
    setTimeout(() => URL.revokeObjectURL(saved.href), KEPT_MILLISECONDS);
  }

  return link;
}
