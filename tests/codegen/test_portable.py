"""Generated C under another compiler: with sanitizers, and with 32-bit pointers and no threads."""

import shutil

import numpy as np
import pytest

from compiler.bundle.systems import system_of
from compiler.bundle.toolchain import RUNTIME
from compiler.target import probe_host
from tests.bundle.programs import need, need_gcc_with, on_x86, run
from tests.support.graphs import Graph, normal
from tests.support.kernels import runnable
from tests.support.networks import NETWORKS, Network
from tests.support.running import bundle

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def assortment():
    """Operators whose indices come from data, or run off the edge."""
    graph = Graph()
    image, picks = graph.input(normal(1, 5, 7, 9)), graph.input(np.array([0, 1, 1]))
    graph.node("Gather", image, picks, axis=2)
    graph.node("Resize", image, None, np.float32([1, 1, 1.7, 0.6]), mode="cubic")
    graph.node("GridSample", image, graph.input(normal(1, 4, 3, 2)))
    graph.node("ConvTranspose", image, normal(5, 3, 3, 2), strides=[2, 3])
    graph.node("AveragePool", image, kernel_shape=[3, 3], strides=[2, 3], ceil_mode=1, pads=[1, 0, 0, 1])
    graph.node("Pad", image, np.array([0, 0, 2, 1, 0, 1, 0, 3]), mode="reflect")
    graph.node("TopK", image, np.array([4]), outputs=2)
    graph.node("NonZero", graph.node("Relu", image))
    graph.node("Cast", graph.node("Mul", image, np.float32(100)), to=6)
    return Network(graph.model(), {}, [graph.feeds])


def selftest_with_gcc(network, flags, *settings):
    """Builds the shipped source and the self-test, which runs the cases that verification recorded."""
    need("gcc", "make")
    model, spec, _ = network()
    with bundle(model, **spec, verify={}, target=runnable("x86-64-v3").describe()) as out:
        run("make", "CC=gcc", f"CFLAGS=-Wall -Werror {flags}", *settings, cwd=out / "src")
        shutil.move(out / "src/libmodel.so", out / "libmodel.so")
        sources = [RUNTIME / name for name in system_of(probe_host()).selftest_sources]
        run("gcc", *flags.split(), *sources, "-o", out / "selftest", "-lm", "-ldl")
        return run(out / "selftest")


@pytest.mark.parametrize("network", [*NETWORKS, assortment])
def test_sanitizers_find_nothing(network, tmp_path):
    """Unoptimised code keeps every access, and gcc builds it several times sooner."""
    need_gcc_with("-fsanitize=address", "libasan", tmp_path)
    assert "passed" in selftest_with_gcc(network, f"-O0 {SANITIZERS}").lower()


@on_x86
@pytest.mark.parametrize("network", [NETWORKS[-1], assortment])
def test_32_bit_pointers_and_no_threads(network, tmp_path):
    need_gcc_with("-m32", "gcc-multilib", tmp_path)
    assert "passed" in selftest_with_gcc(network, "-O2 -m32", "THREADS=0").lower()
