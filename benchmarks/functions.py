"""Measures each elementary function of float32 against float64, over its whole range, beside onnxruntime.

    python -m benchmarks.functions [--stride 509] [--target T]

The arguments are every so many-th bit pattern, so each power of two gets as many. An error is in units in the last
place of the exact result. Where that is below the smallest normal number, the error is absolute and counted apart.
"""

import argparse
import math
import sys

import numpy as np

from compiler.target import probe_host
from tests.support.graphs import Graph
from tests.support.running import compiled, oracle

_erf, _erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
_TINY = float(np.finfo(np.float32).smallest_normal)


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


EXACT = {
    **{op: getattr(np, op.lower()) for op in ("Exp", "Log", "Sqrt", "Tanh", "Sin", "Cos", "Tan", "Sinh", "Cosh")},
    **{op: getattr(np, f"arc{op[1:].lower()}") for op in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "Erf": _erf,
    "Sigmoid": lambda x: np.exp(-softplus(-x)),
    "Softplus": softplus,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Gelu": lambda x: x * _erfc(-x * math.sqrt(0.5)) / 2,
}


def errors(x: np.ndarray, got: np.ndarray, exact: np.ndarray) -> str:
    """The worst error in units and its argument, the worst absolute one where the result is under 1, and the same
    where it is subnormal. A NaN or an infinity in the wrong place is an infinite error."""
    rounded = exact.astype(np.float32)
    agrees = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    apart = np.where(np.isfinite(rounded), np.nan_to_num(np.abs(got - exact), nan=np.inf), np.where(agrees, 0, np.inf))
    units = np.where(
        np.abs(exact) < _TINY, 0, apart / np.nan_to_num(np.spacing(np.abs(rounded)), nan=1, posinf=2.0**104)
    )
    small, tiny = (apart[np.abs(exact) < limit].max(initial=0) for limit in (1, _TINY))
    return f"{units.max():>10.3g}{x[units.argmax()]:>12.4g}{small:>10.1e}{tiny:>10.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stride", type=int, default=509)
    parser.add_argument("--target", default=probe_host().describe(), help="a preset; by default, this machine")
    args = parser.parse_args()
    x = np.arange(0, 1 << 32, args.stride).astype(np.uint32).view(np.float32)
    x = x[np.isfinite(x)]
    columns = f"{'units':>10}{'at':>12}{'under 1':>10}{'subnormal':>10}"
    print(f"{x.size:,} arguments; ours, and then onnxruntime's\n{'':<10}{columns}{columns}")
    for op, function in EXACT.items():
        graph = Graph()
        graph.node(op, graph.input(x))
        with compiled(graph.model(), target=args.target) as library, np.errstate(all="ignore"):
            (ours,), (theirs,) = library.run(None, graph.feeds), oracle(graph.model(), graph.feeds).values()
            exact = function(x.astype(np.float64))
            print(f"{op:<10}{errors(x, ours, exact)}{errors(x, theirs, exact)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
