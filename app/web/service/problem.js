// Shows lasting errors. Transient errors, which the page waits out, are in trouble.js.

import { h } from "../common/dom.js";
import { problemView } from "../common/problem.js";

const QUOTAS = ["storage_full", "too_many_jobs"];

/** Returns the view of an error, or null for a request that the page aborted itself, as on leaving a screen. */
export function errorView(error) {
  if (error.name === "AbortError") return null;
  if (!error.problem) console.error(error);
  const remedy = QUOTAS.includes(error.problem?.code) && h("p", h("a", { href: "#/jobs" }, "Go to your jobs"));
  return problemView(error.problem ?? { title: "The page failed", detail: String(error) }, remedy);
}

/**
 * Awaits background work, and ignores the service's refusal of it. The screen's own requests are refused for the same
 * cause, and the screen reports that.
 */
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
