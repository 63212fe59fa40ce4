// Finds out what a model needs from the spec. Only a job parses a model, so this runs jobs that stop after planning.

import { jobPath, json, Problem, text, watch } from "./api.js";
import { SCRATCH_LABELS, usingScratchJob } from "./scratch.js";

/**
 * Yields what each job finds: the `inputs` of a model that needs nothing more, a problem that says what is `open`, or
 * another `problem` with its `log`. The compiler names the open sizes first, and then one missing bound at a time.
 * So each job takes the values that the last one suggested, to get further.
 */
export async function* findings(upload, spec, options) {
  for (;;) {
    const found = await read(upload, spec, options);
    if (found.problem?.code === "missing_data" && upload.relocate(found.problem.locations)) continue;
    yield found;
    if (!found.open) return;
    const suggested = Object.entries(found.open.fix).map(([field, entries]) => [field, { ...spec[field], ...entries }]);
    const next = { ...spec, ...Object.fromEntries(suggested) };
    if (JSON.stringify(next) === JSON.stringify(spec)) return;
    spec = next;
  }
}

async function read(upload, spec, options) {
  const { signal, onJob } = options;
  const job = await upload.submit({ ...spec, plan_only: true }, SCRATCH_LABELS, options);
  try {
    return await usingScratchJob(job, async (id) => {
      const { status, error } = await watch(id, signal, onJob);
      if (status === "cancelled") {
        throw new Problem({ title: "The model was not read", detail: "Its job was cancelled." });
      }
      if (!error) return { inputs: (await json("GET", `${jobPath(id)}/placement`, { signal })).inputs };
      if (error.code === "unbound_dims") return { open: error };
      return { problem: error, log: await text(`${jobPath(id)}/logs`, { signal }) };
    });
  } catch (error) {
    if (error.problem?.code !== "not_found") throw error;
    return read(upload, spec, options); // Another tab took the job for one that was left behind, and deleted it.
  }
}
