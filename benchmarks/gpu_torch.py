"""PyTorch's side of `gpu.py`, for one model at one batch size. It runs in the environment of `export.py`.

It exports the model, and prints a line. It compiles the model in each precision, saves the outputs, and prints what it
runs on. Then, for each line `PRECISION MODE` that it reads, it takes a turn and prints the seconds of one run.
"""

import argparse
import copy
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from export_seeded import write
from turns import turn


def allow_tf32(is_allowed):
    """Left alone, PyTorch rounds to TF32 in convolutions, and not in matrix products."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_allowed


def prepared(module, inputs, precision, device):
    """Returns a function for each mode. It runs on inputs that are on the device, and waits for the result."""
    dtype = torch.float16 if precision == "float16" else torch.float32
    tensors = [torch.from_numpy(x).to(device, dtype if x.dtype.kind == "f" else None) for x in inputs.values()]
    module = copy.deepcopy(module).to(device, dtype)
    if tensors[0].ndim == 4:  # cuDNN's tensor cores want images with their channels last.
        module = module.to(memory_format=torch.channels_last)

    def run_of(forward):
        def run():
            result = forward(*tensors)
            if device.type == "cuda":
                torch.cuda.synchronize()
            return result

        return run

    # A rehearsal on the CPU traces the model, but spends no time on generating code for it.
    options = {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "eager"}
    return {"eager": run_of(module), "compiled": run_of(torch.compile(module, dynamic=False, **options))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name")
    parser.add_argument("precisions", nargs="+")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--seconds", type=float, required=True, help="the length of a turn")
    parser.add_argument("--until", type=float, required=True, help="the time after which no precision is begun")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print is no answer.

    module, inputs = write(args.folder, args.name, args.batch, args.small)
    print("exported", file=answers)
    torch.backends.cudnn.benchmark, runs = True, {}
    with torch.no_grad():
        allow_tf32(False)
        exact = prepared(module, inputs, "float32", args.device)["eager"]()[-1].cpu().numpy()
        for precision in (each for each in args.precisions if time.time() < args.until):
            allow_tf32(precision == "tf32")
            runs[precision] = prepared(module, inputs, precision, args.device)
            for _ in range(3):  # cuDNN tries its algorithms, and a compiled module records its graph.
                last = {mode: run()[-1].float().cpu().numpy() for mode, run in runs[precision].items()}
            np.savez(args.folder / f"{precision}.npz", exact=exact, **last)
        hardware = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "the CPU"
        print(f"PyTorch {torch.__version__} on {hardware}", file=answers)
        for precision, mode in map(str.split, sys.stdin):
            allow_tf32(precision == "tf32")
            print(turn(runs[precision][mode], 0, args.seconds), file=answers)


if __name__ == "__main__":
    main()
