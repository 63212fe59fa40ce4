// The form's card of inputs: what reading the model finds, and the fields for the sizes that it leaves open.

import { card, fill, h, linkButton } from "../common/dom.js";
import { shape } from "../common/format.js";
import { problemView } from "../common/problem.js";
import { table } from "../common/table.js";
import { errorView, logView } from "./problem.js";
import { readModel } from "./reading.js";
import { Sizes } from "./sizes.js";
import { loading } from "./trouble.js";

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

  /** Reads the model, and shows its inputs and open sizes. It ends when that is done, has failed, or is aborted. */
  async read(upload, target, signal) {
    fill(this.#found, !upload.model && h("p.note", "The model's inputs and open sizes appear here."));
    if (!upload.model) return;
    signal.onabort = () => fill(this.#status);
    try {
      const given = { ...this.sizes.spec({ onlyGiven: true }), constants: this.#constants };
      await this.#show(upload, target, given, signal);
      fill(this.#status);
    } catch (error) {
      if (signal.aborted) return;
      const again = linkButton("Try again", () => this.read(upload, target, signal));
      fill(this.#status, errorView(error), h("div", again));
    }
  }

  /** `given` has the sizes and constants of the job that is being edited. */
  async #show(upload, target, given, signal) {
    const onJob = (job) => {
      signal.throwIfAborted();
      fill(this.#status, loading(job?.waiting_for ?? "Reading the model…"));
    };
    const options = { signal, onJob, onProgress: progressIn(this.#status) };
    onJob(null);
    const { placement, rankless, problem, log } = await readModel(upload, { ...given, target }, options);
    signal.throwIfAborted();
    if (problem?.code === "invalid_spec" && Object.values(given).some((it) => Object.keys(it ?? {}).length > 0)) {
      this.sizes.clear({ alsoGiven: true }); // The job's sizes do not fit this model, so it is read without them.
      return this.#show(upload, target, {}, signal);
    }
    fill(this.#found, problem ? failureView(problem, log) : inputsTable(placement?.inputs ?? rankless));
    if (!problem) this.sizes.offer(placement, rankless);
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
  const type = (input) => (input.shape ? input.dtype + shape(input.shape) : "of unknown rank");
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
