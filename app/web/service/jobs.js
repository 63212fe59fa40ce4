// The list of jobs, newest first.

import { badge, fill, h } from "../common/dom.js";
import { duration } from "../common/format.js";
import { table } from "../common/table.js";
import { hasEnded, json, watch } from "./api.js";
import { errorView } from "./problem.js";

export async function showJobs(main, signal) {
  document.title = "Jobs · Tensorkiln";
  const [jobs, list] = [[], h("div")];
  let cursor = null;
  const more = h("button", { type: "button", onclick: () => load().catch(fail) }, "Older jobs");
  const fail = (error) => signal.aborted || main.append(errorView(error));

  async function load() {
    const page = await json("GET", `/v1/jobs?${new URLSearchParams(cursor ? { cursor } : {})}`, { signal });
    jobs.push(...page.jobs);
    cursor = page.next_cursor;
    more.hidden = !cursor;
    draw();
  }

  function draw() {
    const focused = document.activeElement.hash;
    fill(list, jobs.length ? table(COLUMNS, jobs) : h("p", "There are none yet."));
    [...list.querySelectorAll("a")].find((link) => link.hash === focused)?.focus({ preventScroll: true });
  }

  await load();
  fill(main, h("h1", "Jobs"), h("section.card.jobs", list), h("div", more));
  // The oldest that has not ended is the next to change.
  for (let job; (job = jobs.findLast((each) => !hasEnded(each))); ) {
    await watch(job.id, signal, (now) => {
      const hasChanged = now.status !== job.status || now.stage !== job.stage;
      Object.assign(job, now);
      if (hasChanged) draw();
    });
  }
}

export function nameOf(job) {
  return job.spec.name === "model" ? (job.labels.model ?? "model") : job.spec.name;
}

/** The spec has its target spelled out. The page labels its own jobs with the preset's name. */
export function targetOf({ labels, spec }) {
  const devices = Object.entries(spec.devices ?? {}).map(([name, { kind }]) => `${name}:${kind}`);
  return [labels.target ?? spec.target.arch, ...(spec.backends ?? []), ...devices].filter(Boolean).join(" + ");
}

export function timeTaken({ started_at, finished_at }) {
  return started_at && finished_at && duration((Date.parse(finished_at) - Date.parse(started_at)) / 1000);
}

export function submittedAt(job) {
  return new Date(job.created_at).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

function outcome(job) {
  if (!hasEnded(job)) return job.stage;
  if (job.status !== "succeeded") return job.error?.title;
  if (job.spec.plan_only) return "plan only";
  if (job.verification?.status === "passed") return "verified";
  return job.verification?.stand_in?.status === "passed" ? "not verified: only its C was checked" : "not verified";
}

const COLUMNS = [
  { title: "Job", cell: (job) => h("a", { href: `#/jobs/${job.id}` }, h("code", job.id)) },
  { title: "Model", cell: nameOf },
  { title: "Target", cell: targetOf },
  { title: "Status", cell: (job) => [badge(job.status), " ", h("small", outcome(job))] },
  { title: "Submitted", cell: submittedAt },
  { title: "Took", isFigure: true, cell: timeTaken },
];
