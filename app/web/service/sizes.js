// The fields for a spec's `dims`, `shapes` and `bounds`. A field keeps its value when the model is replaced.

import { fill, h } from "../common/dom.js";
import { boundField, shapeField, sizeField } from "./fields.js";
import { refusal } from "./upload.js";

const TITLES = ["Open size", "Size, or smallest", "Largest", "Typical"];
const RANGES = "With a largest size, the library serves a range. It is tuned for the typical, or else the largest.";
const BOUNDS = "A size that depends on data needs a bound. Memory is planned for that, and a run beyond it fails.";

/**
 * An entry is one key of one section of the spec, such as `batch` in `dims`, with the `fields` that give its `value`.
 * It is there because the model asks for it, or because it `isGiven` by the job that is being edited.
 */
export class Sizes {
  #entries = [];
  #fields = new Map(); // Every field that has been shown, by its kind and name.
  #cleared = new Set(); // The fields that were taken away since a model last said what it needs.
  #unused = []; // Those of the cleared fields that the present model then did not ask for.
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

  /** Adds what an `unbound_dims` problem asks for. A size with a name goes in `dims`, and one without in `shapes`. */
  ask({ inputs = [], dims = [], tensors = [] }) {
    // A corrected model may have renamed a size that was set. Its field is then empty, so that it is not overlooked.
    const size = (name) => this.#field(sizeField, name, this.#cleared.size > 0 ? null : 1);
    for (const name of dims) this.#add("dims", name, size(name));
    for (const { name, shape } of inputs.filter((input) => !input.shape || input.shape.includes(null))) {
      const axes = shape?.map((extent, axis) => extent ?? size(`${name}[${axis}]`));
      this.#add("shapes", name, axes ?? this.#field(shapeField, name));
    }
    for (const name of tensors) this.#add("bounds", name, this.#field(boundField, name));
    this.#unused.push(...this.#cleared);
    this.#cleared.clear();
    this.#draw();
  }

  /** Takes away what the model asked for, since another model has come. With `alsoGiven`, no entry stays. */
  clear({ alsoGiven = false } = {}) {
    const gone = this.#entries.filter(({ isGiven }) => alsoGiven || !isGiven);
    this.#entries = this.#entries.filter((entry) => !gone.includes(entry));
    // A bound that was asked for is not missed: a model that needs it asks again.
    const missed = gone.filter(({ section, isGiven }) => isGiven || section !== "bounds");
    for (const field of missed.flatMap(({ fields }) => fields)) this.#cleared.add(field);
    this.#unused = [];
    this.#draw();
  }

  spec({ onlyGiven = false } = {}) {
    const spec = { dims: {}, shapes: {}, bounds: {} };
    for (const { section, key, value } of this.#entries.filter(({ isGiven }) => isGiven || !onlyGiven)) {
      spec[section][key] = value();
    }
    return spec;
  }

  /** A bound's field may be empty if the further fields have that bound, or `constants` that may decide the size. */
  requireBounds({ bounds, constants }) {
    const needed = this.#entries.filter(({ section, isGiven }) => section === "bounds" && !isGiven);
    const lacking = needed.find(({ key }) => bounds?.[key] === undefined);
    if (lacking && !constants) {
      throw refusal(`The size of ${lacking.key} depends on data. Under Inputs, give the largest that it can have.`);
    }
  }

  #field(kind, name, value = null) {
    const key = `${kind.name} ${name}`;
    if (!this.#fields.has(key)) this.#fields.set(key, kind(name, value));
    return this.#fields.get(key);
  }

  /** `content` is one field, or the axes of a shape, of which some are fields. */
  #add(section, key, content) {
    if (this.#entries.some((entry) => entry.section === section && entry.key === key)) return;
    const valueOf = (it) => (it.row ? it.value() : it);
    const value = () => (Array.isArray(content) ? content.map(valueOf) : content.value());
    this.#entries.push({ section, key, value, fields: [content].flat().filter((it) => it.row) });
  }

  #draw() {
    const fields = this.#entries.flatMap((entry) => entry.fields);
    const rows = fields.map((field) => field.row);
    // Rows that stay are left where they are, since one of them may have the focus.
    for (const row of [...this.#body.children]) if (!rows.includes(row)) row.remove();
    this.#body.append(...rows.filter((row) => !row.parentNode));

    const notes = new Set(this.#entries.map(({ section }) => (section === "bounds" ? BOUNDS : RANGES)));
    const unused = this.#unused.filter((field) => !fields.includes(field) && field.text());
    const listed = unused.map((field) => `${field.name} = ${field.text()}`).join(", ");
    const notice = unused.length > 0 && h("p.notice", `These earlier sizes do not apply to this model: ${listed}.`);
    fill(this.#notes, [...notes].map((note) => h("p.note", note)), notice);
    [this.#table.hidden, this.element.hidden] = [rows.length === 0, rows.length === 0 && !notice];
  }
}
