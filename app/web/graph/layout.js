// Lays out a tree of groups from top to bottom. An open group is laid out alone, and is then one box of its parent's.
//
// A signal is what one visible box sends. It is a single line until it branches, and it passes the border of an open
// group at a port, so that every line runs from the box that writes to the box that reads:
//
//          [ a ]
//       ┌────●───────┐     the group's port for a's signal
//       │  ┌─┴──┐    │
//       │ [ b ] │    │     a waypoint holds a lane beside b
//       │  └─┬──┘    │
//       │  [ c ]     │
//       └────●───────┘     and its port for c's

import { verticesOf } from "./groups.js";
import { spread } from "./spread.js";

const GAP = 22;
const PADDING = 12;
const HEADER = 10;

/**
 * Gives `{width, height, boxes, lines}`. A box has its `item`, its centre `x`, its top `y`, its size, and if it is open
 * an `inner` layout. A line has its `signal` and the `points` that it passes.
 */
export function layOut(root, open, sizeOf) {
  const visible = (item) => (open.has(item) ? item.children.flatMap(visible) : [item]);
  const shownAs = new Map(visible(root).flatMap((item) => verticesOf(item).map((each) => [each, item])));
  const edges = [...shownAs].flatMap(([reader, to]) =>
    [...reader.sources.values()].map((source) => ({ from: shownAs.get(source), to })),
  );

  function inside(group, touching) {
    const holder = new Map(group.children.flatMap((child) => visible(child).map((item) => [item, child])));
    const boxes = group.children.map((item) => {
      const own = open.has(item) && touching.filter(({ from, to }) => [from, to].some((it) => holder.get(it) === item));
      const inner = own ? inside(item, own) : null;
      const { width, height } = inner ?? sizeOf(item);
      return { item, inner, width, height, x: 0, isBox: true };
    });
    const boxOf = new Map(boxes.map((box) => [box.item, box]));
    const ends = ({ from, to }) => ({ signal: from, from: boxOf.get(holder.get(from)), to: boxOf.get(holder.get(to)) });
    return arrange(boxes, touching.map(ends).filter(({ from, to }) => from !== to), group === root ? 0 : HEADER);
  }
  return inside(root, edges.filter(({ from, to }) => from && from !== to));
}

/** Lays out one group's boxes in layers. An edge with no `from` enters the group, and one with no `to` leaves it. */
function arrange(boxes, edges, header) {
  const depth = assignLayers(boxes, edges);
  const layers = Array.from({ length: depth + 2 }, () => []);
  for (const box of boxes) layers[box.layer].push(box);
  const { links, entries, exits } = route(edges, layers);
  spread(layers, links);

  const all = layers.flat();
  const left = all.reduce((least, each) => Math.min(least, each.x - each.width / 2), Infinity) - PADDING;
  for (const each of all) each.x -= left;
  const width = all.reduce((most, each) => Math.max(most, each.x + each.width / 2), 0) + PADDING;

  // Lines that run far sideways get more room to do so.
  const [arriving, floors] = [Map.groupBy(links, (link) => link.to.layer), []];
  layers.forEach((layer, number) => {
    const sideways = (arriving.get(number) ?? []).map((it) => Math.abs(it.from.x + it.out - it.to.x - it.into));
    const room = Math.min(sideways.reduce((a, b) => Math.max(a, b), 0) / 12, GAP);
    const top = number ? floors.at(-1) + (number > depth ? PADDING : GAP) + room : 0;
    for (const each of layer) each.y = top;
    floors.push(top + layer.reduce((most, each) => Math.max(most, each.height), number ? 0 : header));
  });

  const lines = links.map(({ signal, from, to, out, into }) => ({
    signal,
    reader: to.inner ? null : to.item,
    points: [[from.x + out, from.y + from.height], [from.x + out, floors[from.layer]], [to.x + into, to.y]],
  }));
  return { width, height: floors.at(-1), boxes, lines, entries, exits };
}

/**
 * Sets each box's `layer`, and returns the number of layers. A box goes just below its lowest source, or if it has no
 * source, just above its first reader.
 */
function assignLayers(boxes, edges) {
  const inner = edges.filter(({ from, to }) => from && to);
  const [above, below] = [Map.groupBy(inner, (edge) => edge.to), Map.groupBy(inner, (edge) => edge.from)];
  for (const box of boxes) {
    box.layer = (above.get(box) ?? []).reduce((layer, { from }) => Math.max(layer, from.layer + 1), 1);
  }
  const depth = boxes.reduce((most, box) => Math.max(most, box.layer), 0);
  for (const box of boxes.filter((each) => !above.has(each) && below.has(each))) {
    box.layer = below.get(box).reduce((layer, { to }) => Math.min(layer, to.layer - 1), depth);
  }
  return depth;
}

/** Cuts the edges into links between neighbouring layers. `out` and `into` are offsets from their ends' centres. */
function route(edges, layers) {
  const [links, entries, exits] = [[], new Map(), new Map()];
  const waypoint = (layer) => layers[layer][layers[layer].push({ layer, x: 0, width: 0, height: 0 }) - 1];
  const offset = (end, side, signal) => (end.inner ? end.inner[side].get(signal).x - end.width / 2 : 0);
  for (const [signal, own] of Map.groupBy(edges, (edge) => edge.signal)) {
    const link = (from, to) =>
      links.push({ signal, from, to, out: offset(from, "exits", signal), into: offset(to, "entries", signal) });
    const trunk = [own[0].from ?? entries.set(signal, waypoint(0)).get(signal)];
    for (const reader of new Set(own.map((edge) => edge.to))) {
      const end = reader ?? exits.set(signal, waypoint(layers.length - 1)).get(signal);
      while (trunk.at(-1).layer < end.layer - 1) {
        trunk.push(waypoint(trunk.at(-1).layer + 1));
        link(trunk.at(-2), trunk.at(-1));
      }
      link(trunk[end.layer - 1 - trunk[0].layer], end);
    }
  }
  return { links, entries, exits };
}
