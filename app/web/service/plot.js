// A small scatter plot. An axis has a `title`, gives a row's value by `of`, and has a `format` for it.

import { h, svg } from "../common/dom.js";

const [WIDTH, HEIGHT, RADIUS] = [440, 250, 9];
const MARGIN = { left: 66, right: 28, top: 16, bottom: 42 };
const ABOUT_TICKS = 4;

/** The numbered dot by which a row is found in the plots. */
export function marker({ index }) {
  return h("span.marker", { style: colourOf(index) }, index + 1);
}

/** Plots the rows that have both values, and returns null if none has. */
export function scatter(rows, x, y) {
  const shown = rows.filter((row) => x.of(row) != null && y.of(row) != null);
  if (!shown.length) return null;
  const [left, right, top, bottom] = [MARGIN.left, WIDTH - MARGIN.right, MARGIN.top, HEIGHT - MARGIN.bottom];
  const across = scaleOf(shown.map(x.of), x.top, left, right);
  const up = scaleOf(shown.map(y.of), y.top, bottom, top);
  const text = (attributes, content) => svg("text", { "dominant-baseline": "central", ...attributes }, content);
  const middle = { "text-anchor": "middle" };
  const point = (row) => {
    const [cx, cy] = [across.place(x.of(row)), up.place(y.of(row))];
    return svg(
      "g",
      { class: "point", style: colourOf(row.index) },
      svg("title", `${row.index + 1}: ${x.format(x.of(row))}, ${y.format(y.of(row))}`),
      svg("circle", { cx, cy, r: RADIUS }),
      text({ x: cx, y: cy, ...middle }, row.index + 1),
    );
  };
  const title = `${y.title} against ${x.title.toLowerCase()}`;
  return h(
    "figure",
    h("figcaption", title),
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      across.ticks.map((tick) => [
        svg("path", { d: `M${across.place(tick)} ${top}V${bottom}` }),
        text({ x: across.place(tick), y: bottom + 16, ...middle }, tick ? x.format(tick) : "0"),
      ]),
      up.ticks.map((tick) => [
        svg("path", { d: `M${left} ${up.place(tick)}H${right}` }),
        text({ x: left - 12, y: up.place(tick), "text-anchor": "end" }, tick ? y.format(tick) : "0"),
      ]),
      text({ x: (left + right) / 2, y: HEIGHT - 8, ...middle }, x.title),
      shown.map(point),
    ),
  );
}

/** Maps values to the pixels from `start` to `end`. It has round ticks, which run up from 0, or down from a `top`. */
function scaleOf(values, top, start, end) {
  const span = top === undefined ? Math.max(...values) : Math.max(top - Math.min(...values), 1e-3);
  const power = 10 ** Math.floor(Math.log10(span / ABOUT_TICKS));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * ABOUT_TICKS >= 0.999 * span);
  const steps = Math.ceil(span / step - 1e-9);
  const low = top === undefined ? 0 : top - steps * step;
  return {
    ticks: Array.from({ length: steps + 1 }, (_, n) => low + n * step),
    place: (value) => start + ((end - start) * (value - low)) / (steps * step),
  };
}

function colourOf(index) {
  return { "--place": `var(--place-${index})` };
}
