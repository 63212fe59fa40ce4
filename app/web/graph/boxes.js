// What a box of the graph says, and how large it is.

import { h } from "../common/dom.js";
import { counted, duration, label, operators, shape, size, sum } from "../common/format.js";
import { verticesOf } from "./groups.js";

const SIZES = { group: [320, 48], node: [190, 42], copy: [190, 24], input: [170, 26], output: [170, 26] };

export function sizeOf(item) {
  const [width, height] = SIZES[item.kind];
  return { width, height };
}

/** Returns the placement's records of all vertices of one `kind` in a group or vertex. */
export function subjectsOf(item, kind) {
  return verticesOf(item).filter((each) => each.kind === kind).map((each) => each.subject);
}

/** A group with no scope is named after its first and last members. */
export function titleOf(group) {
  if (group.name) return group.name;
  const [first, last] = [group.children[0], group.children.at(-1)];
  if (first.name && last.name) return `${first.name} – ${last.name}`;
  const indices = subjectsOf(group, "node").map((node) => node.index).sort((a, b) => a - b);
  if (indices.length) return `nodes ${indices[0]}–${indices.at(-1)}`;
  const { kind } = group.vertices[0];
  return counted(group.vertices.length, kind, kind === "copy" ? "copies" : undefined);
}

export function boxOf(item, isOpen, report) {
  const made = isOpen ? heading(item) : CONTENTS[item.kind](item.subject ?? item, report);
  Object.assign(made, { type: "button", tabIndex: -1 });
  return made;
}

function heading(group) {
  return h("button.heading", { "aria-expanded": "true" }, titleOf(group));
}

function port(kind, { name, dtype, shape: sizes }) {
  const title = `${kind} ${name}: ${dtype}${shape(sizes)}`;
  return h("button.box.port", { title }, h("small", kind), h("span.cut", name));
}

const CONTENTS = {
  input: (subject) => port("input", subject),
  output: (subject) => port("output", subject),

  copy: ({ tensor, from, to, bytes }) =>
    h(
      "button.box.copy",
      { title: tensor },
      h("span.cut", h("b", "copy"), ` ${from} → ${to}`),
      h("small", size(bytes)),
    ),

  node(node, { places }) {
    const place = places.of(node);
    return h(
      `button.box.node.${node.fate}`,
      { title: label(node), style: place?.style },
      h("span.row", h("b.cut", node.op), h("span.where", place?.name ?? node.fate)),
      h("small.cut.keeps-end", h("bdi", label(node))),
    );
  },

  group(group, { places }) {
    const [nodes, copies] = [subjectsOf(group, "node"), subjectsOf(group, "copy")];
    const parts = places.among(nodes);
    const seconds = sum(nodes, (node) => node.estimate_seconds);
    const estimate = seconds > 0 && `est. ${duration(seconds)}`;
    return h(
      "button.box.group",
      { "aria-expanded": "false", title: operators(nodes), style: parts[0]?.place.style },
      h(
        "span.row",
        h("b.cut", titleOf(group)),
        copies.length > 0 && h("span.copies", counted(copies.length, "copy", "copies")),
        h("span.wheres", parts.map(({ place }) => h("span.where", { style: place.style }, place.name))),
      ),
      nodes.length > 0 &&
        h("small.row", h("span.cut", `${counted(nodes.length, "node")}: ${operators(nodes)}`), h("span", estimate)),
      h("span.stack", parts.map(({ place, own }) => h("span", { style: { ...place.style, flex: own.length } }))),
    );
  },
};
