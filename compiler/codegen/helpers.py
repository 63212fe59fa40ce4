"""Prints the header that generated code shares, with the types and helper functions that the printers have recorded.

A helper is a template in one of the `.c.in` files. It is named after its operation and its type, as in `exp_f32x8`."""

import math
import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from string import Template
from typing import NamedTuple

from compiler.codegen.dialects import Dialect
from compiler.errors import CompilerBug
from compiler.ir.dtypes import DType, bits_of

_SCALARS = {dtype: f"{dtype.numpy.kind}{dtype.bytes * 8}" for dtype in DType if not dtype.is_nibble}
_SCALARS |= {DType.BFLOAT16: "bf16"}
_SCALARS |= {dtype: dtype.removeprefix("float8_") for dtype in DType if dtype.is_float8}
_DTYPES = {name: dtype for dtype, name in _SCALARS.items()}
_C_TYPES = {DType.BOOL: "uint8_t", DType.FLOAT32: "float", DType.FLOAT64: "double"}
_C_TYPES |= {dtype: f"uint{dtype.bytes * 8}_t" for dtype in DType if dtype.is_storage}

_TYPE = rf"({'|'.join(_DTYPES)})(?:x(\d+))?"
_CALL = re.compile(rf"\b([a-z][a-z0-9]*(?:_[a-z0-9]+)?)_{_TYPE}\(")  # It finds the helpers that a template calls.

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "quotient": "/", "modulo": "%"}
_OPERATORS |= {"less": "<", "atmost": "<=", "equal": "==", "least": "<", "greatest": ">"}

_FILES = ("amx.c.in", "mmla.c.in", "dots.c.in", "quantising.c.in", "storage.c.in", "helpers.c.in")
_DEVICE_FILES = ("instructions.c.in", "device.c.in", *_FILES)

_PROLOGUE = """\
/* These are the types and small functions that the kernels use. */
#include "kiln_program.h"

/* No vector crosses a file, so the calling convention for wide vectors does not matter. */
#pragma GCC diagnostic ignored "-Wpsabi"

/* Conditions are joined with & and | on purpose, since those do not branch. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wbitwise-instead-of-logical"
#endif

/* On these CPUs, converting a vector of float16 is one instruction. */
#if defined(__clang__) && defined(__FLT16_MAX__) && (defined(__F16C__) || defined(__aarch64__))
#define KILN_CONVERTS_FLOAT16
#endif

#define KILN_ALIGNED __attribute__((aligned(KILN_ALIGNMENT)))

static inline kiln_size least(kiln_size a, kiln_size b) { return a < b ? a : b; }
static inline kiln_size greatest(kiln_size a, kiln_size b) { return a > b ? a : b; }
static inline kiln_size broadcast(kiln_size a, kiln_size b) { return a == 1 ? b : a; }
static inline kiln_size or_else(kiln_size a, kiln_size b) { return a == 0 ? b : a; }

/* These require `a >= 0` and `b > 0`. */
static inline kiln_size quotient(kiln_size a, kiln_size b) { return (kiln_unsigned_size)a / (kiln_unsigned_size)b; }
static inline kiln_size modulo(kiln_size a, kiln_size b) { return (kiln_unsigned_size)a % (kiln_unsigned_size)b; }

/* These take any `a`, and give 0 for a `b` of 0, by which only the unused indices of an empty tensor are divided. They
   have no branch, so that the C compiler can share one division between them. */
static inline kiln_size floor_quotient(kiln_size a, kiln_size b) {
    return (a / greatest(b, 1) - (a % greatest(b, 1) < 0)) * (b > 0);
}
static inline kiln_size floor_modulo(kiln_size a, kiln_size b) { return (a - floor_quotient(a, b) * b) * (b > 0); }
"""

_INTRINSIC_HEADERS = """\
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__wasm_simd128__)
#include <wasm_simd128.h>
#endif"""


TYPE_NAMES = tuple(_SCALARS.values())


def type_name(dtype: DType, lanes: int = 1) -> str:
    """Returns the generated code's name for a scalar or vector type, such as `f32` or `u8x16`."""
    return _SCALARS[dtype] + (f"x{lanes}" if lanes > 1 else "")


class Helper(NamedTuple):
    """Identifies a helper function. `operation` may have an argument after an underscore, as `to_f32` does."""

    operation: str
    dtype: DType
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.operation}_{type_name(self.dtype, self.lanes)}"


@dataclass
class Uses:
    """Records what printed code needs from the header. `types` are pairs of an element type and a number of lanes."""

    helpers: dict[Helper, None] = field(default_factory=dict)
    types: set[tuple[DType, int]] = field(default_factory=set)

    @property
    def has_amx_tiles(self) -> bool:
        return any(helper.operation == "ldtilecfg" for helper in self.helpers)


def helper_header(uses: Sequence[Uses]) -> str:
    """Returns the text of helpers.h for code that runs on a CPU."""
    functions, needed = _with_dependencies(uses, "cpu")
    vectors = sorted((dtype, lanes) for dtype, lanes in needed if lanes > 1)
    types = [f"typedef {_C_TYPES.get(dtype, f'{dtype}_t')} {name};" for dtype, name in _SCALARS.items()]
    for dtype, lanes in vectors:
        element = DType.INT32 if dtype == DType.BOOL else dtype
        size = f"__attribute__((vector_size({element.bytes * lanes})))"
        types.append(f"typedef {type_name(element)} {type_name(dtype, lanes)} {size};")
    headers = [_INTRINSIC_HEADERS] if any("#if " in text for text in functions) else []  # They are slow to compile.
    return "\n\n".join([_PROLOGUE.rstrip(), *headers, "\n".join(types), *functions]) + "\n"


def device_header(uses: Sequence[Uses], dialect: Dialect) -> str:
    """Returns the start of a device's source. It mentions float64 only if the code does, since a device may lack it."""
    functions, needed = _with_dependencies(uses, dialect.name)
    parts = ["prologue", "float64"] if (DType.FLOAT64, 1) in needed else ["prologue"]
    types = [_find_template(part, {dialect.name}, _DEVICE_FILES).template for part in parts]
    qualified = (text.replace("static inline", dialect.inline_qualifiers) for text in functions)
    return "\n\n".join([*types, *qualified]) + "\n"


def _with_dependencies(uses: Sequence[Uses], language: str) -> tuple[list[str], set[tuple[DType, int]]]:
    """Returns the text of every helper that is needed, each after its callees, and every type that is needed."""
    functions: dict[Helper, str] = {}

    def require(helper: Helper) -> None:
        if helper not in functions:
            text = _instantiate(helper, language)
            for operation, scalar, lanes in _CALL.findall(text):
                if (called := Helper(operation, _DTYPES[scalar], int(lanes or 1))) != helper:
                    require(called)
            functions[helper] = text

    for helper in (helper for each in uses for helper in each.helpers):
        require(helper)
    in_helpers = re.findall(rf"\b{_TYPE}\b", "".join(functions.values()))
    types = {(_DTYPES[scalar], int(lanes or 1)) for scalar, lanes in in_helpers}
    return list(functions.values()), types.union(*(each.types for each in uses))


@cache
def _instantiate(helper: Helper, language: str) -> str:
    """Fills in the helper's template. The top of `helpers.c.in` explains the conditions and the placeholders."""
    (name, _, argument), dtype, lanes = helper.operation.partition("_"), helper.dtype, helper.lanes
    is_device = language != "cpu"
    holding = {language, "scalar" if lanes == 1 else "vector", *_type_conditions(dtype)}
    holding |= {"pair"} if lanes == 2 else set()
    holding |= {f"to_{each}" for each in _type_conditions(_DTYPES[argument])} if argument in _DTYPES else set()
    bits = 32 if dtype == DType.BOOL and lanes > 1 else dtype.bytes * 8
    suffix = f"x{lanes}" if lanes > 1 else ""
    libm = ("" if is_device else "__builtin_") + ("fmod" if name == "rem" else name)
    libm += "f" if dtype == DType.FLOAT32 and language != "opencl" else ""
    words = {"F": helper, "NAME": name, "A": argument, "N": lanes, "X": suffix, "B": bits, "S": type_name(dtype)}
    words |= {"T": type_name(dtype, lanes), "H": type_name(dtype, lanes // 2), "M": type_name(DType.BOOL, lanes)}
    words |= {"I": f"i{bits}{suffix}", "U": f"u{bits}{suffix}", "W": f"u{max(bits, 32)}", "LIBM": libm}
    words |= {"BYTES": bits * lanes // 8, "HALVES": bits * lanes // 16, "WORDS": f"u32x{bits * lanes // 32}"}
    if stored := [each for each in (dtype, _DTYPES.get(argument)) if each and each.is_storage]:
        words |= _format_words(stored[0])
    template = _find_template(name, holding, _DEVICE_FILES if is_device else _FILES)
    return template.substitute(words, OP=_OPERATORS.get(name))


def _format_words(dtype: DType) -> dict[str, object]:
    """Returns the placeholders that describe a storage type's bits. The top of `storage.c.in` explains them."""
    info, width = dtype.finfo, dtype.bytes * 8
    patterns = {"LARGEST": float(info.max), "NAN": math.nan, "MINUS_ZERO": -0.0}
    words: dict[str, object] = {name: f"{bits_of(value, dtype):#x}" for name, value in patterns.items()}
    return words | {"WIDTH": width, "FRACTION": info.nmant, "BIAS": 1 - info.minexp, "TINY": info.nmant - info.minexp}


def _type_conditions(dtype: DType) -> list[str]:
    if dtype.is_storage:
        return [type_name(dtype), "storage", *(["fnuz"] if dtype.endswith("fnuz") else [])]
    if dtype.is_integer:
        return [type_name(dtype), "integer", "signed" if dtype.is_signed else "unsigned"]
    return [type_name(dtype), "float" if dtype.is_float else "bool"]


def _find_template(name: str, holding: Set[str], among: Iterable[str]) -> Template:
    for names, conditions, template in (section for file in among for section in _sections(file)):
        if (name in names or "*" in names) and set(conditions) <= holding:
            return template
    raise CompilerBug(f"There is no C for {name}: {' '.join(sorted(holding))}.")


@cache
def _sections(file: str) -> list[tuple[list[str], list[str], Template]]:
    text = files(__package__).joinpath(file).read_text(encoding="utf-8")
    found = re.findall(r"^//@ ([^:]*):([^\n]*)\n(.*?)(?=^//@|\Z)", text, re.M | re.S)
    return [(names.split(), conditions.split(), Template(body.strip())) for names, conditions, body in found]
