"""Times each kernel of a model, and holds it against the roofline.

    python -m benchmarks.per_kernel ZOO [NAME ...] [--threads 1] [--target T] [--precision P] [--keep FOLDER]

What a kernel loses is its time beyond that of its FLOPs at the peak, and the largest losses come first. The peak is
float32's, times the terms that the kernel's instruction sums at once. Its bytes may come from a cache, and so faster
than the roofline's, which are main memory's. `--keep` leaves the bundles, with their C, in that folder.
"""

import argparse
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.machine import Roofline, cpu_name, measure_roofline
from benchmarks.peers import Feeds
from benchmarks.zoo import arguments, compile_for_inputs
from compiler.bundle.load import load_model
from compiler.runtime import Model
from compiler.schedule.intrinsics import get
from compiler.spec import KernelReport, Placement


@dataclass(frozen=True)
class Timed:
    report: KernelReport
    launches: float
    seconds: float
    share: float

    def lost(self, roof: Roofline) -> float:
        group = max((get(name).group for name in self.report.intrinsics), default=1)
        return self.seconds - self.launches * self.report.flops / (roof.flops_per_second * group)

    def __str__(self) -> str:
        report, each = self.report, self.seconds / self.launches
        rates = f"{report.flops / each / 1e9:>7.1f} GFLOP/s{report.bytes / each / 1e9:>6.1f} GB/s"
        return (
            f"{self.share:>6.1%}{self.launches:>4.0f} x{each * 1e6:>9.1f} us{rates}  {report.name}: {report.schedule}"
        )


def timed_kernels(library: Model, bundle: Path, feeds: Feeds) -> Iterator[Timed]:
    """Each kernel's time is the least of three profiles."""
    placement = Placement.model_validate_json((bundle / "placement.json").read_bytes())
    profiles = [library.profile(feeds, runs=5)["kernels"] for _ in range(3)]

    def total(profile: list[dict], name: str, field: str) -> float:
        return sum(timing[field] for timing in profile if timing["name"] == name)

    seconds = {k.name: min(total(profile, k.name, "seconds") for profile in profiles) for k in placement.kernels}
    for report in placement.kernels:
        if launches := total(profiles[0], report.name, "launches"):
            yield Timed(report, launches, seconds[report.name], seconds[report.name] / sum(seconds.values()))


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--keep", type=Path)
    own.add_argument("--most", type=int, default=16, help="how many kernels to list")
    args = arguments(__doc__, own, threads=[1])
    rooflines = {threads: measure_roofline(threads) for threads in args.threads}
    for name in args.names:
        with TemporaryDirectory() as temporary:
            bundle = Path(temporary)
            feeds = compile_for_inputs(args.zoo / name, bundle, target=args.target, precision=args.precision)
            for threads, roof in rooflines.items():
                with load_model(bundle, threads) as library:
                    kernels = list(timed_kernels(library, bundle, feeds))
                print(f"\n{name}, {threads} threads: {sum(k.seconds for k in kernels) * 1e3:.2f} ms on {cpu_name()}")
                print(f"Roofline: {roof.flops_per_second / 1e9:.0f} GFLOP/s, {roof.bytes_per_second / 1e9:.0f} GB/s")
                for kernel in sorted(kernels, key=lambda k: -k.lost(roof))[: args.most]:
                    print(f"{kernel.lost(roof) * 1e3:>7.2f} ms lost{kernel}")
            if args.keep:
                shutil.copytree(bundle, args.keep / name, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
