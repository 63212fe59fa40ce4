// The corner of the header that says who is signed in, and the dialog that asks for a token.

import { fill, h, linkButton } from "../common/dom.js";
import { json } from "./api.js";
import { confirmed } from "./dialog.js";
import { enterToken, forgetToken, token, tokenEvents } from "./token.js";

export const account = h("div.account", { role: "group", "aria-label": "Account" });

// The dialog opens by itself once for each token that is refused. After that, only the button opens it.
let hasAsked = false;

tokenEvents.addEventListener("refused", ({ detail: why }) => {
  if (hasAsked) return;
  hasAsked = true;
  fill(
    account,
    h("span", "Not signed in"),
    linkButton("Sign in", () => signIn(why)),
  );
  signIn(why);
});

export async function showAccount(signal) {
  const me = await json("GET", "/v1/me", { signal });
  if (me.token === null) return fill(account, h("span", "No sign-in: this service has no tokens"));
  const about = [me.token, me.operator && "operator"].filter(Boolean).join(", ");
  const who = h("span.cut", "Signed in as ", h("b", me.tenant), about && ` (${about})`);
  return fill(account, who, linkButton("Sign out", forgetToken));
}

async function signIn(why) {
  const input = h("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
    title: "A token has only ASCII characters, and no spaces.",
  });
  const hint = token() ? h("p", { role: "alert" }, why) : h("p", "Make one with ", h("code", "kiln token create"), ".");
  if (!(await confirmed("This service needs a token", [hint, h("label.field", "Token", input)], "Continue"))) return;
  hasAsked = false;
  fill(account);
  enterToken(input.value.trim());
}
