// The panel beside the graph: all that the report says of one node, group, copy, port or kernel.

import { facts, fill, h, linkButton } from "../common/dom.js";
import { counted, duration, label, operators, percent, shape, size, sum } from "../common/format.js";
import { subjectsOf, titleOf } from "../graph/boxes.js";
import { chip } from "./places.js";
import { withComments } from "./sources.js";

const MOST_LISTED = 50;
const MOST_REFUSALS = 8;

/** Returns the panel's content for a selected item. `reveal` shows a node in the graph. */
export function detailsOf(item, report, reveal) {
  return VIEWS[item.kind](item.subject ?? item, report, reveal);
}

export function nodeList(nodes, reveal) {
  const line = (node) => h("li", linkButton(label(node), () => reveal(node)), " ", h("small", node.op));
  return shortened(nodes, MOST_LISTED, line);
}

/** A list of the first items, with a button that shows the rest. */
function shortened(items, most, line) {
  const rest = items.slice(most);
  const more = h("li", linkButton(`Show ${rest.length} more`, showRest));

  function showRest() {
    const lines = rest.map(line);
    more.replaceWith(...lines);
    lines[0].querySelector("button, summary").focus();
  }

  return h("ul.plain", items.slice(0, most).map(line), rest.length > 0 && more);
}

/** Returns the panel's content while nothing is selected: the keys, and the refusals with the most work first. */
export function overview({ placement, places }, reveal) {
  const keys = (...names) => names.map((name) => h("kbd", name));
  const refused = placement.nodes
    .flatMap((node) => node.declined.map((declined) => ({ node, declined })))
    // That code only means that another backend came first in the spec.
    .filter(({ declined }) => declined.code !== "priority");
  const work = (kind) => sum(kind, ({ node }) => (node.flops ?? 0) + 1);
  const kinds = [...Map.groupBy(refused, ({ declined: it }) => [it.by, it.device, it.code, it.reason].join()).values()];
  kinds.sort((a, b) => work(b) - work(a));
  const line = (kind) => {
    const nodes = kind.map(({ node }) => node);
    const list = h("details", h("summary.cut", `${counted(nodes.length, "node")}: ${operators(nodes)}`));
    list.append(nodeList(nodes, reveal));
    return refusal({ ...kind[0].declined, estimate_seconds: null }, places, list);
  };
  return [
    h("p.help", "Open a group, or select a node for its reason, refusals and generated code."),
    h("p.help", keys("↑", "↓"), " move   ", keys("→", "←"), " open, close   ", keys("Enter"), " select"),
    kinds.length > 0 && [h("h4", "Refusals, the largest first"), shortened(kinds, MOST_REFUSALS, line)],
  ];
}

const VIEWS = {
  input: (port) => portView("Input", port),
  output: (port) => portView("Output", port),

  node(node, report) {
    const { placement, places } = report;
    const place = places.of(node);
    const kernels = placement.kernels.filter((kernel) => node.kernels.includes(kernel.name));
    return [
      h("h3", node.op, place ? chip(place) : h("span.chip", node.fate)),
      h("p.name", label(node)),
      h("p.reason", node.reason),
      node.precision && [h("h4", `Precision: ${node.precision}`), h("p", node.precision_reason)],
      node.declined.length > 0 && [h("h4", "Refusals"), h("ul.plain", node.declined.map((it) => refusal(it, places)))],
      facts(
        ["Scope", node.scope],
        ["Reads", node.inputs.filter(Boolean).map((name) => h("div", name))],
        ["Writes", node.outputs.filter(Boolean).map((name) => h("div", name))],
        ["Region", node.region],
        ["Pattern", node.pattern],
        ...cost([node], placement),
      ),
      kernels.map((kernel) => [h("h4", "Kernel ", h("code", kernel.name)), kernelView(kernel, report)]),
    ];
  },

  group(group, { placement, places }, reveal) {
    const nodes = subjectsOf(group, "node");
    const costliest = nodes.filter((node) => node.estimate_seconds);
    costliest.sort((a, b) => b.estimate_seconds - a.estimate_seconds);
    const part = ({ place, own }) => h("div", chip(place), ` ${counted(own.length, "node")}`);
    return [
      h("h3", titleOf(group)),
      facts(
        ["Placed", places.among(nodes).map(part)],
        ["Operators", operators(nodes)],
        ...cost(nodes, placement),
      ),
      costliest.length > 0 && [h("h4", "Largest estimates"), nodeList(costliest.slice(0, 5), reveal)],
    ];
  },

  copy: (copy) => [
    h("h3", `Copy from ${copy.from} to ${copy.to}`),
    h("p.name", copy.tensor),
    h(
      "p.reason",
      copy.boundary
        ? "The caller's inputs and outputs are in the host's memory, so this one is copied at the boundary."
        : "It is computed on one device and read on another, so each run copies it.",
    ),
    facts(["Size", `${size(copy.bytes)} at typical sizes`]),
  ],

  kernel(kernel, report, reveal) {
    const nodes = report.placement.nodes.filter((node) => node.kernels.includes(kernel.name));
    return [
      h("h3", kernel.name, chip(report.places.of(kernel))),
      kernelView(kernel, report),
      nodes.length > 0 && [h("h4", `It computes ${counted(nodes.length, "node")}`), nodeList(nodes, reveal)],
    ];
  },
};

function portView(role, port) {
  const type = (sizes) => port.dtype + shape(sizes);
  const most = type(port.max_shape.map((size) => size ?? "open"));
  return [h("h3", role), h("p.name", port.name), facts(["Type", type(port.shape)], ["At most", most])];
}

function refusal({ by, device, code, reason, estimate_seconds: seconds }, places, more = null) {
  const estimate = seconds != null && h("div.note", `Its estimate was ${duration(seconds)}.`);
  const who = chip(places.of({ backend: by, device }));
  return h("li.refusal", who, " ", h("code", code), h("div", reason, estimate), more);
}

function cost(nodes, { summary }) {
  if (nodes.every((node) => node.flops == null)) return [];
  const share = sum(nodes, (node) => node.flops) / Math.max(summary.flops, 1);
  const seconds = sum(nodes, (node) => node.estimate_seconds);
  return [["Cost", `${percent(share)} of the FLOPs, estimated at ${duration(seconds)}`]];
}

function kernelView(kernel, { codeOf }) {
  const code = h("div", h("small", "Loading the code…"));
  codeOf(kernel).then(
    (found) => fill(code, found.length ? found.map(listing) : h("small", "No generated code for it is at hand.")),
    (error) => fill(code, h("p", { role: "alert" }, `The code cannot be loaded. ${error.message}`)),
  );
  return [
    facts(
      ["Schedule", kernel.schedule],
      ["Kind", kernel.op_pattern],
      ["Intrinsics", kernel.intrinsics.join(", ")],
      ["Rounds to", kernel.precision],
      ["Launches", kernel.launches],
    ),
    code,
  ];
}

function listing({ file, text }) {
  const pieces = withComments(text).map((piece, n) => (n % 2 ? h("span.comment", piece) : piece));
  return h("figure", h("figcaption", file), h("pre", { tabindex: 0, "aria-label": `Code in ${file}` }, pieces));
}
