#!/usr/bin/env node
// Tests a wasm32 bundle. It runs the inputs recorded in selftest.bin through model.mjs, compares the outputs with the
// recorded ones, and with `--time` prints the latency. selftest.c describes the recording and `--serve`.
//
// The installed file has no suffix, so node may take it for either kind of module. It therefore imports dynamically.

const FORMAT = 2;
const MOST_TIMINGS = 101;
const TIMING_MILLISECONDS = 500;
const BAD_ARGUMENT = 1;

let fs, DTYPES;

class Recording {
  constructor(descriptor) {
    this.descriptor = descriptor;
  }

  bytes(length) {
    const bytes = new Uint8Array(length);
    for (let done = 0, got; done < length; done += got) {
      if (!(got = fs.readSync(this.descriptor, bytes, done, length - done))) throw new Error("selftest.bin is truncated.");
    }
    return bytes;
  }

  hasMore() {
    return fs.readSync(this.descriptor, new Uint8Array(1)) > 0;
  }

  number() {
    return Number(new BigUint64Array(this.bytes(8).buffer)[0]);
  }

  data() {
    const data = this.bytes(this.number());
    this.bytes(-data.length & 7);
    return data;
  }

  text() {
    return new TextDecoder().decode(this.data().subarray(0, -1));
  }

  tensor({ dtype }) {
    if (this.number() !== DTYPES[dtype].code) throw new Error("selftest.bin is damaged.");
    const shape = Array.from({ length: this.number() }, () => this.number());
    return { shape, data: new DTYPES[dtype].Array(this.data().buffer) };
  }

  /** Reads the fields that come before the number of cases. */
  start() {
    if (new TextDecoder().decode(this.bytes(8)) !== "KILNTEST" || this.number() !== FORMAT) {
      throw new Error("selftest.bin is not the recording that came with this program.");
    }
    this.text();
    this.bytes(16); // The model knows the two counts that follow.
  }

  answer(port) {
    const [rtol, slack] = new Float64Array(this.bytes(16).buffer);
    return { rtol, slack, ...this.tensor(port) };
  }

  feeds(model) {
    return Object.fromEntries(allPorts(model, "input").map((port) => [port.name, this.tensor(port)]));
  }
}

/** A recording gives each run its state, and has the new one after the other outputs. */
const allPorts = (model, side) => [...model[`${side}s`], ...model.state.map((pair) => pair[side])];

// Comparing

/** Returns the function that reads a narrow float from its bits. `float_format` in selftest.c explains the arguments. */
const decoder = (sign, fractionBits, bias, largest) => (bits) => {
  const [magnitude, one] = [bits & (sign - 1), 1 << fractionBits];
  const [exponent, fraction] = [magnitude >> fractionBits, magnitude % one];
  if (bits === sign && largest === sign - 1) return NaN;
  const finite = (exponent ? one + fraction : fraction) * 2 ** (Math.max(exponent, 1) - bias - fractionBits);
  return (bits & sign ? -1 : 1) * (magnitude <= largest ? finite : fraction ? NaN : Infinity);
};

const DECODERS = {
  float8_e4m3fn: decoder(0x80, 3, 7, 0x7e),
  float8_e4m3fnuz: decoder(0x80, 3, 8, 0x7f),
  float8_e5m2: decoder(0x80, 2, 15, 0x7b),
  float8_e5m2fnuz: decoder(0x80, 2, 16, 0x7f),
  float8_e8m0fnu: (bits) => (bits === 0xff ? NaN : 2 ** (bits - 127)),
  int4: (bits) => (bits ^ 8) - 8,
  float16: decoder(0x8000, 10, 15, 0x7bff),
  bfloat16: decoder(0x8000, 7, 127, 0x7f7f),
};

function isRight(got, want, { rtol, slack }) {
  if (typeof want === "bigint") return Math.abs(Number(got - want)) <= slack;
  if (!Number.isFinite(got) || !Number.isFinite(want)) return Object.is(got, want);
  return Math.abs(got - want) <= rtol * Math.abs(want) + slack;
}

function describeMismatch(dtype, result, answer) {
  if (String(result.shape) !== String(answer.shape)) return "has the wrong type or shape";
  const decode = DECODERS[dtype];
  const [got, want] = [result, answer].map(({ data }) => (decode ? Float32Array.from(data, decode) : data));
  const wrong = want.reduce((count, value, i) => count + !isRight(got[i], value, answer), 0);
  return wrong ? `has ${wrong} wrong values among ${want.length}` : null;
}

// Running

function printLatency(model, feeds) {
  const timings = [];
  for (let spent = 0; timings.length < MOST_TIMINGS && spent < TIMING_MILLISECONDS; spent += timings.at(-1)) {
    const start = performance.now();
    model.run(feeds);
    timings.push(performance.now() - start);
  }
  const median = timings.sort((a, b) => a - b)[timings.length >> 1];
  console.log(`  latency ${median.toFixed(3)} ms (median of ${timings.length}) in node ${process.version} here`);
}

async function runRecording(load, recording, isTimed) {
  recording.start();
  let [compared, wrong] = [0, 0];
  for (let cases = recording.number(); cases > 0; cases--) {
    const model = await load(); // The answers were recorded with the random numbers of a model's first run.
    console.log(recording.text());
    const feeds = recording.feeds(model);
    const results = model.run(feeds);
    for (const port of allPorts(model, "output")) {
      const [name, isCompared] = [recording.text(), recording.number()];
      const fault = isCompared && describeMismatch(port.dtype, results[port.name], recording.answer(port));
      if (fault || !isCompared) console.log(`  output '${name}' ${fault || "is not compared"}`);
      compared += Boolean(isCompared);
      wrong += Boolean(fault);
    }
    if (isTimed) printLatency(model, feeds);
  }
  if (wrong) console.log(`FAILED: ${wrong} of ${compared} outputs are wrong`);
  else if (compared) console.log(`passed: ${compared} of ${compared} outputs match`);
  else console.log("ran, but compared nothing: verification.json says why no answers were recorded");
  process.exitCode = wrong ? 1 : 0;
}

// Serving

const numbers = (...values) => BigUint64Array.from(values, BigInt);
const padded = (data) => [numbers(data.byteLength), data, new Uint8Array(-data.byteLength & 7)];

function reply(status, parts = []) {
  for (const part of [numbers(status), ...parts]) fs.writeFileSync(1, part);
}

function refuse(error) {
  if (!error.status && !(error instanceof TypeError)) throw error;
  reply(error.status ?? BAD_ARGUMENT, padded(new TextEncoder().encode(`${error.message}\0`)));
}

function serve(model, requests) {
  requests.start();
  reply(0);
  while (requests.hasMore()) {
    const feeds = requests.feeds(model);
    try {
      const results = model.run(feeds);
      const tensor = ({ dtype }, { data, shape }) => [numbers(DTYPES[dtype].code, shape.length, ...shape), ...padded(data)];
      reply(0, allPorts(model, "output").flatMap((port) => tensor(port, results[port.name])));
    } catch (error) {
      refuse(error);
    }
  }
}

async function main(script, ...words) {
  fs = await import("node:fs");
  const { pathToFileURL } = await import("node:url");
  const { parseArgs } = await import("node:util");
  const options = { serve: { type: "string" }, threads: { type: "string" }, time: { type: "boolean" } };
  const flags = parseArgs({ args: words, options }).values;
  if ((flags.threads ?? "1") !== "1") throw new Error("A library for wasm32 has one thread.");
  const folder = flags.serve ? pathToFileURL(`${flags.serve}/`) : new URL(".", pathToFileURL(fs.realpathSync(script)));
  const loader = await import(new URL("model.mjs", folder));
  DTYPES = loader.DTYPES;
  if (flags.serve) return loader.load().then((model) => serve(model, new Recording(0)), refuse);
  await runRecording(() => loader.load(), new Recording(fs.openSync(new URL("selftest.bin", folder))), flags.time);
}

main(...process.argv.slice(1)).catch((error) => {
  console.error(`selftest: ${error.message}`);
  process.exitCode = 1;
});
