// The tables of kernels and of copies. Figures are for a whole run at typical sizes.

import { card, h, linkButton } from "../common/dom.js";
import { duration, percent, size, sum } from "../common/format.js";
import { table } from "../common/table.js";
import { chip } from "./places.js";

export function kernelsCard({ placement: { kernels, summary }, places, profile }, showKernel) {
  const timings = Map.groupBy(profile?.kernels ?? [], ({ name }) => name);
  const measured = ({ name }) => (timings.has(name) ? sum(timings.get(name), ({ seconds }) => seconds) : null);
  const isMeasuredOnCpu = profile?.device_types.includes("cpu");
  const perRun = (figure) => (kernel) => (kernel[figure] == null ? null : kernel[figure] * kernel.launches);
  const share = (kernel) => perRun("flops")(kernel) / Math.max(summary.flops, 1);
  const estimated = timeColumn("Estimated time", kernels, perRun("estimate_seconds"));
  const timed = profile && timeColumn("Measured time", kernels, measured);
  const columns = [
    { title: "Kernel", rank: (it) => it.name, cell: (it) => linkButton(it.name, () => showKernel(it)) },
    { title: "Backend", rank: (it) => places.of(it).name, cell: (it) => chip(places.of(it)) },
    { title: "Kind", rank: (it) => it.op_pattern, cell: (it) => it.op_pattern },
    figureColumn("Launches", (it) => it.launches, String),
    figureColumn("Bytes", perRun("bytes"), size),
    figureColumn("FLOPs", share, percent),
    estimated,
    timed,
  ];
  return card(
    "Kernels",
    h("p.note", "For a whole run at typical sizes. Estimates come from FLOPs and bytes, and never from a measurement."),
    isMeasuredOnCpu && h("p.notice", "A device was a CPU when it was measured, so its times say nothing of a GPU's."),
    table(columns.filter(Boolean), kernels, timed || estimated),
  );
}

export function copiesCard({ placement: { copies } }, reveal) {
  const text = (title, rank) => ({ title, rank, cell: rank });
  const columns = [
    { title: "Tensor", rank: (it) => it.tensor, cell: (it) => linkButton(it.tensor, () => reveal(it)) },
    text("From", (it) => it.from),
    text("To", (it) => it.to),
    text("Where", (it) => (it.boundary ? "at the boundary" : "inside the model")),
    figureColumn("Bytes", (it) => it.bytes, size),
  ];
  return card("Copies between devices", table(columns, copies));
}

function figureColumn(title, rank, format) {
  return { title, rank, isFigure: true, cell: (row) => format(rank(row)) };
}

function timeColumn(title, kernels, secondsOf) {
  const most = kernels.reduce((longest, kernel) => Math.max(longest, secondsOf(kernel) ?? 0), 0) || 1;
  const bar = (seconds) => h("span.bar", h("span", { style: { width: `${(100 * seconds) / most}%` } }));
  return figureColumn(title, secondsOf, (seconds) => [duration(seconds), bar(seconds ?? 0)]);
}
