// Gathers vertices into a tree of groups, none of which has too many children to take in at a glance.
//
// Scopes give the groups where the model has them. A scope that data leaves and enters again becomes several groups,
// so that children never form a cycle. What is still too long is cut where the fewest tensors cross.

const MOST_CHILDREN = 20;
const MOST_PIECES = 8;
const FEWEST_IN_A_RUN = 4;

/** A group has a `name` or null, its `children` in topological order, and all the `vertices` below it. */
export function groupsOf(vertices) {
  const { input = [], output = [] } = Object.groupBy(vertices, (each) => each.kind);
  const inner = vertices.filter((each) => each.kind === "node" || each.kind === "copy");
  const whole = gather(inner, 0, []);
  return group(null, [...ports(input), ...(whole.children ?? [whole]), ...ports(output)]);
}

export function verticesOf(item) {
  return item.vertices ?? [item];
}

/** Opens whole levels of scopes while few boxes show, and then, with more room, the groups that `isMixed` picks. */
export function openAtFirst(root, isMixed) {
  const open = new Set([root]);
  let shown = root.children;
  const isScope = (item) => item.name !== null || root.vertices.length <= 16;
  for (const [wanted, room] of [[isScope, 16], [isMixed, 24]]) {
    for (;;) {
      const opened = new Set(shown.filter((item) => item.children && wanted(item)));
      const next = shown.flatMap((item) => (opened.has(item) ? item.children : item));
      if (!opened.size || next.length > room) break;
      opened.forEach((item) => open.add(item));
      shown = next;
    }
  }
  return open;
}

function group(name, children) {
  const made = { kind: "group", name, children, vertices: children.flatMap(verticesOf) };
  for (const child of children) child.parent = made;
  return made;
}

/** Groups many inputs or outputs into one box. A model with a key-value cache has dozens. */
function ports(vertices) {
  return vertices.length > 6 ? [group(null, inPieces(vertices))] : vertices;
}

/** Groups the vertices by their scopes from `depth` on. `names` are the enclosing scopes that hold nothing else. */
function gather(vertices, depth, names) {
  if (vertices.length === 1) return vertices[0];
  const parts = convexParts(vertices, (each) => each.scope[depth] ?? each);
  if (parts.length === 1) return gather(vertices, depth + 1, [...names, vertices[0].scope[depth]]);
  const children = parts.map((part) => gather(part, depth + 1, [part[0].scope[depth]]));
  return group(names.join("."), inPieces(withRuns(children)));
}

/**
 * Partitions the vertices by `keyOf`, so that the parts are in topological order. Each step takes the first key whose
 * vertices wait for no other key's. If there is none, it takes the ready vertices of the first key.
 */
function convexParts(vertices, keyOf) {
  const waiting = Map.groupBy(vertices, keyOf);
  const left = new Set(vertices);
  const sources = (each) => [...each.sources.values()].filter((source) => left.has(source));
  const parts = [];
  while (left.size) {
    const isFree = ([key, own]) => own.every((each) => sources(each).every((source) => keyOf(source) === key));
    const key = waiting.entries().find(isFree)?.[0] ?? keyOf(left.values().next().value);
    const part = waiting.get(key).filter((each) => !sources(each).length && left.delete(each));
    const rest = waiting.get(key).filter((each) => left.has(each));
    if (rest.length) waiting.set(key, rest);
    else waiting.delete(key);
    parts.push(part);
  }
  return parts;
}

/** Among many scopes, a run of nodes that have none of their own becomes a group too. */
function withRuns(children) {
  if (children.length <= MOST_PIECES || !children.some((child) => child.children)) return children;
  const runs = [];
  for (const child of children) {
    if (child.kind === "node" && runs.at(-1)?.[0].kind === "node") runs.at(-1).push(child);
    else runs.push([child]);
  }
  return runs.flatMap((run) => (run.length < FEWEST_IN_A_RUN ? run : group(null, inPieces(run))));
}

/** Cuts too long a list into groups of about equal length, at the positions that the fewest tensors cross. */
function inPieces(items) {
  if (items.length <= MOST_CHILDREN) return items;
  const count = Math.min(MOST_PIECES, Math.ceil((1.5 * items.length) / MOST_CHILDREN));
  const [step, crossing] = [items.length / count, crossings(items)];
  const cuts = [0];
  for (let piece = 1; piece < count; piece++) {
    const even = Math.round(piece * step);
    const cost = (cut) => crossing[cut] + Math.abs(cut - even) / step;
    const reach = Math.floor(step / 3);
    const near = Array.from({ length: 2 * reach + 1 }, (_, offset) => even - reach + offset);
    cuts.push(near.reduce((best, cut) => (cost(cut) < cost(best) ? cut : best)));
  }
  return cuts.map((cut, piece) => group(null, inPieces(items.slice(cut, cuts[piece + 1]))));
}

/** For each position, how many vertices before it are read at or after it. */
function crossings(items) {
  const positions = new Map(items.flatMap((item, position) => verticesOf(item).map((each) => [each, position])));
  const lastRead = new Map();
  for (const [reader, position] of positions) {
    for (const source of reader.sources.values()) if (positions.has(source)) lastRead.set(source, position);
  }
  const change = Array(items.length + 1).fill(0);
  for (const [source, last] of lastRead) {
    change[positions.get(source) + 1] += 1;
    change[last + 1] -= 1;
  }
  let live = 0;
  return change.map((step) => (live += step));
}
