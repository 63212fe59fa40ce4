// What a job's model and target are called. A job has neither name: only the model's digest, and the target's attrs.

/** The page and `kiln compile` put the name of the model's file in the label `model`. */
export function modelName({ spec, labels, uploads }) {
  return spec.name === "model" ? (labels.model ?? `model ${uploads.model.slice(0, 8)}`) : spec.name;
}

/** The target with its backends and devices, as in "x86-64-v3 + dnnl + gpu:opencl". */
export function hardwareName(job, presets) {
  const devices = Object.entries(job.spec.devices ?? {}).map(([name, { kind }]) => `${name}:${kind}`);
  return [targetName(job, presets), ...(job.spec.backends ?? []), ...devices].join(" + ");
}

/** `presets` are those of `GET /v1/targets`. */
export function targetName({ spec, labels }, presets) {
  const { higher_levels: higher = [], ...lowest } = spec.target;
  const name = (level) => presetsOf(level, presets, labels.target).join(" or ") || `custom ${baseOf(level, presets)}`;
  return [lowest, ...higher].map(name).join(", ");
}

/** The names of the presets that are exactly this target. Some presets are equal, and a `hint` picks one of those. */
export function presetsOf(target, presets, hint) {
  const signature = ({ arch, libc, features, l1_bytes, l2_bytes, higher_levels = [] }) =>
    String([arch, libc, features.toSorted(), l1_bytes, l2_bytes, higher_levels.length]);
  const names = presets.filter((preset) => signature(preset.target) === signature(target)).map(({ name }) => name);
  return names.includes(hint) ? [hint] : names;
}

/** The preset with the most features that the target has too. */
function baseOf(target, presets) {
  const fits = ({ target: it }) =>
    it.arch === target.arch &&
    it.libc === target.libc &&
    it.features.every((name) => target.features.includes(name));
  const [best] = presets.filter(fits).sort((a, b) => b.target.features.length - a.target.features.length);
  return best?.name ?? target.arch;
}
