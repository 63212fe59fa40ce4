// The rest of the spec: the target, backends and device that the service offers, and any other field as JSON.

import { h } from "../common/dom.js";
import { presetsOf, targetName } from "../report/names.js";
import { refusal } from "./upload.js";

const USUAL_TARGET = "x86-64-v3";
const EXAMPLE = '{"on_device": [{"scope": "encoder.layer.3", "device": "cpu"}], "require": {"verified": "any"}}';
const SIZES = ["dims", "shapes", "bounds"];
const DEFAULTS = { name: "model", precision: "float32", generate: false, plan_only: false };

/** Gives the `element`, the chosen `target`, and `spec`, which adds the choices to sizes. A `job` fills them in. */
export function optionsForm({ targets, backends, devices }, job) {
  const target = targetMenu(targets, job);
  const device = deviceMenu(devices, job);
  const policy = menu(["priority", "cost"].map((name) => [name, name]), job?.spec.policy);
  const measure = h("input", { type: "checkbox", checked: Boolean(job?.spec.measure) });
  const further = h("textarea", { rows: 3, spellcheck: "false", placeholder: EXAMPLE });
  const external = backends
    .filter(({ name }) => name !== "native")
    .map((it) => ({ ...it, box: h("input", { type: "checkbox", checked: job?.spec.backends?.includes(it.name) }) }));
  const chosen = () => ({
    target: target.chosen(),
    policy: policy.chosen(),
    backends: external.filter(({ box }) => box.checked && !box.disabled).map(({ name }) => name),
    devices: device.chosen(),
    measure: measure.checked && (job?.spec.measure || true),
  });

  function offer() {
    const serves = (presets) => typeof target.chosen() !== "string" || presets.includes(target.chosen());
    for (const { box, available, targets } of external) box.disabled = !available || !serves(targets);
  }
  target.element.addEventListener("change", offer);
  offer();
  if (job) further.value = furtherText(job.spec, chosen().backends);
  further.rows = Math.min(Math.max(further.value.split("\n").length, 3), 12);

  const choice = ({ name, box, error }) => h("label", { title: error }, box, name);
  return {
    element: [
      h(
        "div.fields",
        field("Target", target.element),
        field("Device", device.element),
        field("Policy", policy.element),
        h("fieldset.field", h("legend", "Speed"), h("div", h("label", measure, "Measure"))),
        external.length > 0 && h("fieldset.field", h("legend", "Backends"), h("div", external.map(choice))),
      ),
      field(
        "Further spec fields, as JSON. They win over the form's, and a device from the menu is called gpu.",
        further,
      ),
    ],
    target: target.chosen,
    spec(sizes) {
      const given = objectIn(further.value);
      const merged = SIZES.filter((name) => given[name]?.constructor === Object);
      return {
        ...sizes,
        ...chosen(),
        ...given,
        ...Object.fromEntries(merged.map((it) => [it, { ...sizes[it], ...given[it] }])),
      };
    },
  };
}

/** Like JSON.parse, but an int64 among a spec's `constants` that a double would round is written back as it was. */
export function parseExactly(text) {
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (key, value, context) => (isRounded(value) ? JSON.rawJSON(context.source) : value));
}

/** Each of the `choices` is `[text, value]`. */
function menu(choices, selected) {
  const element = h(
    "select",
    choices.map(([text, value]) => h("option", { selected: value === selected }, text)),
  );
  return { element, chosen: () => choices[element.selectedIndex][1] };
}

function targetMenu(presets, job) {
  const choices = presets.map(({ name }) => [name, name]);
  if (!job) return menu(choices, USUAL_TARGET);
  const [preset] = presetsOf(job.spec.target, presets, job.labels.target);
  if (preset) return menu(choices, preset);
  return menu([[`${targetName(job, presets)}, as before`, job.spec.target], ...choices], job.spec.target);
}

/** A kind of device that needs an `arch` is offered once for each. A job's devices keep all their names and attrs. */
function deviceMenu(kinds, job) {
  const variantsOf = ({ name, attrs }) =>
    attrs.properties.arch?.enum.map((arch) => ({ kind: name, arch })) ?? [{ kind: name }];
  const offered = kinds.filter((kind) => kind.available).flatMap(variantsOf);
  const choices = [["none", {}], ...offered.map((gpu) => [Object.values(gpu).join(" "), { gpu }])];
  const before = Object.entries(job?.spec.devices ?? {}).map(([name, { kind }]) => `${name}:${kind}`);
  return menu(before.length ? [[`${before.join(" + ")}, as before`, job.spec.devices], ...choices] : choices);
}

/** The fields of a job's spec that have no control, and that do not have their default. */
function furtherText({ target, policy, measure, devices = {}, backends = [], ...rest }, checkedBackends) {
  const names = Object.keys(devices);
  const defaults = { ...DEFAULTS, default_device: names.length > 1 ? null : (names[0] ?? "cpu") };
  const fields = { ...rest, backends: String(backends) === String(checkedBackends) ? [] : backends };
  const lines = Object.entries(fields)
    .filter(([name, value]) => !SIZES.includes(name) && value !== defaults[name])
    .map(([name, value]) => [name, JSON.stringify(value, (key, it) => it ?? undefined)])
    .filter(([, text]) => ![undefined, "{}", "[]"].includes(text))
    .map(([name, text]) => `  "${name}": ${text}`);
  return lines.length ? `{\n${lines.join(",\n")}\n}` : "";
}

function field(title, control) {
  control.ariaLabel = title;
  return h("label.field", title, control);
}

function objectIn(text) {
  let value;
  try {
    value = parseExactly(text.trim() || "{}");
  } catch (error) {
    throw refusal(`The further spec fields are not JSON: ${error.message}.`);
  }
  if (Object.prototype.toString.call(value) === "[object Object]") return value;
  throw refusal(`The further spec fields must be one JSON object, as in ${EXAMPLE}.`);
}
