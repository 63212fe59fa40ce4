// The types of model.mjs, for this bundle's model.

/** The typed array for each element type. A float of 8 or 16 bits, or an integer of 4, is given by its bits. */
export interface Arrays {
  bool: Uint8Array;
  int4: Uint8Array;
  uint4: Uint8Array;
  int8: Int8Array;
  uint8: Uint8Array;
  int16: Int16Array;
  uint16: Uint16Array;
  int32: Int32Array;
  uint32: Uint32Array;
  int64: BigInt64Array;
  uint64: BigUint64Array;
  float8_e4m3fn: Uint8Array;
  float8_e4m3fnuz: Uint8Array;
  float8_e5m2: Uint8Array;
  float8_e5m2fnuz: Uint8Array;
  float8_e8m0fnu: Uint8Array;
  bfloat16: Uint16Array;
  float16: Uint16Array;
  float32: Float32Array;
  float64: Float64Array;
}

export type DType = keyof Arrays;

/** Each element type's number in the C API, and its typed array. */
export const DTYPES: { readonly [T in DType]: { readonly code: number; readonly Array: new (length: number) => Arrays[T] } };

/** The data is dense and row-major. */
export interface Tensor<T extends DType = DType> {
  data: Arrays[T];
  shape: readonly number[];
}

export interface Inputs {@{inputs}
}

export interface Outputs {@{outputs}
}

export interface StateInputs {@{state_inputs}
}

export interface StateOutputs {@{state_outputs}
}

/** An input or an output, as in manifest.json. A size that varies is a name or a formula. */
export interface Port {
  name: string;
  dtype: DType;
  shape: (number | string)[];
  max_shape: (number | null)[];
  kind?: "strings" | "maps";
  labels?: (number | string)[];
}

interface Runner {
  /** The outputs are new arrays. Bad input throws a TypeError. If the feeds hold the state, the new one is returned. */
  run(feeds: Inputs & StateInputs): Outputs & StateOutputs;
  run(feeds: Inputs): Outputs;
  /** Has the next `run` of a bundle with state begin a new sequence. */
  reset(): void;
}

export interface Session extends Runner {
  close(): void;
}

export interface Model extends Runner {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  readonly state: readonly { input: Port; output: Port }[];
  /** Begins another sequence in a bundle with state. */
  session(): Session;
}

/** Loads the bundle at the URL `folder`, which by default is the folder that holds model.mjs. With `skipChecksum`,
 *  damage to the weights goes unnoticed. */
export function load(folder?: string | { href: string }, options?: { skipChecksum?: boolean }): Promise<Model>;
