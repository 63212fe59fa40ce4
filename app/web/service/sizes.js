// The fields for a spec's `dims`, `shapes` and `bounds`. A field keeps its value when the model is replaced.

import { fill, h } from "../common/dom.js";
import { boundField, shapeField, sizeField } from "./fields.js";

const TITLES = ["Size", "Smallest", "Largest", "Typical"];
const HINTS =
  "These are optional: the library takes any size that the model does, and its memory follows the run. It is tuned " +
  "for the typical size, or else the largest. With a largest for every size, a run allocates nothing.";

/**
 * An entry is one key of one section of the spec, such as `batch` in `dims`, with the `fields` that give its `value`.
 * It is there because the model leaves it open, or because it `isGiven` by the job that is being edited.
 */
export class Sizes {
  #entries = [];
  #fields = new Map(); // Every field that has been shown, by its kind and name.
  hasUnmatchedValues = false; // Whether sizes were set for an earlier model, and the present one is not read yet.
  #body = h("tbody");
  #notes = h("div.alerts");
  #table = h("table.sizes", h("thead", h("tr", TITLES.map((title) => h("th", title)))), this.#body);
  element = h("div.alerts", this.#table, this.#notes);

  constructor({ dims = {}, shapes = {}, bounds = {} } = {}) {
    const size = (name, extent) => this.#field(sizeField, name, extent);
    for (const [name, extent] of Object.entries(dims)) this.#add("dims", name, size(name, extent));
    for (const [name, shape] of Object.entries(shapes)) {
      const axes = shape.map((it, axis) => (typeof it === "string" ? it : size(`${name}[${axis}]`, it)));
      this.#add("shapes", name, axes);
    }
    for (const [name, most] of Object.entries(bounds)) this.#add("bounds", name, this.#field(boundField, name, most));
    for (const entry of this.#entries) entry.isGiven = true;
    this.#draw();
  }

  /** Adds a field for each size that a plan's `placement` leaves open, and for the shape of each `rankless` input. */
  offer({ dims, open_sizes: open } = {}, rankless = []) {
    for (const name of open?.dims ?? []) {
      const field = this.#field(sizeField, name);
      field.suggest(dims[name]);
      this.#add("dims", name, field);
    }
    for (const name of open?.tensors ?? []) this.#add("bounds", name, this.#field(boundField, name));
    for (const { name } of rankless) this.#add("shapes", name, this.#field(shapeField, name));
    this.hasUnmatchedValues = false;
    // A corrected model may have renamed a size that was set, which the user should not overlook.
    this.#draw([...this.#fields.values()].filter((field) => field.text() && !this.#shown().includes(field)));
  }

  /** Takes away the sizes of a model, since another model has come. With `alsoGiven`, no entry stays. */
  clear({ alsoGiven = false } = {}) {
    this.#entries = this.#entries.filter(({ isGiven }) => isGiven && !alsoGiven);
    this.hasUnmatchedValues = [...this.#fields.values()].some((field) => field.text());
    this.#draw();
  }

  spec({ onlyGiven = false } = {}) {
    const spec = { dims: {}, shapes: {}, bounds: {} };
    for (const { section, key, value } of this.#entries.filter(({ isGiven }) => isGiven || !onlyGiven)) {
      spec[section][key] = value();
    }
    return spec;
  }

  #field(kind, name, value = null) {
    const key = `${kind.name} ${name}`;
    if (!this.#fields.has(key)) this.#fields.set(key, kind(name, value));
    return this.#fields.get(key);
  }

  #shown() {
    return this.#entries.flatMap((entry) => entry.fields);
  }

  /** `content` is one field, or the axes of a shape, of which some are fields. A field serves only one entry. */
  #add(section, key, content) {
    if (this.#shown().includes(content)) return;
    const valueOf = (axis) => (axis.row ? (axis.value() ?? {}) : axis);
    const value = () => (Array.isArray(content) ? content.map(valueOf) : content.value());
    this.#entries.push({ section, key, value, fields: [content].flat().filter((it) => it.row) });
  }

  #draw(unused = []) {
    const rows = this.#shown().map((field) => field.row);
    // Rows that stay are left where they are, since one of them may have the focus.
    for (const row of [...this.#body.children]) if (!rows.includes(row)) row.remove();
    this.#body.append(...rows.filter((row) => !row.parentNode));

    const hasHints = this.#entries.some(({ section }) => section !== "shapes");
    const listed = unused.map((field) => `${field.name} = ${field.text()}`).join(", ");
    const notice = unused.length > 0 && h("p.notice", `These earlier sizes do not apply to this model: ${listed}.`);
    fill(this.#notes, hasHints && h("p.note", HINTS), notice);
    [this.#table.hidden, this.element.hidden] = [rows.length === 0, rows.length === 0 && !notice];
  }
}
