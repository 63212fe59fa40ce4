// One job: its stages while it runs, and then its problem or its report.

import { card, fill, h } from "../common/dom.js";
import { problemView } from "../common/problem.js";
import { hardwareName, modelName } from "../report/names.js";
import { reportView } from "../report/report.js";
import { artifactPath, hasEnded, jobPath, json, Problem, reportOf, text, watch } from "./api.js";
import { downloadLink } from "./download.js";
import { errorView, logView } from "./problem.js";
import { isScratch } from "./scratch.js";
import { offerToDelete, statusOf, submittedAt, timeTaken } from "./status.js";
import { live, loading } from "./trouble.js";

const STAGES = ["import", "quantise", "place", "tune", "lower", "build", "verify", "measure"];
const ON_REQUEST = ["quantise", "tune", "measure"];
const OFFERED_FILES = ["bundle.tar", "placement.json", "benchmark.json", "tuning.json", "quantised.onnx"];
const NO_COMPILE = { title: "This job is no compile", detail: "The page made it to read a model, and will delete it." };

export async function showJob(main, id, signal) {
  const [heading, actions, alerts] = [h("div.title", { role: "status" }), h("div.actions"), h("div.alerts")];
  const stages = h("section.card", { "aria-label": "Stages" });
  const { targets: presets } = await json("GET", "/v1/targets", { signal });
  let shown = null;

  /** An action's error stays until the next action, or until the job's status changes. */
  async function attempt(action) {
    fill(alerts);
    try {
      await action();
    } catch (error) {
      fill(alerts, errorView(error));
    }
  }

  const job = await watch(id, signal, (job) => {
    if (isScratch(job)) throw new Problem(NO_COMPILE);
    if (!shown) fill(main, h("div.top", heading, actions), alerts, stages);
    if (job.status !== shown) {
      fill(heading, titleOf(job, presets));
      fill(actions, actionsOf(job, attempt, signal));
      fill(alerts);
    }
    shown = job.status;
    document.title = `${modelName(job)} ${hasEnded(job) ? `${job.status} ` : ""}· Tensorkiln`;
    fill(stages, hasEnded(job) ? loading() : stagesOf(job));
  });

  const files = job.artifacts.map(({ name }) => name);
  const read = (name) => text(artifactPath(id, name), { signal });
  const [log, placement, benchmark, accuracy] = await Promise.all([
    text(`${jobPath(id)}/logs`, { signal }),
    ...["placement.json", "benchmark.json", "accuracy.json"].map((name) => reportOf(job, name, signal)),
  ]);
  const rest = [
    job.error && problemView(job.error, logView(log)),
    placement && reportView({ placement, verification: job.verification, benchmark, accuracy, files, read }),
    card(
      "Job",
      !job.error && h("details", { open: !placement }, h("summary", "Log"), logView(log)),
      h("details", h("summary", "Spec"), h("pre", { tabindex: 0 }, JSON.stringify(job.spec, null, 2))),
    ),
  ];
  stages.replaceWith(...rest.flat().filter(Boolean));
}

function titleOf(job, presets) {
  const taken = timeTaken(job);
  const about = [
    hardwareName(job, presets),
    submittedAt(job),
    job.cached ? "from the cache" : taken && `took ${taken}`,
  ];
  return [h("h1", modelName(job)), statusOf(job), h("span.note", about.filter(Boolean).join(" · "))];
}

function actionsOf(job, attempt, signal) {
  const button = (text, action) => h("button", { type: "button", onclick: () => attempt(action) }, text);
  const remove = button("Delete", async () => {
    if ((await offerToDelete(job)) && !signal.aborted) location.replace("#/jobs");
  });
  if (!hasEnded(job)) return [button("Cancel", () => json("POST", `${jobPath(job.id)}/cancel`)), remove];

  const hasSucceeded = job.status === "succeeded";
  const editStyle = hasSucceeded ? "a.button" : "a.button.primary";
  const edit = h(editStyle, { href: `#/jobs/${job.id}/edit` }, "Edit and compile again");
  const offered = OFFERED_FILES.flatMap((name) => job.artifacts.filter((it) => it.name === name));
  offered.splice(1, 0, ...job.artifacts.filter(({ name }) => /^[^/]+\.whl$/.test(name)));
  const downloads = offered.map((artifact, n) => downloadLink(job.id, artifact, hasSucceeded && n === 0, attempt));
  return hasSucceeded ? [downloads, edit, remove] : [edit, downloads, remove];
}

/** The names of stages may change, so one that is not known is shown too. */
function stagesOf({ status, stage, progress, waiting_for, spec }) {
  const asked = { ...spec, quantise: ["int8", "int4"].includes(spec.precision) };
  const reached = spec.plan_only ? STAGES.slice(0, STAGES.indexOf("place") + 1) : STAGES;
  const names = reached.filter((it) => !ON_REQUEST.includes(it) || asked[it]);
  const current = names.indexOf(stage);
  const step = (name, n) => h("li", { class: n < current && "done", "aria-current": n === current && "step" }, name);
  const now = status === "queued" ? (waiting_for ?? "Waiting for a worker.") : `Stage: ${stage}`;
  const steps = [h("ol.stages", names.map(step)), h("progress", { value: progress, "aria-label": "Progress" })];
  return [live(steps, null), loading(now)];
}
