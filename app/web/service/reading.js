// Finds out a model's inputs and open sizes. Only a job parses a model, so this runs a job that stops after planning.

import { jobPath, json, Problem, text, watch } from "./api.js";
import { SCRATCH_LABELS, usingScratchJob } from "./scratch.js";

/** Gives the plan's `placement`, or the `rankless` inputs whose shapes it needs, or a `problem` with its `log`. */
export async function readModel(upload, spec, options) {
  const found = await plan(upload, spec, options);
  const hasMovedData = found.problem?.code === "missing_data" && upload.relocate(found.problem.locations);
  return hasMovedData ? readModel(upload, spec, options) : found;
}

async function plan(upload, spec, options) {
  const { signal, onJob } = options;
  const job = await upload.submit({ ...spec, plan_only: true }, SCRATCH_LABELS, options);
  try {
    return await usingScratchJob(job, async (id) => {
      const { status, error } = await watch(id, signal, onJob);
      if (status === "cancelled") {
        throw new Problem({ title: "The model was not read", detail: "Its job was cancelled." });
      }
      if (!error) return { placement: await json("GET", `${jobPath(id)}/placement`, { signal }) };
      if (error.code === "unbound_dims") return { rankless: error.inputs };
      return { problem: error, log: await text(`${jobPath(id)}/logs`, { signal }) };
    });
  } catch (error) {
    if (error.problem?.code !== "not_found") throw error;
    return plan(upload, spec, options); // Another tab took the job for one that was left behind, and deleted it.
  }
}
