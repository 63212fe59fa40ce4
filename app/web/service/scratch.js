// Jobs that the page makes for itself, to read a model's inputs or to store files. They are no compiles of the user's,
// so no screen shows them, and the page deletes each as soon as it has served.

import { deleteJob, hasEnded, jobPath, json, pause, urlOf } from "./api.js";
import { unlessRefused } from "./problem.js";
import { authorization } from "./token.js";

const LABEL = "kiln-page";
const SWEEP_SECONDS = 5;

export const SCRATCH_LABELS = { [LABEL]: "scratch" };

// The jobs that this tab has not deleted yet, each with the headers of the token that made it.
const own = new Map();

// Only a fetch with `keepalive` outlives its page.
addEventListener("pagehide", () => {
  for (const [id, headers] of own) {
    fetch(urlOf(jobPath(id)), { method: "DELETE", headers, keepalive: true }).catch(() => "A later sweep deletes it.");
  }
});

export function isScratch(job) {
  return job.labels[LABEL] === SCRATCH_LABELS[LABEL];
}

/** Gives what `use` gives, and deletes the job afterwards, or when the tab is closed or reloaded. */
export async function usingScratchJob({ id }, use) {
  own.set(id, authorization());
  try {
    return await use(id);
  } finally {
    unlessRefused(deleteJob(id).finally(() => own.delete(id)));
  }
}

/** Deletes the scratch jobs that other tabs left behind, as after a crash. It waits for each to end first. */
export async function sweepScratchJobs(signal) {
  const query = new URLSearchParams({ label: `${LABEL}=${SCRATCH_LABELS[LABEL]}` });
  for (;;) {
    const { jobs } = await json("GET", `/v1/jobs?${query}`, { signal });
    const others = jobs.filter(({ id }) => !own.has(id));
    if (others.length === 0) return;
    await deleteEnded(others);
    await pause(SWEEP_SECONDS, signal);
  }
}

export function deleteEnded(jobs) {
  return Promise.all(
    jobs.filter((job) => isScratch(job) && hasEnded(job) && !own.has(job.id)).map(({ id }) => deleteJob(id)),
  );
}
