// Where the file of `kiln explain --html` starts. All that it shows is inside it.

import { badge, facts, fill, h } from "../common/dom.js";
import { problemView } from "../common/problem.js";
import { hardwareName, modelName } from "./names.js";
import { reportView } from "./report.js";

const { title, job, presets, sources, ...reports } = JSON.parse(document.getElementById("reports").textContent);

const NO_BUNDLE = "These reports have no bundle beside them, so they may be from a plan or from a compile that failed.";
const NOT_RECORDED = "not recorded in these reports";

// `job` has what is known of the compile. It is empty if the reports have no manifest or outcome beside them.
const status = job.status ?? (reports.verification?.status === "failed" ? "failed" : null);
const heading = job.id ? modelName(job) : title;
const about = facts(
  ["Model", job.spec ? [modelName(job), " ", h("small", `SHA-256 ${job.uploads.model}`)] : NOT_RECORDED],
  ["Target", job.spec ? hardwareName(job, presets) : NOT_RECORDED],
  ["Job", job.id && h("code", job.id)],
  ["Result", job.spec?.plan_only && !job.error && "only a plan, with no library"],
);

document.title = [heading, status, "· Tensorkiln"].filter(Boolean).join(" ");
fill(
  document.querySelector("main"),
  h("div.title", h("h1", heading), status && badge(status)),
  about,
  job.error ? problemView(job.error) : !status && !job.spec && h("p.notice", NO_BUNDLE),
  reportView({ ...reports, files: Object.keys(sources), read: async (file) => sources[file] }),
);
