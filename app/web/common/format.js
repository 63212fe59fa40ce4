// Formats figures and names for people.

const UNKNOWN = "–";

export function duration(seconds) {
  return scaled(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]]);
}

export function milliseconds(value) {
  return duration(value == null ? null : value / 1000);
}

/** Formats a cosine. It is rounded down, so that one which misses a gate never looks as if it met it. */
export function similarity(cosine) {
  return cosine == null ? UNKNOWN : (Math.floor(cosine * 1e4 + 1e-9) / 1e4).toFixed(4);
}

export function size(bytes) {
  return scaled(bytes, [[1e9, "GB"], [1e6, "MB"], [1e3, "KB"], [1, "B"]]);
}

/** Formats a share. Rounding never turns a small share into 0%, or a large one into 100%. */
export function percent(share) {
  if (share === 0 || Math.abs(share - 1) < 1e-12) return `${Math.round(share * 100)}%`;
  return share < 0.001 ? "<0.1%" : share > 0.999 ? ">99.9%" : `${(share * 100).toFixed(1)}%`;
}

export function counted(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

export function shape(sizes) {
  return `[${sizes.map((each) => each ?? "?").join(", ")}]`;
}

export function label(node) {
  return node.name || `node ${node.index}${node.path ? ` in ${node.path}` : ""}`;
}

/** The operators of some nodes, as in "4 Conv, 3 Relu", with the most work first. */
export function operators(nodes) {
  const work = ([, own]) => sum(own, (node) => (node.flops ?? 0) + 1);
  const ranked = [...Map.groupBy(nodes, (node) => node.op)].sort((a, b) => work(b) - work(a));
  return ranked.map(([op, own]) => `${own.length} ${op}`).join(", ");
}

export function sum(items, figure) {
  return items.reduce((total, item) => total + (figure(item) ?? 0), 0);
}

function scaled(value, units) {
  if (value == null) return UNKNOWN;
  const [scale, unit] = units.find(([scale]) => value / scale >= 0.9995) ?? units.at(-1);
  return `${Number((value / scale).toPrecision(3))} ${unit}`;
}
