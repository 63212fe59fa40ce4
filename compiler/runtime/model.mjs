// Runs a model compiled by Tensorkiln for wasm32, in a browser, a worker or node. It needs no other module.
//
//     const model = await load();
//     const { y } = model.run({ x: { data: new Float32Array(6), shape: [2, 3] } });

const MANIFEST_FORMAT = 1;
const ABI_VERSION = 1;
const PAGE_BYTES = 65536;
const CALLERS_FAULTS = [1, 2, 3]; // KILN_BAD_ARGUMENT, KILN_BAD_TENSOR and KILN_BAD_DATA.
const NO_RESOURCES = 6;
const LOAD_OPTIONS_BYTES = 8;

/** This gives each dtype's number in the C API, and the typed array that holds it.
 *  A float of 8 or 16 bits, or an integer of 4, is given by its bits. */
export const DTYPES = {
  float32: { code: 1, Array: Float32Array },
  uint8: { code: 2, Array: Uint8Array },
  int8: { code: 3, Array: Int8Array },
  uint16: { code: 4, Array: Uint16Array },
  int16: { code: 5, Array: Int16Array },
  int32: { code: 6, Array: Int32Array },
  int64: { code: 7, Array: BigInt64Array },
  bool: { code: 9, Array: Uint8Array },
  float16: { code: 10, Array: Uint16Array },
  float64: { code: 11, Array: Float64Array },
  uint32: { code: 12, Array: Uint32Array },
  uint64: { code: 13, Array: BigUint64Array },
  bfloat16: { code: 16, Array: Uint16Array },
  float8_e4m3fn: { code: 17, Array: Uint8Array },
  float8_e4m3fnuz: { code: 18, Array: Uint8Array },
  float8_e5m2: { code: 19, Array: Uint8Array },
  float8_e5m2fnuz: { code: 20, Array: Uint8Array },
  uint4: { code: 21, Array: Uint8Array },
  int4: { code: 22, Array: Uint8Array },
  float8_e8m0fnu: { code: 24, Array: Uint8Array },
};

// These are the byte offsets of the fields of a kiln_tensor, and its size.
const TENSOR = { data: 0, dtype: 4, rank: 8, shape: 16, capacity: 144, bytes: 152 };

/** Loads the bundle at the URL `folder`, which by default is the folder that holds this file. With `skipChecksum`,
 *  damage to the weights goes unnoticed. */
export async function load(folder = new URL(".", import.meta.url), { skipChecksum = false } = {}) {
  const base = new URL(folder, globalThis.location?.href ?? import.meta.url);
  if (!base.pathname.endsWith("/")) base.pathname += "/";
  const manifest = JSON.parse(new TextDecoder().decode(await read(new URL("manifest.json", base))));
  if (manifest.format !== MANIFEST_FORMAT) {
    throw new Error(`The bundle has format ${manifest.format}. Use its own model.mjs.`);
  }
  if (manifest.requires.arch !== "wasm32") throw new Error(`The bundle is for ${manifest.requires.arch}, not wasm32.`);
  const files = [`${manifest.name}.wasm`, "weights.bin"].map((name) => read(new URL(name, base)));
  const [[code, weights], { size }] = [await Promise.all(files), manifest.files["weights.bin"]];
  if (weights.length !== size) {
    throw new Error(`weights.bin is truncated or from another build: it has ${weights.length} bytes, not ${size}.`);
  }
  return new Model(manifest, await instantiate(code, manifest), weights, skipChecksum);
}

async function read(url) {
  if (url.protocol === "file:") return (await import("node:fs/promises")).readFile(url);
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} cannot be fetched: the status is ${response.status}.`);
  return new Uint8Array(await response.arrayBuffer());
}

async function instantiate(code, manifest) {
  const module = await WebAssembly.compile(code).catch((cause) => {
    const needs = manifest.requires.cpu_features.map((feature) => ` with ${feature}`).join("");
    throw new Error(`This engine refuses the library, which needs WebAssembly${needs}. ${cause.message}`, { cause });
  });
  // libc imports a few WASI functions, for printing and clocks. Loading and running call none of them.
  const unused = ({ name }) => [name, () => { throw new Error(`The library called ${name}, which it is not given.`); }];
  const wasi = Object.fromEntries(WebAssembly.Module.imports(module).map(unused));
  const { exports } = await WebAssembly.instantiate(module, { wasi_snapshot_preview1: wasi });
  exports._initialize();
  return exports;
}

const count = (shape) => shape.reduce((a, b) => a * b, 1);
const padded = (bytes) => Math.ceil(bytes / 64) * 64;

/** `inputs`, `outputs` and `state` are as in manifest.json. The memory is freed with the last reference to the model. */
class Model {
  #name; #exports; #model; #context;
  #visible; #withState; // Each holds the arrays of input and output tensors for one kind of run.
  #room = { start: 0, end: 0 }; // The part of the module's memory that holds the data of a run's tensors.

  constructor(manifest, exports, weights, skipChecksum) {
    [this.inputs, this.outputs, this.#name, this.#exports] = [manifest.inputs, manifest.outputs, manifest.name, exports];
    const version = this.#call("abi_version");
    if (version !== ABI_VERSION) throw new Error(`The library has ABI version ${version}. Use its own model.mjs.`);
    const [place, options, handle] = this.#reserve([weights.length, LOAD_OPTIONS_BYTES, 4]);
    new Uint32Array(exports.memory.buffer, options).set([LOAD_OPTIONS_BYTES, skipChecksum ? 1 : 0]);
    new Uint8Array(exports.memory.buffer).set(weights, place);
    this.#check(this.#call("load", place, options, handle));
    [this.#model, this.state] = [this.#view().getUint32(handle, true), manifest.state ?? []];
    this.#context = this.#newContext();
    const tensors = (state) => ["input", "output"].map((side) =>
      this.#allocateTensors([...this[`${side}s`], ...state.map((pair) => pair[side])]));
    [this.#visible, this.#withState] = [tensors([]), this.state.length ? tensors(this.state) : null];
  }

  /** Takes and gives tensors, `{data, shape}`, by name. The outputs are new arrays. Bad input throws a TypeError.
   *  A bundle with state goes on from its last run, unless the feeds hold the state. It then returns that too. */
  run(feeds) {
    return this.#runIn(this.#context, feeds);
  }

  /** Has the next `run` of a bundle with state begin a new sequence. */
  reset() {
    this.#reset(this.#context);
  }

  /** Begins another sequence in a bundle with state, and returns its `run`, `reset` and `close`. */
  session() {
    this.#requireState();
    let context = this.#newContext();
    const open = () => {
      if (!context) throw new TypeError("The session is closed.");
      return context;
    };
    return {
      run: (feeds) => this.#runIn(open(), feeds),
      reset: () => this.#reset(open()),
      close: () => {
        this.#call("context_free", context);
        context = 0;
      },
    };
  }

  #requireState() {
    if (!this.state.length) throw new TypeError("The bundle keeps no state. Compile it with `state` or `generate`.");
  }

  #reset(context) {
    this.#requireState();
    this.#check(this.#call("reset", context));
  }

  #newContext() {
    const handle = this.#makeRoom(4);
    this.#check(this.#call("context_create", this.#model, 0, handle));
    return this.#view().getUint32(handle, true);
  }

  #runIn(context, feeds) {
    const given = Object.keys(feeds ?? {});
    const [inputs, outputs] = given.includes(this.state.at(-1)?.input.name) ? this.#withState : this.#visible;
    const names = inputs.slots.map(({ port }) => port.name);
    const faults = [
      ...names.filter((name) => !given.includes(name)).map((name) => `Input '${name}' is missing.`),
      ...given.filter((name) => !names.includes(name)).map((name) => `There is no input '${name}'.`),
    ];
    if (faults.length) throw new TypeError(`${faults.join(" ")} The inputs are ${JSON.stringify(names)}.`);
    for (const slot of inputs.slots) this.#describeInput(slot, feeds[slot.port.name]);
    const tensors = [context, inputs.at, inputs.slots.length, outputs.at, outputs.slots.length];
    for (const { at } of outputs.slots) this.#view().setUint32(at + TENSOR.data, 0, true);
    this.#check(this.#call("output_shapes", ...tensors));
    this.#placeData([...inputs.slots, ...outputs.slots]);
    for (const slot of inputs.slots) this.#dataOf(slot, feeds[slot.port.name].shape).set(feeds[slot.port.name].data);
    this.#check(this.#call("run", ...tensors));
    return Object.fromEntries(outputs.slots.map((slot) => [slot.port.name, this.#readOutput(slot)]));
  }

  /** Allocates an array of kiln_tensor. Each run gives the tensors their shapes and the memory for their data. */
  #allocateTensors(ports) {
    const [at] = this.#reserve([ports.length * TENSOR.bytes]);
    const slots = ports.map((port, i) => ({ port, at: at + i * TENSOR.bytes }));
    for (const slot of slots) this.#view().setInt32(slot.at + TENSOR.dtype, DTYPES[slot.port.dtype].code, true);
    return { at, slots };
  }

  #describeInput({ port, at }, tensor) {
    const [{ data, shape }, kind, view] = [tensor ?? {}, DTYPES[port.dtype].Array, this.#view()];
    const refuse = (fault) => { throw new TypeError(`Input '${port.name}' ${fault}.`); };
    if (data?.[Symbol.toStringTag] !== kind.name) refuse(`is ${port.dtype}, so its data must be a ${kind.name}`);
    if (!Array.isArray(shape) || shape.length !== port.shape.length || !shape.every(Number.isSafeInteger)) {
      refuse(`has shape [${shape}]; it must be [${port.shape}]`);
    }
    if (data.length !== count(shape)) refuse(`has ${data.length} elements, and shape [${shape}] has ${count(shape)}`);
    view.setInt32(at + TENSOR.rank, shape.length, true);
    shape.forEach((size, axis) => view.setBigInt64(at + TENSOR.shape + 8 * axis, BigInt(size), true));
    view.setUint32(at + TENSOR.capacity, data.byteLength, true);
  }

  /** Gives each tensor as much of the room as its capacity says. An output whose open size depends on data has no
   *  capacity, so its data stays NULL, and the library lends it memory. */
  #placeData(slots) {
    const sizes = slots.map(({ at }) => padded(this.#view().getUint32(at + TENSOR.capacity, true)));
    let address = this.#makeRoom(sizes.reduce((a, b) => a + b, 0));
    slots.forEach(({ at }, i) => {
      this.#view().setUint32(at + TENSOR.data, sizes[i] ? address : 0, true);
      address += sizes[i];
    });
  }

  /** Returns the address of the room, after growing it to `bytes`. If the library's allocator has taken the memory
   *  behind it, the room has to move. WebAssembly cannot free the old one, so it then doubles, to keep moves rare. */
  #makeRoom(bytes) {
    const [{ start, end }, memory] = [this.#room, this.#exports.memory];
    if (bytes > end - start) {
      const isLast = end === memory.buffer.byteLength;
      const [added] = this.#reserve([isLast ? bytes - (end - start) : Math.max(bytes, 2 * (end - start))]);
      this.#room = { start: isLast ? start : added, end: memory.buffer.byteLength };
    }
    return this.#room.start;
  }

  /** Returns a view of a tensor's data. It is valid only until the memory grows, which a run can cause. */
  #dataOf({ port, at }, shape) {
    const view = this.#view();
    return new DTYPES[port.dtype].Array(view.buffer, view.getUint32(at + TENSOR.data, true), count(shape));
  }

  #readOutput({ port, at }) {
    const view = this.#view();
    const shape = port.shape.map((_, axis) => Number(view.getBigInt64(at + TENSOR.shape + 8 * axis, true)));
    return { data: this.#dataOf({ port, at }, shape).slice(), shape };
  }

  /** Grows the module's memory by one block for each of these sizes, and returns the blocks' addresses. */
  #reserve(sizes) {
    const memory = this.#exports.memory;
    let end = memory.buffer.byteLength;
    const starts = [];
    for (const bytes of sizes) {
      starts.push(end);
      end += padded(bytes);
    }
    try {
      memory.grow(Math.ceil((end - memory.buffer.byteLength) / PAGE_BYTES));
    } catch (cause) {
      throw Object.assign(new Error(`There is no memory for ${end} bytes.`, { cause }), { status: NO_RESOURCES });
    }
    return starts;
  }

  #view() {
    return new DataView(this.#exports.memory.buffer);
  }

  #call(suffix, ...parameters) {
    return this.#exports[`${this.#name}_${suffix}`](...parameters);
  }

  #check(status) {
    if (!status) return;
    const address = this.#call("last_error") >>> 0;
    const bytes = new Uint8Array(this.#exports.memory.buffer, address);
    const message = new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
    throw Object.assign(new (CALLERS_FAULTS.includes(status) ? TypeError : Error)(message), { status });
  }
}
