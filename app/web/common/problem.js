import { h } from "./dom.js";

/** Shows an RFC 9457 problem. */
export function problemView({ title, code, detail }, ...more) {
  return h("div.problem", { role: "alert" }, h("h2", title, code && h("code", code)), h("p", detail), more);
}
