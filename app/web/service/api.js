// Requests to the service. Each is safe to repeat, and is repeated until the service answers it or refuses it.

import { exchange } from "./exchange.js";
import { authorization, replacementOf, token } from "./token.js";
import { Trouble } from "./trouble.js";

const WAIT_SECONDS = 0.5;
const LONGEST_PAUSE_SECONDS = 5;
const FIRST_PATIENCE_SECONDS = 20;
const MOST_BROKEN_UPLOADS = 3;

const SILENT = { title: "The service is not answering.", detail: "The page keeps waiting." };
const UNREACHABLE = { title: "The service cannot be reached.", detail: "The page keeps trying." };
const SIGNED_OUT = { title: "The service needs a token.", detail: "Sign in to go on." };
const BROKEN_UPLOAD = {
  title: "The files cannot be sent",
  detail:
    "The service answers, but the upload breaks off. A file may be too large, or have changed since it was chosen.",
};

/** An RFC 9457 problem of the service's, or one that the page found itself. */
export class Problem extends Error {
  constructor(problem) {
    super(problem.detail);
    this.problem = problem;
  }
}

/** Paths are taken from the page's own folder, so that the service can stand under a prefix. */
export function urlOf(path) {
  return `.${path}`;
}

export function jobPath(id) {
  return `/v1/jobs/${encodeURIComponent(id)}`;
}

/** An artifact's own `url` includes any prefix, which `urlOf` would add a second time. */
export function artifactPath(id, name) {
  return `${jobPath(id)}/artifacts/${name.split("/").map(encodeURIComponent).join("/")}`;
}

/** Gives the answer as a Blob. `body` is a FormData or goes as JSON, and `onProgress` gets the share transferred. */
export async function request(method, path, options = {}) {
  const { body, signal } = options;
  const trouble = new Trouble();
  const onSilence = (isSilent) => (isSilent ? trouble.show(SILENT) : trouble.end());
  let [patience, brokenUploads] = [FIRST_PATIENCE_SECONDS, 0];
  try {
    for (let attempt = 1; ; attempt++) {
      const [sent, headers] = [token(), { ...options.headers, ...authorization() }];
      const answer = await exchange(method, urlOf(path), { ...options, headers, onSilence, patience });
      if (answer.status >= 200 && answer.status < 300) return answer.response;
      if (answer.isHung) {
        patience *= 2; // A service that is only slow gets enough time in the end.
        continue;
      }
      const problem = answer.status && (await problemIn(answer));
      if (problem.code === "unauthorized") {
        trouble.show(SIGNED_OUT);
        await replacementOf(sent, problem.detail, signal);
        trouble.end();
        continue;
      }
      if (problem && answer.status < 500) throw new Problem(problem);
      trouble.show(
        problem ? { title: `${problem.title}.`, detail: `${problem.detail} ${UNREACHABLE.detail}` } : UNREACHABLE,
      );
      await pause(Math.min(attempt, LONGEST_PAUSE_SECONDS), signal);
      if (!problem && body instanceof FormData) {
        // A browser does not say why an upload broke. If smaller requests get through, the files are the likely cause.
        await request("GET", "/v1/me", { signal });
        if (++brokenUploads === MOST_BROKEN_UPLOADS) throw new Problem(BROKEN_UPLOAD);
        trouble.end();
      }
    }
  } finally {
    trouble.end();
  }
}

export async function text(path, options) {
  return (await request("GET", path, options)).text();
}

export async function json(method, path, options) {
  return JSON.parse(await (await request(method, path, options)).text());
}

/** Gives the job's artifact of this name, parsed, or null if the job has none. */
export async function reportOf(job, name, signal) {
  return job.artifacts.some((it) => it.name === name) ? json("GET", artifactPath(job.id, name), { signal }) : null;
}

export function hasEnded(job) {
  return job.status !== "queued" && job.status !== "running";
}

/** Polls a job until it ends, passing each state to `onChange`, and returns the ended job. */
export async function watch(id, signal, onChange) {
  for (let wait = 0; ; wait = WAIT_SECONDS) {
    const job = await json("GET", `${jobPath(id)}?wait=${wait}`, { signal });
    onChange(job);
    if (hasEnded(job)) return job;
  }
}

/** A job that is gone already counts as deleted: the answer to an earlier attempt may have been lost. */
export async function deleteJob(id) {
  try {
    await request("DELETE", jobPath(id));
  } catch (error) {
    if (error.problem?.code !== "not_found") throw error;
  }
}

export function pause(seconds, signal) {
  signal?.throwIfAborted();
  return new Promise((resolve, reject) => {
    const stop = () => reject(signal.reason);
    signal?.addEventListener("abort", stop);
    setTimeout(() => resolve(signal?.removeEventListener("abort", stop)), 1000 * seconds);
  });
}

async function problemIn({ status, response }) {
  if (response?.type === "application/problem+json") return JSON.parse(await response.text());
  return { title: `The answer had the status ${status}`, detail: "It came from a proxy, and not from Tensorkiln." };
}
