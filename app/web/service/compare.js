// Several jobs side by side: their latency, size and accuracy, as a table and as plots.

import { badge, card, fill, h } from "../common/dom.js";
import { milliseconds, similarity, size, sum } from "../common/format.js";
import { table } from "../common/table.js";
import { caseOf, hardwareOf } from "../report/measured.js";
import { hardwareName, modelName } from "../report/names.js";
import { jobPath, json, Problem, reportOf } from "./api.js";
import { marker, scatter } from "./plot.js";

export const MOST_COMPARED = 8;

const DEPLOYED = /^(\w+\.(so|dylib|dll|wasm)|weights\.bin|lib\/.*)$/;
const LATENCY = { title: "Latency", of: (row) => row.benchmark?.latency_ms, format: milliseconds };
const SIZE = { title: "Size", of: (row) => row.bytes, format: size };
const ACCURACY = { title: "Similarity", of: (row) => row.similarity, format: similarity, top: 1 };

export function comparisonAddress(ids) {
  return `#/compare/${[...ids].join(",")}`;
}

export async function showComparison(main, list, signal) {
  document.title = "Comparison · Tensorkiln";
  const ids = [...new Set(list.split(",").filter(Boolean))];
  if (!ids.length || ids.length > MOST_COMPARED) {
    throw new Problem({ title: "Nothing to compare", detail: `Tick up to ${MOST_COMPARED} jobs in the list of jobs.` });
  }
  const [{ targets: presets }, ...rows] = await Promise.all([
    json("GET", "/v1/targets", { signal }),
    ...ids.map((id, index) => rowOf(id, index, signal)),
  ]);
  const plots = plotsOf(rows);
  fill(
    main,
    h("h1", "Comparison"),
    card(
      "Jobs",
      table(columns(rows, presets), rows),
      cautions(rows).map((text) => h("p.notice", text)),
      h(
        "p.note",
        "Latency is the median at typical sizes. Size is that of the library and its weights. Similarity is the least ",
        "cosine of an output with the float model's; a verified float32 library is plotted at 1.",
      ),
    ),
    plots.length > 0 && card("Plots", h("div.plots", plots)),
  );
}

async function rowOf(id, index, signal) {
  const job = await json("GET", jobPath(id), { signal });
  const reports = ["benchmark.json", "accuracy.json"].map((name) => reportOf(job, name, signal));
  const [benchmark, accuracy] = await Promise.all(reports);
  const deployed = job.artifacts.filter(({ name }) => DEPLOYED.test(name));
  const isVerified = job.verification?.status === "passed";
  const isExact = isVerified && job.verification.precision === "float32";
  const bytes = deployed.length ? sum(deployed, (file) => file.size) : null;
  return { index, job, benchmark, accuracy, isVerified, bytes, similarity: accuracy?.similarity ?? (isExact ? 1 : null) };
}

function columns(rows, presets) {
  const link = ({ job }) => h("a", { href: `#/jobs/${job.id}` }, modelName(job));
  const figure = (title, rank, cell) => ({ title, rank, cell, isFigure: true });
  const relative = ({ title, of, format }) => {
    const least = Math.min(...rows.map(of).filter(Boolean));
    const ratio = (value) => h("div.note", value === least ? "least" : `${(value / least).toFixed(2)}×`);
    return figure(title, of, (row) => [format(of(row)), of(row) ? ratio(of(row)) : null]);
  };
  const measured = (title, of, format) => figure(title, (row) => of(row.benchmark), (row) => format(of(row.benchmark)));
  return [
    { title: "", cell: marker },
    { title: "Job", cell: (row) => [link(row), h("div.note", row.job.id)] },
    { title: "Target", cell: ({ job }) => [hardwareName(job, presets), h("div.note", job.spec.precision)] },
    { title: "Status", cell: ({ job }) => [badge(job.status), job.error && h("div.note", causeOf(job.error))] },
    relative(LATENCY),
    measured("onnxruntime", (it) => it?.onnxruntime.latency_ms, milliseconds),
    relative(SIZE),
    measured("Peak memory", (it) => it?.peak_memory_bytes, size),
    figure("Accuracy", ACCURACY.of, accuracyOf),
    { title: "Measured on", cell: ({ benchmark }) => (benchmark ? conditionsOf(benchmark) : "not measured") },
  ];
}

function causeOf({ gate, title }) {
  return gate ? `missed ${gate}` : title;
}

function accuracyOf({ job, accuracy, isVerified }) {
  const verdict = job.verification && (isVerified ? "verified" : "not verified");
  if (!accuracy) return verdict ?? "–";
  const basis = [accuracy.inputs === "seeded" ? "on seeded inputs" : "on samples", verdict].filter(Boolean).join(", ");
  return [similarity(accuracy.similarity), h("div.note", basis)];
}

function conditionsOf(benchmark) {
  return [hardwareOf(benchmark), h("div.note", caseOf(benchmark.cases[0]))];
}

function cautions(rows) {
  const benchmarks = rows.map((row) => row.benchmark).filter(Boolean);
  const differ = (part) => new Set(benchmarks.map((it) => JSON.stringify(part(it)))).size > 1;
  return [
    differ((it) => [it.hardware, it.threads]) && "These latencies are from different hardware, or numbers of threads.",
    differ((it) => it.cases[0].dims) && "These latencies are for different sizes.",
    ...new Set(benchmarks.flatMap((it) => it.notes)),
  ].filter(Boolean);
}

/** Size and accuracy against latency. If no job was measured, accuracy against size. */
function plotsOf(rows) {
  const isMeasured = rows.some(LATENCY.of);
  const pairs = isMeasured ? [[LATENCY, SIZE], [LATENCY, ACCURACY]] : [[SIZE, ACCURACY]];
  return pairs.map(([x, y]) => scatter(rows, x, y)).filter(Boolean);
}
