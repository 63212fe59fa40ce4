// Builds elements. A string only ever becomes a text node, so no name from a model is read as markup.

/** `h("a.button", {href, onclick}, "text", child, [more])`. An attribute or child that is null or false is left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return build(element, rest);
}

export function svg(tag, ...rest) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), rest);
}

/** Replaces the element's children, which may be nested in arrays, and returns the element. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isGiven));
  return element;
}

export function card(title, ...children) {
  return h("section.card", { "aria-label": title }, h("h2", title), children);
}

/** Builds a description list from `[term, value]` pairs, and leaves out the pairs that have no value. */
export function facts(...pairs) {
  const known = pairs.filter(([, value]) => isGiven(value) && value.length !== 0);
  return h("dl", known.map(([term, value]) => [h("dt", term), h("dd", value)]));
}

export function linkButton(text, onclick) {
  return h("button.link", { type: "button", onclick }, text);
}

const SIGNS = { succeeded: "✓", passed: "✓", failed: "✕", running: "▶", queued: "…", unknown: "?" };

/** The status of a job or a check, in a word and a sign as well as a colour. */
export function badge(status) {
  const sign = h("span", { "aria-hidden": "true" }, SIGNS[status] ?? "–");
  return h("span.badge", { "data-status": status }, sign, status.replaceAll("_", " "));
}

function isGiven(value) {
  return value !== null && value !== undefined && value !== false;
}

function build(element, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes).filter(([, value]) => isGiven(value))) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}
