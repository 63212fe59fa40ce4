// What the list of jobs and a job's own screen both say of a job, and do with it.

import { badge, h } from "../common/dom.js";
import { duration } from "../common/format.js";
import { modelName } from "../report/names.js";
import { deleteJob, hasEnded } from "./api.js";
import { confirmed } from "./dialog.js";
import { live } from "./trouble.js";

/** Returns the job's status badge. While the service is in trouble, an unfinished job is shown as unknown. */
export function statusOf(job, ...more) {
  return hasEnded(job) ? [badge(job.status), more] : live([badge(job.status), more], badge("unknown"));
}

export function timeTaken({ started_at, finished_at }) {
  return started_at && finished_at && duration((Date.parse(finished_at) - Date.parse(started_at)) / 1000);
}

export function submittedAt(job) {
  return new Date(job.created_at).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

/** Deletes the job if the user confirms that, and returns whether it was deleted. */
export async function offerToDelete(job) {
  const warning = h(
    "p",
    [h("b", modelName(job)), ", job ", h("code", job.id), hasEnded(job) ? ", will be" : ", will be stopped and"],
    " removed with its results and its log. This cannot be undone.",
  );
  if (!(await confirmed("Delete this job?", warning, "Delete"))) return false;
  await deleteJob(job.id);
  return true;
}
