// Gives each box and waypoint its `x`: near what it is linked with, and clear of its neighbours in the layer.
// Boxes weigh far more than waypoints, so a chain of boxes stays straight and long lines go around it.

const BETWEEN_BOXES = 18;
const BESIDE_A_LINE = 12;
const LIGHT = 0.001;

export function spread(layers, links) {
  const [above, below] = [Map.groupBy(links, (link) => link.to), Map.groupBy(links, (link) => link.from)];
  const down = (each) => (above.get(each) ?? []).map(({ from, out, into }) => [from, from.x + out - into]);
  const up = (each) => (below.get(each) ?? []).map(({ to, out, into }) => [to, to.x + into - out]);
  for (let round = 0; round < 3; round++) {
    for (const layer of layers) settle(layer, down);
    for (const layer of layers.toReversed()) settle(layer, up);
  }
  for (const layer of layers) settle(layer, down);

  // A line that has to go around a wide box does so from its start.
  const ahead = (each) => (each.isBox ? [] : up(each).filter(([other]) => !other.isBox));
  for (const layer of layers.toReversed()) settle(layer, ahead, { keepsOrder: true });
  settle(layers[0], up);
}

/**
 * Moves the members of a layer as near as possible to where their links pull them. For a member, `pulls` gives each
 * `[other, x]` at which its link with another would be vertical.
 */
function settle(layer, pulls, { keepsOrder = false } = {}) {
  const wishes = layer.map((each) => ({ each, x: mean(pulls(each)) ?? each.x }));
  if (!keepsOrder) wishes.sort((a, b) => a.x - b.x);

  // The nearest positions that keep the order are an isotonic regression: members that collide move as one block.
  const blocks = [];
  let offset = 0;
  wishes.forEach(({ each, x }, position) => {
    const before = wishes[position - 1]?.each;
    const gap = before?.isBox && each.isBox ? BETWEEN_BOXES : BESIDE_A_LINE;
    if (before) offset += (before.width + each.width) / 2 + gap;
    let block = { members: [[each, offset]], weight: weightOf(each), start: x - offset };
    while (blocks.length && blocks.at(-1).start > block.start) {
      const last = blocks.pop();
      const weight = last.weight + block.weight;
      const start = (last.start * last.weight + block.start * block.weight) / weight;
      block = { members: last.members.concat(block.members), weight, start };
    }
    blocks.push(block);
    layer[position] = each;
  });
  for (const { members, start } of blocks) for (const [each, own] of members) each.x = start + own;
}

function weightOf(each) {
  return each.isBox ? 1 : LIGHT;
}

function mean(pulls) {
  const weight = pulls.reduce((total, [other]) => total + weightOf(other), 0);
  return weight ? pulls.reduce((total, [other, x]) => total + weightOf(other) * x, 0) / weight : null;
}
