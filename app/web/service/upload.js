// The files of a compile. Each is sent once, and later jobs name it by its digest.
//
// A part has a `role` and a `name`. It has a `file` if the user chose it in this tab, and a `digest` once the service
// has it. External data also has a `location`, once it is known which one the model gives it.

import { json, Problem } from "./api.js";
import { SCRATCH_LABELS, usingScratchJob } from "./scratch.js";

export class Upload {
  // The Idempotency-Key of each request that has had no answer yet, so that sending it again makes no second job.
  #keys = new Map();
  #lastPost = Promise.resolve();

  constructor(parts = []) {
    const inRole = (role) => parts.filter((part) => part.role === role);
    [[this.model], this.data, [this.samples]] = ["model", "external data", "samples"].map(inRole);
    this.parts = [this.model, ...this.data, this.samples].filter(Boolean);
  }

  /** The files that the service keeps for a job. */
  static of({ uploads: { model, data, samples }, labels }) {
    const parts = [
      { role: "model", name: labels.model ?? "model.onnx", digest: model },
      ...Object.entries(data).map(([name, digest]) => ({ role: "external data", name, location: name, digest })),
      { role: "samples", name: labels.samples ?? "samples.npz", digest: samples },
    ];
    return new Upload(parts.filter((part) => part.digest));
  }

  /**
   * A model is what ends in `.onnx`, or the first file if it comes alone. An `.npz` is samples, and the rest external
   * data. Each replaces the part of its role or name. Another model also ends the external data of the last one, since
   * the weights of an earlier export would compile and verify, and be wrong.
   */
  with(files) {
    const isAlone = files.length === 1 && !this.model;
    const roleOf = ({ name }) =>
      /\.npz$/i.test(name) ? "samples" : /\.onnx$/i.test(name) || isAlone ? "model" : "external data";
    const added = files.map((file) => ({ role: roleOf(file), name: file.name, file }));
    for (const role of ["model", "samples"]) {
      const names = added.filter((part) => part.role === role).map((part) => part.name);
      if (names.length > 1) throw refusal(`Choose one file as the ${role}, and not ${names.join(" and ")}.`);
    }
    const { model, samples, data } = new Upload(added);
    const isKept = (old) => !(model && this.model) && !data.some(({ name }) => name === baseName(old.name));
    return new Upload(
      [model ?? this.model, ...this.data.filter(isKept), ...data, samples ?? this.samples].filter(Boolean),
    );
  }

  without(part) {
    const gone = part === this.model ? [part, ...this.data] : [part];
    return new Upload(this.parts.filter((each) => !gone.includes(each)));
  }

  /**
   * Gives each data file the `missing` location that ends in its name, since a browser does not tell a file's folder.
   * Returns whether any file got a location.
   */
  relocate(missing) {
    const byName = Map.groupBy(missing, baseName);
    const moved = this.data.filter((part) => !part.location && byName.get(part.name)?.length === 1);
    for (const part of moved) [part.location] = byName.get(part.name);
    return moved.length > 0;
  }

  /** Gives the new job. `options` has a `signal`, and `onProgress` for the files that must be sent. */
  async submit(spec, labels, options) {
    const request = JSON.stringify([spec, labels]);
    if (!this.#keys.has(request)) this.#keys.set(request, newKey());
    // A request waits for the one before it, which may be sending the very files that it needs.
    const post = () => this.#post(spec, labels, this.#keys.get(request), options);
    const job = await (this.#lastPost = this.#lastPost.then(post, post));
    this.#keys.delete(request);
    return job;
  }

  async #post(spec, labels, key, options) {
    const unsent = this.parts.filter((part) => !part.digest);
    if (unsent.length === this.parts.length) return this.#postFiles(spec, labels, key, options);
    const postDigests = () => this.#postDigests(spec, labels, key, options);
    if (unsent.length === 0) return postDigests();
    // A request has either files or digests, and a page that is served without TLS cannot compute a digest for PUT.
    // So the new files are stored as the external data of a scratch job, whose model is a placeholder.
    const numbered = unsent.map((part, number) => ({ role: "external data", name: String(number), file: part.file }));
    const carrier = new Upload([{ role: "model", file: new Blob(["none"]) }, ...numbered]);
    const job = await carrier.submit({ target: spec.target, plan_only: true }, SCRATCH_LABELS, options);
    unsent.forEach((part, number) => (part.digest = numbered[number].digest));
    return usingScratchJob(job, postDigests);
  }

  async #postFiles(spec, labels, key, options) {
    const body = new FormData();
    body.append("spec", JSON.stringify(spec));
    body.append("labels", JSON.stringify(labels));
    body.append("model", this.model.file);
    for (const part of this.data) body.append("data", part.file, locationOf(part));
    if (this.samples) body.append("samples", this.samples.file);
    const job = await postJob(body, key, options);
    for (const part of this.parts) part.digest = job.uploads[part.role] ?? job.uploads.data[locationOf(part)];
    return job;
  }

  async #postDigests(spec, labels, key, options) {
    const data = Object.fromEntries(this.data.map((part) => [locationOf(part), part.digest]));
    const body = { model: this.model.digest, data, samples: this.samples?.digest, spec, labels };
    try {
      return await postJob(body, key, { signal: options.signal });
    } catch (error) {
      if (error.problem?.code !== "unknown_file") throw error;
      // The service keeps a file that no job uses for only so long.
      const expired = this.parts.filter((part) => error.problem.missing.includes(part.digest));
      const lost = expired.filter((part) => !part.file).map((part) => part.name);
      if (lost.length) throw refusal(`The service no longer has ${lost.join(" and ")}. Drop the files here again.`);
      for (const part of expired) part.digest = null;
      return this.#post(spec, labels, key, options);
    }
  }
}

export function refusal(detail) {
  return new Problem({ title: "This cannot be submitted", detail });
}

function postJob(body, key, options) {
  return json("POST", "/v1/jobs", { ...options, body, headers: { "Idempotency-Key": key } });
}

/** A page that is served without TLS has no `crypto.randomUUID`. */
function newKey() {
  return `page-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
}

function locationOf(part) {
  return part.location ?? part.name;
}

function baseName(location) {
  return location.split("/").at(-1);
}
