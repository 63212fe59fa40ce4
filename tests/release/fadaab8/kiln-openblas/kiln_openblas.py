"""A Tensorkiln plug-in. OpenBLAS takes float32 matrix products, and a register tile speeds up native float64 ones."""

import platform
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

from compiler import plugin as kiln


class OpenBlas(kiln.LibraryBackend):
    def library(self, target: kiln.Target) -> kiln.Library:
        if target.attrs.arch != platform.machine():
            raise kiln.Unavailable(f"The installed OpenBLAS is for {platform.machine()}, not {target.attrs.arch}.")
        files = [Path(file.locate()) for file in distribution("scipy-openblas32").files or ()]
        return kiln.Library(
            header='#include <string.h>\n#include "cblas.h"\n',
            sources={path.name: path.read_text() for path in files if path.name in ("cblas.h", "openblas_config.h")},
            links=[path for path in files if path.name == "libscipy_openblas.so"],
            carries=[path for path in files if ".so." in path.name or path.name.startswith("LICENSE")],
        )

    def routines(self, region: kiln.Function, target: kiln.Target) -> Iterator[kiln.Routine]:
        for call in region.calls:
            (a, b, bias, is_flipped), (y,) = unpack(call), call.results
            depth, columns = b.shape[::-1] if is_flipped else b.shape
            order, stride = ("CblasTrans", "k") if is_flipped else ("CblasNoTrans", "n")
            fill = "for (kiln_size i = 0; i < m; i++) memcpy(y + i * n, call->args[2], n * sizeof *y);"
            yield kiln.Routine(
                name="sgemm",
                calls=[call],
                inputs=[a, b, bias] if bias else [a, b],
                outputs=[y],
                sizes=[y.size // columns, columns, depth],
                code=f"""
                    const kiln_size m = call->sizes[0], n = call->sizes[1], k = call->sizes[2];
                    float *y = call->args[{3 if bias else 2}];
                    {fill if bias else "/* There is no bias. */"}
                    scipy_openblas_set_num_threads(call->threads);
                    scipy_cblas_sgemm(CblasRowMajor, CblasNoTrans, {order}, m, n, k, 1, call->args[0], k,
                                      call->args[1], {stride}, {1 if bias else 0}, y, n);""",
            )

    def estimate(self, call: kiln.Call, target: kiln.Target) -> float:
        """OpenBLAS packs both factors in every call, and then computes near the peak."""
        work, rates = kiln.work_of(call), kiln.Rates.of(target)
        return 2e-6 + work.bytes / rates.bytes_per_second + work.flops / (0.8 * rates.flops_per_second)


def unpack(call: kiln.Call) -> tuple[kiln.Buffer, kiln.Buffer, kiln.Buffer | None, bool]:
    """A MatMul, a Gemm or the pattern as `a @ b + bias`, and whether `b` is transposed."""
    a, b, *rest = call.parts[0].operands
    return a, b, rest[0] if rest else call.options.get("bias"), bool(call.options.get("transB"))


backend = OpenBlas("openblas")


@backend.supports("MatMul")
@backend.supports("Gemm")
@backend.pattern("dense", kiln.Op("Add", kiln.Op("MatMul"), kiln.Value("bias", constant=True)))
def product(call: kiln.Call) -> kiln.Refusal | None:
    a, b, bias, _ = unpack(call)
    if a.dtype != kiln.DType.FLOAT32:
        return kiln.Refusal("dtype", f"the factors are {a.dtype}; openblas takes float32")
    if b.rank != 2 or not all(isinstance(size, int) and size > 0 for size in b.shape):
        return kiln.Refusal("shape", f"the second factor is {list(b.shape)}; openblas takes one matrix of fixed size")
    if bias and bias.shape != call.parts[0].results[0].shape[-1:]:
        return kiln.Refusal("shape", f"the bias is {list(bias.shape)}; openblas takes one number for each column")
    for name, plain in {"alpha": 1, "beta": 1, "transA": 0}.items():
        if call.options.get(name, plain) != plain:
            return kiln.Refusal("attribute", f"{name} is {call.options[name]}; openblas takes {plain}")
    return None


def tile(rows: int, lanes: int, key: str) -> kiln.TensorIntrin:
    """`c += a @ b`, for a `c` of two vectors in each row. The first function says what, and the second how."""
    f64, depth, columns = kiln.DType.FLOAT64, kiln.Dim("depth", 0, 1 << 30, 256), 2 * lanes
    a, b = kiln.Buffer("a", f64, (rows, depth)), kiln.Buffer("b", f64, (depth, columns))
    c = kiln.Buffer("c", f64, (rows, columns))

    what = kiln.Builder()
    with what.loop("k", depth) as k, what.loop("i", rows) as i, what.loop("j", columns) as j:
        what.store(c[i, j], c[i, j] + a[i, k] * b[k, j])

    how = kiln.Builder()
    sums = {(i, j): how.local("sum", kiln.VectorLoad(c[i, j], lanes)) for i in range(rows) for j in (0, lanes)}
    with how.loop("k", depth) as k:
        for (i, j), total in sums.items():
            how.assign(total, total + kiln.Splat(a[i, k], lanes) * kiln.VectorLoad(b[k, j], lanes))
    for place, total in sums.items():
        how.store(c[place], total)

    description, implementation = (kiln.LoopFunction("tile", (c,), each.body) for each in (what, how))
    return kiln.TensorIntrin(description, implementation, key=key, cycles=max(rows, 4))


intrinsics = {
    f"example.{key}.f64.{rows}x{2 * lanes}": tile(rows, lanes, key)
    for key, lanes in {"cpu": 2, "avx2": 4, "avx512": 8}.items()
    for rows in range(1, 7)
}
