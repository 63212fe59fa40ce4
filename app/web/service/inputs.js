// The form's card of inputs: what reading the model finds, and the fields for the sizes that it leaves open.

import { card, fill, h, linkButton } from "../common/dom.js";
import { shape } from "../common/format.js";
import { problemView } from "../common/problem.js";
import { table } from "../common/table.js";
import { errorView, logView } from "./problem.js";
import { findings } from "./reading.js";
import { Sizes } from "./sizes.js";
import { loading } from "./trouble.js";

const READING = "Reading the model…";
const SEARCHING = "Looking for sizes that depend on data. You can compile meanwhile.";

export class Inputs {
  #constants;
  #found = h("div.alerts", { "aria-live": "polite" });
  #status = h("div.alerts");

  /** `spec` is that of the job that is being edited. */
  constructor(spec = {}) {
    this.#constants = spec.constants;
    this.sizes = new Sizes(spec);
    this.element = card("Inputs", this.#found, this.sizes.element, this.#status);
  }

  /** Reads the model, and calls `onReady` once its open sizes are known. The search for bounds goes on after that. */
  async read(upload, target, signal, onReady) {
    fill(this.#found, !upload.model && h("p.note", "The model's inputs and open sizes appear here."));
    if (!upload.model) return;
    signal.onabort = () => fill(this.#status);
    try {
      const given = { ...this.sizes.spec({ onlyGiven: true }), constants: this.#constants };
      await this.#follow(upload, target, given, signal, onReady);
      fill(this.#status);
    } catch (error) {
      if (signal.aborted) return;
      const again = linkButton("Try again", () => this.read(upload, target, signal, onReady));
      fill(this.#status, errorView(error), h("div", again));
      onReady();
    }
  }

  /** Shows what each job that reads the model finds. `given` has the sizes of the job that is being edited. */
  async #follow(upload, target, given, signal, onReady) {
    const has = (section) => Object.keys(given[section] ?? {}).length > 0;
    let isFirst = true;
    const onJob = (job) => {
      signal.throwIfAborted();
      fill(this.#status, loading(job?.waiting_for ?? (isFirst ? READING : SEARCHING)));
    };
    const options = { signal, onJob, onProgress: progressIn(this.#status) };
    onJob(null);
    for await (const { inputs, open, problem, log } of findings(upload, { ...given, target }, options)) {
      signal.throwIfAborted();
      if (isFirst && problem?.code === "invalid_spec" && Object.keys(given).some(has)) {
        this.sizes.clear({ alsoGiven: true }); // The job's sizes do not fit this model, so it is asked for its own.
        return this.#follow(upload, target, {}, signal, onReady);
      }
      // A later job has sizes that the user did not choose, so its problem may be none of theirs.
      if (problem && isFirst) fill(this.#found, failureView(problem, log));
      if (!problem) this.sizes.ask(open ?? {});
      // A plan's inputs have the sizes that it was given, which are the model's own only if it was given none.
      const declared = open?.inputs ?? (!has("dims") && !has("shapes") && inputs);
      if (declared && !this.#found.firstChild) fill(this.#found, inputsTable(declared));
      if (isFirst) onReady();
      isFirst = false;
    }
  }
}

/** Gives the function that shows an upload's progress in the element. */
export function progressIn(element) {
  const bar = h("progress", { "aria-label": "Upload" });
  return (share) => {
    if (!element.contains(bar)) fill(element, loading("Sending…"), bar);
    bar.value = share;
  };
}

function inputsTable(inputs) {
  const type = (input) => (input.shape ? (input.dtype ?? "") + shape(input.shape) : "of unknown rank");
  const columns = [
    { title: "Input", cell: (it) => it.name },
    { title: "Shape", cell: (it) => h("code", type(it)) },
  ];
  return table(columns, inputs);
}

function failureView(problem, log) {
  const hint = problem.code === "missing_data" && h("p", "Drop the missing files on this page.");
  return problemView(problem, hint, h("details", h("summary", "Log"), logView(log)));
}
