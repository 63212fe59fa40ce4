"""The scalar functions that every operator is built from, each with its meaning in numpy and its rough cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Primitive:
    """The arguments share one type, which is the result's too unless the primitive `compares`."""

    evaluate: Callable[..., Any]
    cost: int = 1
    infix: str | None = None
    compares: bool = False


def _divide(a: Any, b: Any) -> Any:
    """Divides as C does, so an integer quotient is rounded toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


PRIMITIVES = {
    "add": Primitive(np.add, infix="+"),
    "sub": Primitive(np.subtract, infix="-"),
    "mul": Primitive(np.multiply, infix="*"),
    "fma": Primitive(lambda a, b, c: a * b + c),  # It rounds once where the hardware has such an instruction.
    # Of these two int32, the first fits in an int16, and the second has the bits of one below a high half of zeros.
    "short_mul": Primitive(lambda a, b: a * b.astype(np.int16)),
    "div": Primitive(_divide, cost=4, infix="/"),
    "rem": Primitive(np.fmod, cost=20),  # The result has the sign of the dividend.
    "neg": Primitive(np.negative),
    "abs": Primitive(np.abs),
    "max": Primitive(np.maximum),  # Both max and min propagate NaN.
    "min": Primitive(np.minimum),
    "less": Primitive(np.less, infix="<", compares=True),
    "at_most": Primitive(np.less_equal, infix="<=", compares=True),
    "equal": Primitive(np.equal, infix="==", compares=True),
    "and": Primitive(np.bitwise_and, infix="&"),
    "or": Primitive(np.bitwise_or, infix="|"),
    "xor": Primitive(np.bitwise_xor, infix="^"),
    "not": Primitive(np.invert),
    "shift_left": Primitive(np.left_shift),  # A shift by the width or more leaves only the sign.
    "shift_right": Primitive(np.right_shift),
    "floor": Primitive(np.floor),
    "ceil": Primitive(np.ceil),
    "rint": Primitive(np.rint),  # Halves go to the even neighbour.
    "sqrt": Primitive(np.sqrt, cost=4),
    "erf": Primitive(_erf, cost=16),
    "pow": Primitive(np.power, cost=60),
    **{name: Primitive(getattr(np, name), cost=16) for name in ("exp", "expm1", "tanh")},
    # This exp takes only arguments up to 0. It may flush a subnormal result to 0, which keeps later arithmetic fast.
    "exp_flushed": Primitive(np.exp, cost=16),
    **{name: Primitive(getattr(np, name), cost=40) for name in ("log", "log1p", "sin", "cos", "tan", "sinh", "cosh")},
    **{
        name: Primitive(getattr(np, f"arc{name[1:]}"), cost=40)
        for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")
    },
}
