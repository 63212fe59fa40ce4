// The rows of the table of sizes. Each field has a `name`, its `row`, its `value` for the spec and that as `text`.

import { h } from "../common/dom.js";

function numberInput(name, role, more) {
  return h("input", { type: "number", min: 0, "aria-label": `${name}: ${role}`, ...more });
}

/** A number, or a range. */
export function sizeField(name, extent) {
  const least = numberInput(name, "size", { required: true, value: extent?.min ?? extent });
  const most = numberInput(name, "largest", { value: extent?.max });
  const typical = numberInput(name, "typical", { value: extent?.typical });
  const oninput = () => {
    most.min = typical.min = least.value;
    Object.assign(typical, { max: most.value, disabled: !most.value });
  };
  oninput();
  const range = () => ({ min: +least.value, max: +most.value, typical: typical.value ? +typical.value : undefined });
  return {
    name,
    row: h("tr", { oninput }, [name, least, most, typical].map((cell) => h("td", cell))),
    value: () => (most.value ? range() : +least.value),
    text: () => [least.value, most.value].filter(Boolean).join(".."),
  };
}

/** The whole shape of an input whose rank is not known. */
export function shapeField(name) {
  const input = h("input", {
    "aria-label": `${name}: shape`,
    placeholder: "1, 3, 32..224, or nothing for a scalar",
    pattern: "\\s*(\\d+(\\.\\.\\d+)?\\s*(,\\s*|$))*",
  });
  const extent = ([, min, max]) => (max ? { min: +min, max: +max } : +min);
  return {
    name,
    row: h("tr", h("td", name), h("td", { colspan: 3 }, input)),
    value: () => [...input.value.matchAll(/(\d+)(?:\.\.(\d+))?/g)].map(extent),
    text: () => input.value,
  };
}

/** The largest size of a tensor whose size depends on data. */
export function boundField(name, most) {
  const input = numberInput(name, "bound", { value: most });
  return {
    name,
    row: h("tr", h("td", name), h("td", h("small", "depends on data")), h("td", input), h("td")),
    value: () => (input.value ? +input.value : undefined),
    text: () => input.value,
  };
}
