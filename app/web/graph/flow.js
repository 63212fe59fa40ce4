// The submitted graph as vertices, each with the `sources` that it reads and the `scope` that it is drawn in.
// A vertex is an input, a node, a copy or an output, as its `kind` says. Its `subject` is the placement's record.

const HOST = "cpu";

/** Returns the vertices of a placement in topological order. */
export function flowOf(placement) {
  const inputs = placement.inputs.map((port) => vertex("input", port));
  const nodes = placement.nodes.map((node) => vertex("node", node));
  const outputs = placement.outputs.map((port) => vertex("output", port));
  const tensors = new Map(inputs.map((input) => [key("", input.subject.name), input]));
  for (const each of nodes) {
    for (const name of each.subject.outputs.filter(Boolean)) tensors.set(key(each.subject.path, name), each);
  }
  const connect = (reader, names, path) => {
    const found = names.map((name) => [name, lookUp(tensors, name, path)]);
    reader.sources = new Map(found.filter(([, source]) => source));
  };
  for (const each of nodes) connect(each, each.subject.inputs, each.subject.path);
  for (const each of outputs) connect(each, [each.subject.name]);
  nest(nodes);

  const uncopied = inOrder([...inputs, ...nodes, ...outputs]);
  const copies = insertCopies(placement.copies, uncopied, tensors);
  return inOrder([...uncopied.slice(0, uncopied.length - outputs.length), ...copies, ...outputs]);
}

/** Leaves out the vertices that no data passes: folded nodes, and removed nodes without a source or a reader. */
export function onlyRunning(vertices) {
  const kept = new Set();
  for (const each of vertices) {
    const fate = each.subject.fate ?? "placed";
    const isPassed = fate === "removed" && [...each.sources.values()].some((source) => kept.has(source));
    if (fate === "placed" || isPassed) kept.add(each);
  }
  const read = new Set();
  for (const each of [...kept].reverse()) {
    if (each.subject.fate === "removed" && !read.has(each)) kept.delete(each);
    else each.sources.forEach((source) => read.add(source));
  }
  return [...kept];
}

function vertex(kind, subject) {
  return { kind, subject, scope: components(subject.scope ?? ""), sources: new Map() };
}

/** Splits a scope at its dots. A number stays with its name: `encoder.layer.3` is `encoder` and `layer.3`. */
function components(scope) {
  return scope.split(/\.(?!\d+(?:\.|$))/).filter(Boolean);
}

function key(path, name) {
  return `${path ?? ""}\0${name}`;
}

/**
 * Finds the vertex that writes a tensor. A subgraph, whose path is like `3/body/0/then_branch`, also sees the tensors
 * of the graphs around it.
 */
function lookUp(tensors, name, path) {
  const found = tensors.get(key(path, name));
  return found || !path ? found : lookUp(tensors, name, path.split("/").slice(0, -2).join("/"));
}

/** A subgraph is drawn as a scope beside the node that holds it, and its results lead to that node. */
function nest(nodes) {
  const byPosition = new Map(nodes.map((each) => [key(each.subject.path, each.subject.index), each]));
  const read = new Set(nodes.flatMap((each) => [...each.sources.values()]));
  for (const each of nodes.filter(({ subject }) => subject.path)) {
    const steps = each.subject.path.split("/");
    const [index, attribute] = steps.splice(-2);
    const holder = byPosition.get(key(steps.join("/"), index));
    each.scope = [...holder.scope, `${attribute} of ${holder.subject.op} ${index}`];
    if (!read.has(each)) holder.sources.set(each, each);
  }
}

/** Puts each copy between its tensor and the readers on its destination, in the innermost scope that has them all. */
function insertCopies(copies, vertices, tensors) {
  const readers = Map.groupBy(
    vertices.flatMap((reader) => [...reader.sources].map(([name, source]) => ({ reader, name, source }))),
    (read) => read.source,
  );
  // A removed node runs nowhere, and is on the side of the node that it hands its data to.
  const devices = new Map();
  for (const each of vertices.toReversed()) {
    const onward = (readers.get(each) ?? []).map((read) => devices.get(read.reader)).find(Boolean);
    devices.set(each, each.kind === "output" ? HOST : each.subject.fate === "removed" ? onward : each.subject.device);
  }
  const arrived = new Map();
  return copies.map((copy) => {
    const made = vertex("copy", copy);
    const origin = tensors.get(key("", copy.tensor));
    const source = arrived.get(key(copy.from, copy.tensor)) ?? origin;
    arrived.set(key(copy.to, copy.tensor), made);
    if (!source) return made;
    const reads = (readers.get(origin) ?? []).filter(
      ({ reader, name }) => name === copy.tensor && devices.get(reader) === copy.to,
    );
    for (const { reader, name } of reads) reader.sources.set(name, made);
    made.sources.set(copy.tensor, source);
    made.scope = reads.reduce((scope, { reader }) => commonScope(scope, reader.scope), source.scope);
    return made;
  });
}

function commonScope(a, b) {
  const end = a.findIndex((name, depth) => name !== b[depth]);
  return end < 0 ? a : a.slice(0, end);
}

/** Sorts the vertices topologically, moving as few as it can. A cycle among unused nodes loses an edge. */
function inOrder(vertices) {
  const [entered, ordered] = [new Set(), new Set()];
  const pending = vertices.toReversed();
  while (pending.length) {
    const next = pending.at(-1);
    if (entered.has(next)) {
      for (const [name, source] of next.sources) if (!ordered.has(source)) next.sources.delete(name);
      ordered.add(pending.pop());
    } else {
      entered.add(next);
      for (const source of [...next.sources.values()].reverse()) if (!entered.has(source)) pending.push(source);
    }
  }
  return [...ordered];
}
