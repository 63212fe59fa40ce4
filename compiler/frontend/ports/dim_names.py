"""Reads the name of a dimension as a formula, such as `past + length`. The formula is a guess, and may be wrong."""

import ast
import operator
import re
from collections.abc import Callable, Container, Mapping

from compiler.ir.sizes import Size, never_negative

_LONGEST = 200
_ARITHMETIC: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def parts_of(label: str) -> list[str]:
    """Returns the names in the label, if it is made of nothing but arithmetic."""
    formula = _parsed(label)
    return [node.id for node in ast.walk(formula) if isinstance(node, ast.Name)] if formula else []


def is_formula(label: str, labels: Container[str]) -> bool:
    """Whether the label is meant as arithmetic. `batch-size` is not, unless a part is among the model's `labels`."""
    is_hyphenated = re.search(r"[^\W\d]-[^\W\d]", label) and not any(part in labels for part in parts_of(label))
    return isinstance(_parsed(label), ast.BinOp) and not is_hyphenated


def value_of(label: str, sizes: Mapping[str, Size]) -> Size | None:
    """Evaluates the label, or returns None if `sizes` lacks one of its parts."""

    def value(formula: ast.expr | None) -> Size | None:
        match formula:
            case ast.Name(name):
                return sizes.get(name)
            case ast.Constant(int(number)):
                return number
            case ast.BinOp(left, op, right):
                a, b = value(left), value(right)
                if a is not None and b is not None and (not isinstance(op, ast.FloorDiv) or never_negative(b - 1)):
                    return _ARITHMETIC[type(op)](a, b)
        return None

    return value(_parsed(label))


def _parsed(label: str) -> ast.expr | None:
    try:
        formula = ast.parse(label.strip(), mode="eval").body if len(label) <= _LONGEST else None
    except (SyntaxError, ValueError):
        return None
    allowed = (ast.Name, ast.Load, ast.Constant, ast.BinOp, *_ARITHMETIC)
    return formula if formula and all(isinstance(node, allowed) for node in ast.walk(formula)) else None
