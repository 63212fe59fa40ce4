// The rows of the table of sizes. Each field has a `name`, its `row`, its `value` for the spec and that as `text`.

import { h } from "../common/dom.js";

function numberInput(name, role, more) {
  return h("input", { type: "number", min: 0, "aria-label": `${name}: ${role}`, ...more });
}

function numberIn(text) {
  return text ? +text : undefined;
}

/** A range, any part of which may be left out. Equal ends fix the size, and with no part the spec gets nothing. */
export function sizeField(name, extent) {
  const given = typeof extent === "number" ? { min: extent, max: extent } : extent;
  const least = numberInput(name, "smallest", { value: given?.min });
  const most = numberInput(name, "largest", { value: given?.max });
  const typical = numberInput(name, "typical", { value: given?.typical });
  const inputs = [least, most, typical];
  let allowed = {};
  const oninput = () => {
    most.min = typical.min = least.value || allowed.min || 0;
    typical.max = most.value;
    typical.placeholder = most.value || (allowed.typical ?? "");
  };
  oninput();
  return {
    name,
    row: h("tr", { oninput }, [name, ...inputs].map((cell) => h("td", cell))),
    /** Shows, in the empty inputs, the range that the model allows and the typical size that the compiler guesses. */
    suggest(range) {
      [allowed, least.placeholder, most.placeholder] = [range, range.min, range.max ?? "open"];
      oninput();
    },
    value() {
      if (!inputs.some((input) => input.value)) return undefined;
      const [min = allowed.min, max, usual] = inputs.map((input) => numberIn(input.value));
      return max !== undefined && min === max ? max : { min, max, typical: usual };
    },
    text() {
      const span = least.value === most.value ? least.value : `${least.value}..${most.value}`;
      return [span, typical.value && `typically ${typical.value}`].filter(Boolean).join(" ");
    },
  };
}

/** The whole shape of an input whose rank is not known. A range may leave out either end. */
export function shapeField(name) {
  const input = h("input", {
    "aria-label": `${name}: shape`,
    placeholder: "As in 1..8, 3, .. where .. is any size; empty for a scalar",
    pattern: "\\s*((\\d*\\.\\.\\d*|\\d+)\\s*(,\\s*|$))*",
  });
  const extent = ([number, min, max]) => (min === undefined ? +number : { min: numberIn(min), max: numberIn(max) });
  return {
    name,
    row: h("tr", h("td", name), h("td", { colspan: 3 }, input)),
    value: () => [...input.value.matchAll(/(\d*)\.\.(\d*)|\d+/g)].map(extent),
    text: () => input.value,
  };
}

/** The largest size of a tensor whose size depends on data. */
export function boundField(name, most) {
  const input = numberInput(name, "bound", { value: most, placeholder: "open" });
  return {
    name,
    row: h("tr", h("td", name), h("td", h("small", "depends on data")), h("td", input), h("td")),
    value: () => numberIn(input.value),
    text: () => input.value,
  };
}
