// The cards of what was measured on real hardware, and of how close a quantised model is to its float original.

import { card, facts, h } from "../common/dom.js";
import { counted, milliseconds, similarity, size } from "../common/format.js";
import { table } from "../common/table.js";

export function hardwareOf({ hardware: { cpu, devices }, threads, level }) {
  const names = [cpu, ...devices.map(({ name }) => name)].join(" and ");
  return `${names}, ${counted(threads, "thread")}${level ? `, level ${level}` : ""}`;
}

export function caseOf({ name, dims }) {
  return [name, ...Object.entries(dims).map(([dim, extent]) => `${dim} = ${extent}`)].join(", ");
}

/** The kernels' times as a profile has them, if the benchmark ran the level that the placement describes. */
export function profileOf(benchmark, placement) {
  if (!benchmark || benchmark.level !== (placement.level ?? null)) return null;
  return { kernels: benchmark.kernels, device_types: benchmark.hardware.devices.map(({ type }) => type) };
}

export function speedCard(benchmark) {
  const { latency_ms: latency, p99_ms, noise, cases, onnxruntime: peer, notes } = benchmark;
  const time = (title, field) => ({ title, isFigure: true, cell: (it) => milliseconds(it[field]) });
  const columns = [
    { title: "Case", cell: caseOf },
    time("Latency", "latency_ms"),
    time("onnxruntime", "onnxruntime_latency_ms"),
  ];
  const against = () => `${milliseconds(peer.latency_ms)} on the CPU, ${(peer.latency_ms / latency).toFixed(2)}× as long`;
  return card(
    "Speed",
    h("p.verdict", h("b.headline", milliseconds(latency)), `median of ${counted(cases[0].runs, "run")}`),
    facts(
      ["Case", caseOf(cases[0])],
      ["Spread", `p99 ${milliseconds(p99_ms)}, noise ${Math.round(100 * noise)}%`],
      ["onnxruntime", peer.latency_ms ? against() : peer.reason],
      ["Peak memory", size(benchmark.peak_memory_bytes)],
      ["Measured on", hardwareOf(benchmark)],
    ),
    notes.map((note) => h("p.notice", note)),
    cases.length > 1 && h("details", h("summary", counted(cases.length, "case")), table(columns, cases)),
  );
}

export function accuracyCard(accuracy) {
  return card(
    "Accuracy",
    h("p.verdict", h("b.headline", similarity(accuracy.similarity)), "least cosine of an output with the float model's"),
    accuracy.summary?.map((line) => h("p.note", line)),
  );
}
