// Errors that do not pass by themselves. Those that do are in trouble.js.

import { h } from "../common/dom.js";
import { problemView } from "../common/problem.js";

const QUOTAS = ["storage_full", "too_many_jobs"];

/** A request that the page gave up itself, as on leaving a screen, is no error. */
export function errorView(error) {
  if (error.name === "AbortError") return null;
  if (!error.problem) console.error(error);
  const remedy = QUOTAS.includes(error.problem?.code) && h("p", h("a", { href: "#/jobs" }, "Go to your jobs"));
  return problemView(error.problem ?? { title: "The page failed", detail: String(error) }, remedy);
}

/** For work in the background. What refuses its requests refuses the screen's own too, and the screen reports that. */
export async function unlessRefused(work) {
  try {
    await work;
  } catch (error) {
    if (!error.problem && error.name !== "AbortError") throw error;
  }
}

export function logView(log) {
  return h("pre.log", { tabindex: 0, "aria-label": "Log" }, log || "The log is empty.");
}
