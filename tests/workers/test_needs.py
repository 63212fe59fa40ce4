"""What a spec needs of a worker, and the queue that is named for it."""

import pytest

from compiler.spec import parse_spec
from compiler.verify.running.hardware import attached_devices
from tests.support.needs import need_opencl
from tests.workers.orders import offer
from workers.needs import Needs
from workers.records import Lane

NATIVE = {"require": {"verified": "native"}}
SIMILAR = {"require": {"min_similarity": 0.999}}
CUDA = {"devices": {"gpu": {"kind": "cuda", "arch": "sm_89"}}}
LEVELS = {"target": ["x86-64-v2", "x86-64-v4"]}


def needs_of(spec):
    return Needs.of(parse_spec({"target": "x86-64-v3"} | spec))


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ({}, "prefer.x86-64-v3"),
        ({"require": {"verified": "any"}, "target": "graviton2-musl"}, "prefer.aarch64+dotprod+neon"),
        ({"verify": False}, "any"),
        ({"verify": False} | CUDA, "any.cuda"),
        ({"plan_only": True, "measure": True} | CUDA, "any"),
        ({"plan_only": True, "backends": ["native", "dnnl", "a+b@c"]}, "any.with.a%2Bb%40c+dnnl"),
        (NATIVE | LEVELS, "run.x86-64-v4"),
        (NATIVE | CUDA, "run.x86-64-v3+cuda0-sm_89"),
        (SIMILAR | CUDA | {"precision": "float16"}, "run.x86-64-v3+cuda0-sm_89"),
        (SIMILAR | CUDA | {"precision": "int8"}, "prefer.x86-64-v3+cuda0-sm_89"),
        (SIMILAR | {"verify": False}, "prefer.x86-64-v3"),
        ({"require": {"max_latency_ms": 5}}, "time.x86-64-v3"),
        ({"tune": {"seconds": 5}, "verify": False}, "time.x86-64-v3"),
        ({"measure": True} | LEVELS, "time.x86-64-v2.prefer.x86-64-v4"),
    ],
)
def test_a_queue_is_named_for_what_its_jobs_need(spec, name):
    text = needs_of(spec).text
    assert [Lane(tenant, text).queue for tenant in ("default", "a")] == [f"tensorkiln.{name}", f"tensorkiln.{name}@a"]


def card(kind="cuda", type="gpu", index=0, **more):
    return {"kind": kind, "index": index, "name": "A card", "type": type, **more}


@pytest.mark.parametrize(
    ("device", "attached", "lacking"),
    [
        ({"kind": "cuda", "arch": "sm_89"}, card(capability=90), None),
        ({"kind": "cuda", "arch": "sm_90"}, card(capability=90), None),
        ({"kind": "cuda", "arch": "sm_90"}, card(capability=100), "an attached cuda device of sm_90"),
        ({"kind": "cuda", "arch": "sm_90", "triton": False}, card(capability=100), None),
        ({"kind": "cuda", "arch": "sm_89"}, card(capability=86), "an attached cuda device of sm_89 or later"),
        ({"kind": "opencl"}, card("opencl", "cpu"), None),
        ({"kind": "opencl"}, card(capability=90), "an attached opencl device"),
        ({"kind": "opencl", "index": 1}, card("opencl"), "an attached opencl device at index 1"),
        ({"kind": "opencl", "allow_cpu": False}, card("opencl", "cpu"), "an attached opencl device that is not a CPU"),
    ],
)
def test_a_job_that_runs_on_a_device_needs_one_that_its_library_would_open(device, attached, lacking):
    obstacle = needs_of({"measure": True, "devices": {"gpu": device}}).obstacle([offer(devices=[attached])])
    assert obstacle == (lacking and f"No worker has {lacking}.")


def test_what_is_lacking_is_named_also_with_no_worker_or_if_two_each_have_a_part():
    needs = needs_of({"target": "aarch64", "backends": ["acme"]} | NATIVE)
    both = "the backend 'acme' and a CPU that runs aarch64+neon."
    assert needs.obstacle([]) == f"No worker is ready. The job needs {both}"
    assert needs.obstacle([offer("acme"), offer(cpu="graviton4")]) == f"No worker has {both}"
    assert needs.obstacle([offer("acme", cpu="graviton4")]) is None


def test_the_drivers_are_asked_what_is_attached(tmp_path):
    from tests.support.emulator import ARCH, Emulator

    need_opencl()
    with Emulator(tmp_path).installed():
        found = {device.kind: device for device in reversed(attached_devices())}
    assert (found["cuda"].index, f"sm_{found['cuda'].capability}") == (0, ARCH)
    assert found["opencl"].index == 0 and found["opencl"].name.endswith(")")
