// The list of jobs, newest first. It is loaded again and again, so jobs appear, change and go by themselves.

import { fill, h } from "../common/dom.js";
import { table } from "../common/table.js";
import { hardwareName, modelName } from "../report/names.js";
import { devicesOnCpu } from "../report/summary.js";
import { hasEnded, json, pause } from "./api.js";
import { comparisonAddress, MOST_COMPARED } from "./compare.js";
import { errorView, unlessRefused } from "./problem.js";
import { deleteEnded, isScratch } from "./scratch.js";
import { offerToDelete, statusOf, submittedAt, timeTaken } from "./status.js";

const SECONDS_PER_PAGE = 2;

export async function showJobs(main, signal) {
  document.title = "Jobs · Tensorkiln";
  const { targets: presets } = await json("GET", "/v1/targets", { signal });
  const [list, alerts] = [h("section.card.jobs"), h("div.alerts")];
  const older = h("button", { type: "button", onclick: showOlder }, "Older jobs");
  let [pagesWanted, pagesShown, drawn, refresh] = [1, 0, null, null];
  const [chosen, compare] = [new Set(), h("div")];

  /** Jobs are compared in the order in which they were ticked. */
  function choose(id, isChosen) {
    if (isChosen) chosen.add(id);
    else chosen.delete(id);
    offerComparison();
  }

  function offerComparison() {
    const canCompare = chosen.size > 1 && chosen.size <= MOST_COMPARED;
    const link = h("a.button.primary", { href: comparisonAddress(chosen) }, `Compare ${chosen.size} jobs`);
    fill(compare, canCompare ? link : h("span.note", `Tick 2 to ${MOST_COMPARED} jobs to compare them.`));
  }

  function tickBox({ id }) {
    const names = { "aria-label": `Compare job ${id}`, "data-control": `compare ${id}` };
    const onchange = (event) => choose(id, event.target.checked);
    return h("input", { type: "checkbox", checked: chosen.has(id), onchange, ...names });
  }

  function showOlder() {
    pagesWanted = pagesShown + 1;
    refresh();
  }

  async function remove(job) {
    fill(alerts);
    try {
      if (await offerToDelete(job)) refresh();
    } catch (error) {
      fill(alerts, errorView(error));
    }
  }

  /** Only a change is drawn, and the focus then returns to the same control of the same job. */
  function draw(jobs) {
    const state = JSON.stringify(jobs.map((job) => [job.id, job.status, outcome(job)]));
    if (state === drawn) return;
    drawn = state;
    for (const id of chosen) if (!jobs.some((job) => job.id === id)) choose(id, false);
    const { control } = document.activeElement.dataset;
    fill(list, jobs.length ? table(columns(presets, tickBox, remove), jobs) : h("p", "There are none yet."));
    if (control) list.querySelector(`[data-control="${control}"]`)?.focus({ preventScroll: true });
  }

  offerComparison();
  for (;;) {
    const isAskedFor = new Promise((resolve) => (refresh = resolve));
    const { jobs, pages, hasMore } = await load(pagesWanted, signal);
    unlessRefused(deleteEnded(jobs));
    draw(jobs.filter((job) => !isScratch(job)));
    [pagesShown, older.hidden] = [pages, !hasMore];
    if (!list.isConnected) fill(main, h("div.top", h("h1", "Jobs"), compare), alerts, list, h("div", older));
    await Promise.race([isAskedFor, pause(SECONDS_PER_PAGE * pages, signal)]);
    if (document.hidden) {
      await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true, signal }));
    }
  }
}

async function load(mostPages, signal) {
  const jobs = [];
  let [pages, cursor] = [0, null];
  do {
    const page = await json("GET", `/v1/jobs?${new URLSearchParams(cursor ? { cursor } : {})}`, { signal });
    jobs.push(...page.jobs);
    cursor = page.next_cursor;
  } while (++pages < mostPages && cursor);
  signal.throwIfAborted();
  return { jobs, pages, hasMore: Boolean(cursor) };
}

function outcome(job) {
  if (!hasEnded(job)) return job.stage;
  if (job.status !== "succeeded") return job.error?.title;
  if (job.spec.plan_only) return "plan only";
  const onCpu = devicesOnCpu(job.verification);
  if (job.verification?.status === "passed") {
    return onCpu.length ? `verified, with ${onCpu.join(" and ")} on a CPU` : "verified";
  }
  return job.verification?.stand_in?.status === "passed" ? "not verified: only its C was checked" : "not verified";
}

function columns(presets, tickBox, remove) {
  const link = (job) => h("a", { href: `#/jobs/${job.id}`, "data-control": `open ${job.id}` }, h("code", job.id));
  const deleteButton = (job) => {
    const names = { "aria-label": `Delete job ${job.id}`, "data-control": `delete ${job.id}` };
    return h("button.link", { type: "button", onclick: () => remove(job), ...names }, "Delete");
  };
  return [
    { title: "Job", cell: (job) => [tickBox(job), link(job)] },
    { title: "Model", cell: modelName },
    { title: "Target", cell: (job) => hardwareName(job, presets) },
    { title: "Status", cell: (job) => statusOf(job, " ", h("small", outcome(job))) },
    { title: "Submitted", cell: submittedAt },
    { title: "Took", isFigure: true, cell: timeTaken },
    { title: "", isFigure: true, cell: deleteButton },
  ];
}
