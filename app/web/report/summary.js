// The cards above the graph: whether the library is right, where the work went, and what it takes and gives.

import { badge, card, facts, h } from "../common/dom.js";
import { counted, duration, percent, shape, sum } from "../common/format.js";
import { table } from "../common/table.js";
import { chip } from "./places.js";

const DEVICE_TYPES = { gpu: "a GPU", cpu: "a CPU, not a GPU", accelerator: "an accelerator" };

/** The names of the devices whose driver ran the cases on a CPU, as PoCL does. */
export function devicesOnCpu(verification) {
  return (verification?.devices ?? []).filter(({ type }) => type === "cpu").map(({ name }) => name);
}

export function verificationCard(verification) {
  if (!verification) return card("Verification", h("p.note", "There is none: it takes a built library."));
  const { status, reason, how, oracle, inputs, tolerance, outputs = [], cases = [], devices = [], summary = [] } = verification;
  const against = oracle && status !== "not_run" && `${how}, against ${oracle.name} ${oracle.version}`;
  const checks = (rows, first, ...others) => {
    const result = { title: "Result", cell: (it) => [badge(it.status), it.reason && h("div.note", it.reason)] };
    return rows.length > 0 && table([first, ...others, result], rows);
  };
  const error = (value) => (typeof value === "number" ? value.toExponential(1) : (value ?? "–"));
  const sizes = (dims) => Object.entries(dims ?? {}).map(([name, size]) => `${name} = ${size}`).join(", ");
  const judgedBy = { title: "Judged by", cell: (it) => it.judged_by ?? "–" };
  const [worst] = outputs.map((it) => it.max_scaled_error).filter(Number.isFinite).sort((a, b) => b - a);
  return card(
    "Verification",
    h("p.verdict", badge(status), against),
    [reason, oracle?.note].filter(Boolean).map((text) => h("p", text)),
    summary.length > 0 && h("p.note", summary.join(" ")),
    against && [
      facts(
        ["Worst error", worst !== undefined && `${error(worst)} of an output's largest value`],
        ["Tolerance", tolerance && `rtol ${tolerance.rtol}, atol ${tolerance.atol}`],
        ...devices.map((device) => [device.name, device.ran_on && deviceView(device)]),
      ),
      h(
        "details",
        { open: status === "failed" },
        h("summary", `${counted(outputs.length, "output")} in ${counted(cases.length, "case")}, from ${inputs} inputs`),
        checks(
          outputs,
          { title: "Output", cell: (it) => it.name },
          { title: "Largest error", isFigure: true, cell: (it) => error(it.max_abs_error) },
        ),
        checks(cases, { title: "Case", cell: (it) => [it.name, h("div.note", sizes(it.dims))] }, judgedBy),
      ),
    ],
  );
}

function deviceView({ type, ran_on }) {
  const kind = type && h(type === "cpu" ? "b" : "span", DEVICE_TYPES[type] ?? type);
  return [kind, h("span.cut", { title: ran_on }, ran_on)];
}

export function placementCard({ placement: { nodes, regions, copies, summary, level }, places }, verification) {
  const rows = places.all.map((place) => {
    const own = regions.filter((region) => places.of(region) === place);
    return {
      place,
      nodes: nodes.filter((node) => places.of(node) === place).length,
      share: sum(own, (region) => region.flops) / Math.max(summary.flops, 1),
      seconds: sum(own, (region) => region.estimate_seconds),
    };
  });
  rows.sort((a, b) => b.share - a.share);
  const inner = copies.filter((copy) => !copy.boundary).length;
  return card(
    "Placement",
    h("div.stack", rows.map(({ place, share }) => h("span", { style: { ...place.style, flex: share } }))),
    table(
      [
        { title: "Backend", cell: (row) => chip(row.place) },
        { title: "Nodes", isFigure: true, cell: (row) => row.nodes },
        { title: "FLOPs", isFigure: true, cell: (row) => percent(row.share) },
        { title: "Estimated", isFigure: true, cell: (row) => duration(row.seconds) },
      ],
      rows,
    ),
    devicesOnCpu(verification).map((name) => h("p.notice", `The device ${name} was a CPU when this was verified.`)),
    h(
      "p.note",
      `Policy ${summary.policy}: ${counted(regions.length, "region")}; `,
      `${counted(summary.folded, "node")} folded, ${summary.removed} removed.`,
      copies.length > 0 && ` ${counted(copies.length, "copy", "copies")}, ${inner} inside the model.`,
      level && ` This is the level ${level}. The library has others too.`,
    ),
  );
}

export function signatureCard({ inputs, outputs, dims, open_sizes: open }) {
  const line = (name, about) => h("div", name, " ", h("small", about));
  const ports = (all) => all.map((it) => line(it.name, it.dtype + shape(it.shape)));
  const span = ({ min, max }) => (max === null ? `${min} or more` : `${min}..${max}`);
  const ranges = (names) => names.map((name) => line(name, `${span(dims[name])}, typically ${dims[name].typical}`));
  const lists = facts(
    ["Inputs", ports(inputs)],
    ["Outputs", ports(outputs)],
    ["Sizes", ranges(Object.keys(dims).filter((name) => !open?.dims.includes(name)))],
    ["Open sizes", open && [...ranges(open.dims), ...open.tensors.map((name) => line(name, "decided by data"))]],
  );
  return card("Signature", h("div.scrolls", lists), open && hintView(dims, open));
}

/** Says what open sizes mean for the library, with an example of a spec that gives them hints. */
function hintView(dims, open) {
  const [name] = open.dims.toSorted((a, b) => dims[b].typical - dims[a].typical);
  const limited = ({ min, max, typical }) => ({ min: min || undefined, max: max ?? 8 * (typical || 1), typical });
  const example = {
    dims: name && { [name]: limited(dims[name]) },
    bounds: open.tensors[0] && { [open.tensors[0]]: 1000 },
  };
  return h(
    "p.note",
    "Memory follows the run. Schedules and figures are for the typical sizes. ",
    "A spec can set those, and with a maximum for every size a run allocates nothing. ",
    (example.dims || example.bounds) && ["For example: ", h("code", JSON.stringify(example))],
  );
}
