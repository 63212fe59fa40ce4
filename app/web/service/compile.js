// The form that submits a job: empty at first, or filled in from an earlier job.

import { card, fill, h, linkButton } from "../common/dom.js";
import { size } from "../common/format.js";
import { jobPath, json, text } from "./api.js";
import { Inputs, progressIn } from "./inputs.js";
import { optionsForm, parseExactly } from "./options.js";
import { errorView } from "./problem.js";
import { loading } from "./trouble.js";
import { Upload } from "./upload.js";

const MOST_LABELS = 32;

// This form keeps its files and choices while other screens are shown.
let fresh = null;

export async function showCompile(main, signal) {
  fresh ??= new Form(await offers(signal));
  fresh.show(main, signal);
}

/** The job has all that the form needs, so this works in any tab. */
export async function showEdit(main, id, signal) {
  const [offered, job] = await Promise.all([offers(signal), text(jobPath(id), { signal }).then(parseExactly)]);
  const form = new Form(offered, job);
  signal.addEventListener("abort", () => form.stopReading());
  form.show(main, signal);
}

async function offers(signal) {
  const answers = await Promise.all(["/v1/targets", "/v1/backends"].map((path) => json("GET", path, { signal })));
  return Object.assign({}, ...answers);
}

class Form {
  #options;
  #inputs;
  #labels;
  #upload = null;
  #reading = null;
  #sending = null;
  #files = h("ul.plain");
  #notice = h("div.alerts");
  #alerts = h("div.alerts");
  #submit = h("button.primary", "Compile");

  constructor(offered, job = null) {
    [this.#options, this.#inputs, this.#labels] = [optionsForm(offered, job), new Inputs(job?.spec), job?.labels];
    const picker = h("input", { type: "file", multiple: true, onchange: () => this.#add([...picker.files], picker) });
    const invitation = [h("b", "Drop an ONNX model here, or choose it"), "with any external data and .npz of samples"];
    this.element = h(
      "form.compile",
      { onsubmit: (event) => this.#compile(event) },
      h("h1", job ? "Edit and compile again" : "Compile a model"),
      job && originView(job),
      card("Model", h("label.drop", picker, invitation), this.#files, this.#notice),
      this.#inputs.element,
      card("Where it will run", this.#options.element),
      this.#alerts,
      h("div", this.#submit),
    );
    this.#use(job ? Upload.of(job) : new Upload());
  }

  show(main, signal) {
    fill(this.#alerts, this.#sending && [...this.#alerts.children]); // A refusal from an earlier visit may be outdated.
    fill(main, this.element);
    // A file that is dropped beside the box would otherwise be opened in the page's place.
    const accept = (event) => event.dataTransfer.types.includes("Files") && event.preventDefault();
    addEventListener("dragover", accept, { signal });
    addEventListener("drop", (event) => this.#drop(event), { signal });
  }

  stopReading() {
    this.#reading?.abort();
  }

  #drop(event) {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    this.#add([...event.dataTransfer.files]);
  }

  #add(files, picker = {}) {
    picker.value = ""; // The same file can then be chosen again.
    try {
      if (files.length) this.#use(this.#upload.with(files));
    } catch (error) {
      fill(this.#notice, errorView(error));
    }
  }

  /** Makes `upload` the form's files, lists them, and starts to read the model. */
  async #use(upload) {
    const before = this.#upload;
    const isReplaced = before?.model && upload.model !== before.model;
    this.stopReading();
    this.#sending?.abort();
    [this.#upload, this.#reading] = [upload, new AbortController()];
    if (isReplaced) this.#inputs.sizes.clear();
    const line = (part) => {
      const about = `${part.role}, ${part.file ? size(part.file.size) : "on the service"}`;
      const remove = linkButton("Remove", () => this.#use(upload.without(part)));
      return h("li.file", h("span.cut", part.name), h("small", about), remove);
    };
    fill(this.#files, upload.parts.map(line));
    fill(this.#notice, filesNotice(upload, isReplaced && before));
    fill(this.#alerts);
    // A model can be compiled before it has been read, unless only reading tells where its external data belongs,
    // or which of the sizes that were set for another model still apply.
    const mustWait = upload.data.some((part) => !part.location) || this.#inputs.sizes.hasUnmatchedValues;
    this.#submit.disabled = !upload.model || mustWait;
    const { signal } = this.#reading;
    await this.#inputs.read(upload, this.#options.target(), signal);
    if (mustWait && upload.model && !signal.aborted) this.#submit.disabled = false;
  }

  async #compile(event) {
    event.preventDefault();
    this.#submit.disabled = true;
    const { signal } = (this.#sending = new AbortController());
    try {
      const spec = this.#options.spec(this.#inputs.sizes.spec());
      fill(this.#alerts, loading("Sending…"));
      const { id } = await this.#upload.submit(spec, this.#labelsFor(spec), {
        signal,
        onProgress: progressIn(this.#alerts),
      });
      signal.throwIfAborted();
      this.stopReading();
      fill(this.#alerts);
      if (this.element.isConnected) location.hash = `#/jobs/${id}`;
    } catch (error) {
      if (signal.aborted) return;
      fill(this.#alerts, errorView(error));
    } finally {
      this.#sending = null;
    }
    this.#submit.disabled = false;
  }

  /** A job has no names for its files or its preset, so they go in labels. The edited job's other labels stay. */
  #labelsFor({ target }) {
    const { model, samples } = this.#upload;
    const nameOf = (part) => part && (part.file ? part.name : this.#labels[part.role]);
    const names = { model: nameOf(model), samples: nameOf(samples), target: typeof target === "string" && target };
    const kept = Object.entries(this.#labels ?? {}).filter(([key]) => !(key in names));
    // A label has at most 256 characters, and no control characters.
    const fitted = (name) => [...name.replace(/\p{Cc}/gu, " ")].slice(0, 256).join("");
    const own = Object.entries(names).flatMap(([key, name]) => (name ? [[key, fitted(name)]] : []));
    return Object.fromEntries([...kept, ...own].slice(0, MOST_LABELS));
  }
}

function originView({ id, error }) {
  const link = h("a", { href: `#/jobs/${id}` }, h("code", id));
  const ending = error ? `, which failed: ${error.detail}` : ".";
  return h("p.origin", "This has the files and the spec of job ", link, ending);
}

/** Returns a notice about the chosen files. `before` is the earlier upload, if its model was just replaced. */
function filesNotice(upload, before) {
  if (!upload.model) return upload.parts.length > 0 && h("p.notice", "Add the model, whose name ends in .onnx.");
  if (!before) return null;
  const kept = upload.samples && upload.samples === before.samples ? "sizes, samples" : "sizes";
  const lostData = before.data.length > 0 && upload.data.length === 0;
  return h(
    "p.notice",
    `The model was replaced. Your ${kept} and options are kept where they apply.`,
    lostData && " The external data of the earlier model is not, since its weights may be out of date.",
  );
}
