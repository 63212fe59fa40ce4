"""AMX, and Arm's i8mm and bf16: which products get them, and that those are right where the CPU lacks them."""

import errno
import faulthandler
import os
import pickle
import re
import resource
import signal
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from compiler.bundle import toolchain
from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, cast, const
from compiler.ir.loops import Compute, Instruction, LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis
from compiler.lower.op_patterns import OpPattern
from compiler.schedule.choice import candidates, choose
from compiler.schedule.intrinsics import Mismatch, get, tensorize
from compiler.schedule.intrinsics.tiles import DEPTH
from compiler.target import PRESETS, Target, host_features, level_name, probe_host, resolve_target
from compiler.target.kinds import AMX
from compiler.verify.running.emulation import selftest_command
from tests.bundle.programs import need, on_x86, run
from tests.cross.bundles import report
from tests.support.graphs import Graph
from tests.support.kernels import callables
from tests.support.needs import emulator_for
from tests.support.quantised import codes
from tests.support.running import bundle, imported, interpret, loaded, placement_in

pytestmark = on_x86

SAPPHIRE_RAPIDS = PRESETS["x86-64-v4-amx"]
WITHOUT_AMX = resolve_target({**probe_host().describe(), "features": sorted({*host_features()} - {*AMX})})


def whole_numbers(*shape):
    """bfloat16 holds them exactly, and float32 their sums in any order."""
    return np.random.default_rng(shape).integers(-100, 100, shape).astype(np.float32)


def intrinsics_in(out):
    placement = placement_in(out)
    assert not [kernel.schedule for kernel in placement.kernels if "are not tensorized" in kernel.schedule]
    return {name for kernel in placement.kernels for name in kernel.intrinsics}


def integer_product(m, k, n):
    i, j, term = Axis("i", m), Axis("j", n), Axis("k", k)
    a, b, c = Buffer("a", DType.UINT8, (m, k)), Buffer("b", DType.INT8, (k, n)), Buffer("c", DType.INT32, (m, n))
    total = Reduce("add", (term,), cast(a[i, term], c.dtype) * cast(b[term, j], c.dtype))
    return LoopFunction("product", (c,), (Compute(c[i, j], (i, j), total),)).with_attr(
        "op_pattern", OpPattern.OUT_FUSABLE
    )


@pytest.mark.parametrize(
    ("m", "k", "n", "key"),
    [
        (128, 384, 1536, "amx"),
        (16, 1024, 1024, "amx"),
        (8, 1024, 1024, "avx512vnni"),  # It has too few rows.
        (1024, 64, 256, "avx512vnni"),  # Its sums are too short to pay for the configuration.
        (1024, 1000, 256, "avx512vnni"),  # Its rows are not whole registers.
    ],
)
def test_amx_takes_only_the_products_on_which_it_clearly_gains(m, k, n, key):
    assert get(choose(candidates(integer_product(m, k, n), SAPPHIRE_RAPIDS)).tile.intrinsics[-1]).key == key


def test_amx_needs_all_of_its_features_and_those_for_the_other_products():
    for feature in (*AMX, "avx512bf16", "avx512vnni", "avx512f"):
        features = sorted({*SAPPHIRE_RAPIDS.attrs.features} - {feature})
        assert "amx" not in resolve_target({"preset": "x86-64-v4-amx", "features": features}).keys
    assert resolve_target("x86-64-v4-amx,x86-64-v3,x86-64-v4-bf16").levels[-1] == SAPPHIRE_RAPIDS


def test_only_a_gathering_tile_takes_uneven_rows():
    a, b, c = (
        Buffer("p", DType.UINT8, (256, 64)),
        Buffer("q", DType.INT8, (16, 32, 4)),
        Buffer("r", DType.INT32, (16, 32)),
    )
    nest = Builder()
    with nest.loops("n", [16, 16, 32, 4]) as (word, i, j, g):
        nest.store(c[i, j], c[i, j] + cast(a[i * i, word * 4 + g], c.dtype) * cast(b[word, j, g], c.dtype))
    assert tensorize(nest.body, get("amx.u8i8_gathering.16x32"))
    with pytest.raises(Mismatch, match="is not evenly spaced"):
        tensorize(nest.body, get("amx.u8i8.16x32"))


def test_the_plain_c_faults_where_amx_would():
    tile = get("amx.u8i8.16x32").implementation
    allocate, configure, *rest, release = tile.body
    assert isinstance(configure, Instruction)

    def with_rows(*rows):
        return (allocate, replace(configure, values=tuple(const(n, DType.INT32) for n in rows)), *rest, release)

    bodies = {
        "right": with_rows(16, 16, 0, 0, 16, 0, 16, 16),
        "too tall": with_rows(16, 16, 17, 0, 16, 0, 16, 16),
        "not configured": with_rows(16, 0, 0, 0, 16, 0, 16, 16),
        "rows of a": with_rows(16, 16, 0, 0, 15, 0, 16, 16),
        "rows of b": with_rows(16, 16, 0, 0, 16, 0, 16, 15),
        "released": (allocate, configure, release, *rest),
    }
    arrays = {x: np.zeros(1 << 11, x.dtype.numpy) for x in tile.params}
    calls = callables([replace(tile, body=body) for body in bodies.values()], WITHOUT_AMX, {DEPTH: 1})

    def faults(call):
        if not (child := os.fork()):
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            call(arrays)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGILL

    assert [name for name, call in zip(bodies, calls) if not faults(call)] == ["right"]


def products(k):
    """Products with ranged rows, with two inputs, with uneven rows and in bfloat16. `k` scales the sums."""
    graph, a, b = Graph(), codes(np.uint8, 75, 4 * k), codes(np.int8, 4 * k, 60)
    a[0], b[:, 0], b[:, 1] = 255, 127, -128
    graph.node("MatMulInteger", ranged := graph.input(a, ["rows", 4 * k]), b)
    graph.node("MatMulInteger", graph.input(codes(np.int8, 2, 32, 2 * k)), graph.input(codes(np.int8, 2, 2 * k, 32)))
    image = graph.input(codes(np.uint8, 1, k, 10, 9))
    graph.node("ConvInteger", image, codes(np.int8, 32, k, 3, 3), np.uint8(7), pads=[1, 1, 1, 1])
    graph.node("MatMul", graph.input(whole_numbers(45, 19 * k // 4)), whole_numbers(19 * k // 4, 32))
    cases = [graph.feeds | {ranged: a[:rows]} for rows in (75, 1, 8, 9, 16, 17, 31, 32, 63)]
    first, *others = interpret(imported(graph.model()), graph.feeds).values()
    assert np.array_equal(first, a.astype(np.int32) @ b)
    return graph, cases, [[first[: len(feeds[ranged])], *others] for feeds in cases]


def assert_exact(results, wanted):
    for got, want in zip(results, wanted, strict=True):
        for x, y in zip(got, want, strict=True):
            np.testing.assert_array_equal(x, y, strict=True)


@contextmanager
def amx_bundle(model, *, is_real, lower=(), **spec):
    """A bundle for this CPU that has AMX's tiles all the same, as the real instructions or as plain C."""
    keys, flags, more = Target.keys.fget, toolchain._machine_flags, [f"-m{name}" for name in AMX] * is_real
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "keys", property(lambda it: keys(SAPPHIRE_RAPIDS if it == WITHOUT_AMX else it)))
        patch.setattr(toolchain, "_machine_flags", lambda it, tuned: flags(it, tuned=tuned) + more * tuned)
        with bundle(model, target=[*lower, WITHOUT_AMX.describe()], precision="bfloat16", **spec) as out:
            yield out


@pytest.fixture(scope="module")
def trapping(tmp_path_factory):
    """The environment in which `trap_amx.c` runs the instructions that this CPU lacks."""
    need("gcc")
    library = tmp_path_factory.mktemp("amx") / "trap.so"
    run("gcc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("trap_amx.c"), "-o", library)
    return {**os.environ, "LD_PRELOAD": str(library)}


def test_amx_is_exact_as_plain_c():
    graph, cases, wanted = products(128)
    with amx_bundle(graph.model(), is_real=False) as out, loaded(out) as library:
        assert_exact([library.run(None, feeds) for feeds in cases], wanted)
        tiles = {"amx.u8i8.32x32", "amx.u8i8.9x32", "amx.u8i8_gathering.32x32", "amx.bf16.32x32", "amx.bf16.13x32"}
        assert tiles | {"avx512vnni.u8i8.1x32"} <= intrinsics_in(out)


def test_amx_is_exact_as_real_instructions_and_leaves_no_thread_configured(trapping, tmp_path):
    need("objdump")
    graph, cases, wanted = products(128)
    (file := tmp_path / "tensors").write_bytes(pickle.dumps(cases))
    script = """if True:
        import model, pathlib, pickle, sys
        library, file = model.Model(threads=2), pathlib.Path(sys.argv[1])
        file.write_bytes(pickle.dumps([library.run(None, feeds) for feeds in pickle.loads(file.read_bytes())]))
    """
    with amx_bundle(graph.model(), is_real=True) as out:
        printed = run(sys.executable, "-Bc", script, file, cwd=out, env=trapping)
        listing = run("objdump", "-d", out / "libmodel.so")
    assert_exact(pickle.loads(file.read_bytes()), wanted)
    trapped = "0" if "amx-tile" in host_features() else r"[1-9]\d*"
    assert re.fullmatch(rf"AMX: {trapped} products, 0 threads left configured, permitted 1\n", printed)
    found = set(re.findall(r"\t(ldtilecfg|tile\w+|tdp\w+)", listing))
    assert found == {"ldtilecfg", "tileloadd", "tdpbusd", "tdpbf16ps", "tilestored", "tilerelease"}


def test_a_refusal_of_amx_is_an_error_unless_there_is_a_lower_level(trapping):
    graph = Graph()
    graph.node("MatMulInteger", graph.input(codes(np.uint8, 32, 256)), codes(np.int8, 256, 32))
    script = "import model, sys; print('took', model.Model(level=sys.argv[1] or None).get_level())"
    with amx_bundle(graph.model(), is_real=True, lower=["x86-64-v2"], verify={}) as out:
        verdict = report(out, "verification")  # Here it was this machine's own kernel that was asked.
        assert verdict["status"] == ("passed" if "amx-tile" in host_features() else "not_run")
        assert verdict["status"] == "passed" or "Linux does not let this process use AMX" in verdict["reason"]

        def load(level, error, status):
            env = trapping | {"AMX_ERRNO": str(error)}
            return run(sys.executable, "-Bc", script, level, cwd=out, env=env, status=status)

        assert "took x86-64-v2\n" in load("", errno.EINVAL, status=0)
        refusal = "RuntimeError: Linux does not let this process use AMX, which the library needs: "
        assert f"{refusal}arch_prctl has refused" in load(level_name(WITHOUT_AMX), errno.EPERM, status=1)
        assert f"{refusal}a thread's signal stack" in load(level_name(WITHOUT_AMX), errno.ENOSPC, status=1)


def test_arms_instructions_are_exact_under_an_emulator():
    emulator_for("graviton3")
    graph, cases, wanted = products(16)
    odd = [whole_numbers(7, 10), whole_numbers(10, 16), codes(np.int8, 7, 12), codes(np.int8, 12, 16)]
    graph.node("MatMul", graph.input(odd[0]), odd[1])  # These sums are no whole groups of the matrix instructions.
    graph.node("MatMulInteger", graph.input(odd[2]), odd[3])
    wanted = [[*want, odd[0] @ odd[1], odd[2].astype(np.int32) @ odd[3]] for want in wanted]
    with bundle(graph.model(), target="graviton3", precision="bfloat16") as out, loaded(out) as library:
        assert_exact([library.run(None, graph.feeds | feeds) for feeds in cases], wanted)
        families = {name.rpartition(".")[0] for name in intrinsics_in(out)}
        assert families == {"i8mm.i8i8", "dotprod.i8i8", "bf16.mmla", "bf16.bf16"}
        assert "-march=armv8.2-a+bf16+dotprod+i8mm\n" in (out / "src/Makefile").read_text()
        on_graviton2 = ["neoverse-n1" if word == "max" else word for word in selftest_command(out).words]
        assert "This CPU lacks bf16, i8mm, which" in run(*on_graviton2, "--check-cpu", status=1)
