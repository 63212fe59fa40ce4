"""Times the zoo's architectures on this machine's NVIDIA card, beside PyTorch on the same card.

    python -m benchmarks.gpu [NAME ...] [--torch-python PATH] [--batches 1,32] [--precisions float16] [--seconds 330]

The weights are seeded, so nothing is downloaded. A run begins with its inputs on the card, and ends when its result is
there. PyTorch runs eagerly, and through `torch.compile` with CUDA graphs. In float16 its inputs and outputs are float16
too, while ours stay float32. The three take turns, as in `speed.py`, and a speed above 1 means that ours is faster. An
error is the largest difference from PyTorch in float32 on the batch's last item, as a share of the largest value.

The rows `cpu` time batch 1 on all of the host's cores, beside onnxruntime and OpenVINO.

Models are built on all cores at once, and are timed only when nothing is being built. What cannot be done within
`--seconds` is listed as not reached. The exit status is 1 if anything failed or was not reached.
"""

import argparse
import multiprocessing
import os
import select
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.pool import AsyncResult
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.machine import cpu_name
from benchmarks.peers import onnxruntime, openvino
from benchmarks.per_kernel import timed_kernels
from benchmarks.turns import median_ratio, turn
from benchmarks.zoo import compile_for_inputs
from compiler.bundle.load import load_model
from compiler.errors import KilnError
from compiler.target import probe_host, usable_cpus
from compiler.target.card import NoCard, probe_card

ZOO = ["minilm", "resnet50", "vit", "distilbert", "distilgpt2", "whisper_encoder", "mobilenetv2"]

_TURN_SECONDS = 0.04
_CPU_TURN_SECONDS = 0.1
_CPU_PAUSE_SECONDS = 0.1  # The other side's threads stop spinning in this time.
_BUILDING_SHARE = 0.7  # The rest of the time is for loading and timing.
_COMPILE_SHARE = 0.8  # PyTorch begins no compile after this share of the time for building.
_MOST_ERROR = {"cpu": 1e-3, "float32": 1e-3, "tf32": 5e-2, "float16": 5e-2}
_PEERS_ERRORS = 4  # An untrained network can amplify rounding, and ours may then be so many times PyTorch's own.

Speeds = dict[tuple[int, str, str], list[float]]
"""Our speed on each model, by the batch, the precision and the peer."""


class Torch:
    """A process of `gpu_torch.py`."""

    def __init__(self, folder: Path, name: str, batch: int, until: float, args: argparse.Namespace) -> None:
        self.folder, self.name, self.batch, self._log = folder, name, batch, folder / "pytorch.log"
        options = {"batch": batch, "device": args.torch_device, "seconds": _TURN_SECONDS, "until": until}
        command = [args.torch_python, Path(__file__).with_name("gpu_torch.py"), folder, name, *args.precisions]
        command += [f"--{key}={value}" for key, value in options.items()] + ["--small"] * args.small
        environment = os.environ | {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "2", "HF_HUB_OFFLINE": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        folder.mkdir()
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(command, stderr=log, env=environment, start_new_session=True, **pipes)

    def answer(self, deadline: float) -> str:
        if not select.select([self._child.stdout], [], [], max(deadline - time.time(), 0))[0]:
            raise TimeoutError
        if not (line := self._child.stdout.readline()):
            raise RuntimeError(f"PyTorch ended with the status {self._child.wait()}.\n{self._log.read_text()[-1500:]}")
        return line.decode().strip()

    def turn(self, precision: str, mode: str, deadline: float) -> float:
        self._child.stdin.write(f"{precision} {mode}\n".encode())
        return float(self.answer(deadline))

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()


def build(folder: Path, precision: str, device: Mapping[str, Any], tune: float) -> None:
    """Verification would need the card, and takes long. The result is held against the peer's instead."""
    fields = {} if precision == "cpu" else {"devices": {"gpu": device}, "precision": precision}
    fields |= {"tune": {"seconds": tune}} if tune and fields else {}
    (folder / precision).mkdir()
    try:
        compile_for_inputs(folder, folder / precision, target=probe_host().describe(), verify=False, **fields)
    except KilnError as error:
        raise RuntimeError(str(error)) from None  # Not every error of ours survives pickling.


def error_of(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.abs(got - want).max() / np.abs(want).max())


def race(torch: Torch, precision: str, deadline: float, speeds: Speeds, args: argparse.Namespace) -> None:
    bundle, feeds = torch.folder / precision, dict(np.load(torch.folder / "inputs.npz"))
    if time.time() > deadline or not (precision == "cpu" or bundle.with_suffix(".npz").exists()):
        raise TimeoutError
    with load_model(bundle, usable_cpus() if precision == "cpu" else 1) as library:
        peers: dict[str, Callable[[], float]]
        if precision == "cpu":
            run, given = partial(library.run, None, feeds), (torch.folder / "model.onnx", feeds, usable_cpus())
            others = {"onnxruntime": onnxruntime(*given), "OpenVINO": openvino(*given)}
            timed = partial(turn, pause=_CPU_PAUSE_SECONDS, seconds=_CPU_TURN_SECONDS)
            want, their_error = others["onnxruntime"]()[0][-1], 0.0
            peers = {who: partial(timed, other) for who, other in others.items()}
        else:
            run = partial(library.run, None, {name: library.to_device(x) for name, x in feeds.items()})
            outputs = np.load(bundle.with_suffix(".npz"))
            timed = partial(turn, pause=0, seconds=_TURN_SECONDS)
            want, their_error = outputs["exact"], error_of(outputs["compiled"], outputs["exact"])
            peers = {mode: partial(torch.turn, precision, mode, deadline) for mode in ("eager", "compiled")}
        error = error_of(np.asarray(run()[0])[-1], want)
        if not error <= max(_MOST_ERROR[precision], _PEERS_ERRORS * their_error):
            raise RuntimeError(f"Our error is {error:.0e}, and the peer's is {their_error:.0e}.")
        sides = {"ours": partial(timed, run), **peers}
        rounds = [{who: take() for who, take in sides.items()} for _ in range(args.rounds)]
        took = {who: [each[who] for each in rounds] for who in sides}
        print(f"{statistics.median(took['ours']) * 1e3:10.3f} ms, error {error:.0e}", end="")
        for who in peers:
            speeds[torch.batch, precision, who].append(speed := median_ratio(took[who], took["ours"]))
            print(f"{speed:8.2f}x {who}", end="")
        print(flush=True)
        if args.kernels and precision == args.precisions[0]:
            for kernel in sorted(timed_kernels(library, bundle, feeds), key=lambda k: -k.seconds)[: args.kernels]:
                print(f"    {kernel}")


def wave(
    models: list[tuple[str, int]], device: Mapping[str, Any], seconds: float, speeds: Speeds, args: argparse.Namespace
) -> bool:
    """Builds these models, each of which is a name and a batch, and then times them. Returns whether all were timed."""
    start, is_complete = time.time(), True
    built_by, deadline = start + _BUILDING_SHARE * seconds, start + seconds
    with ExitStack() as stack:
        root, until = Path(stack.enter_context(TemporaryDirectory())), start + _COMPILE_SHARE * (built_by - start)
        # Tuning times its trials on the card, so it builds one model at a time.
        pool = stack.enter_context(args.processes.Pool(1 if args.tune else usable_cpus()))
        torches = [Torch(root / f"{name}-{batch}", name, batch, until, args) for name, batch in models]
        for torch in torches:
            stack.callback(torch.close)
        faults: dict[Torch, Exception] = {}

        def hear_from_each(then: Callable[[Torch, str], object]) -> None:
            for torch in (each for each in torches if each not in faults):
                try:
                    then(torch, torch.answer(built_by))
                except (TimeoutError, RuntimeError) as error:
                    faults[torch] = error
                    torch.close()

        def precisions_of(torch: Torch) -> list[str]:
            return args.precisions + ["cpu"] * (torch.batch == 1 and not args.no_cpu)

        def begin_builds(torch: Torch, _: str) -> None:
            for each in precisions_of(torch):
                builds[torch, each] = pool.apply_async(build, (torch.folder, each, device, args.tune))

        builds: dict[tuple[Torch, str], AsyncResult[None]] = {}
        rivals: set[str] = set()
        hear_from_each(begin_builds)
        hear_from_each(lambda _, rival: rivals.add(rival))
        for result in builds.values():
            result.wait(max(built_by - time.time(), 0))
        pool.terminate()
        print(f"Built in {time.time() - start:.0f} s, beside {', '.join(rivals) or 'nothing'}.")
        for torch, precision in ((each, precision) for each in torches for precision in precisions_of(each)):
            print(f"{torch.name:<16} batch {torch.batch:<3}{precision:<8}", end="")
            try:
                if torch in faults:
                    raise faults[torch]
                builds[torch, precision].get(0)
                race(torch, precision, deadline, speeds, args)
            except (TimeoutError, multiprocessing.TimeoutError):
                is_complete = False
                print("not reached")
            except (RuntimeError, ValueError) as error:
                is_complete = False
                print(f"FAILED. {error}")
    return is_complete


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=ZOO)
    parser.add_argument("--batches", type=lambda text: list(map(int, text.split(","))), default=[1, 32])
    parser.add_argument("--precisions", type=lambda text: text.split(","), default=["float16", "tf32", "float32"])
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tune", type=float, default=0, help="the seconds for tuning each build")
    parser.add_argument(
        "--kernels", type=int, default=0, help="how many of the slowest to list, in the first precision"
    )
    parser.add_argument("--no-cpu", action="store_true")
    parser.add_argument("--small", action="store_true", help="take small versions of the models, as for a rehearsal")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that can run export.py")
    parser.add_argument("--torch-device", default="cuda")
    args = parser.parse_args(arguments)
    # A fork cannot use the card that its parent has opened, which tuning must. Otherwise it spares the imports.
    args.processes = multiprocessing.get_context("spawn" if args.tune else "fork")
    try:
        card = probe_card()
    except NoCard as error:
        sys.exit(str(error))
    print(f"{card.name}, with a driver for CUDA {card.cuda_version}. {usable_cpus()} cores of {cpu_name()}.")
    left, end = [(name, batch) for batch in args.batches for name in args.names], time.time() + args.seconds
    speeds: Speeds = defaultdict(list)
    is_complete, size = True, 1 if args.tune else usable_cpus()
    while left:
        now, seconds = left[:size], (end - time.time()) / -(-len(left) // size)
        is_complete &= wave(now, card.target.describe(), seconds, speeds, args)
        del left[:size]
    for (batch, precision, who), each in speeds.items():
        mean = statistics.geometric_mean(each)
        print(f"Geometric mean of {len(each)} models, batch {batch:<3}{precision:<8}{mean:6.2f}x {who}")
    return int(not is_complete)


if __name__ == "__main__":
    sys.exit(main())
