"""What must hold of a plan over several devices, on random graphs with random pins."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from compiler.backends import NATIVE, devices_of
from compiler.backends.gpu import GpuBackend
from compiler.errors import PlacementConflict
from compiler.ir.devices import DEVICE_COPY, on_device
from compiler.ir.evaluate import evaluate
from compiler.ir.expr import HOST
from compiler.ir.pins import Pin
from compiler.placement import annotate, decide
from compiler.placement.backend import EVERY_OP
from compiler.placement.copies import insert_copies
from tests.support.backends import Priced
from tests.support.dags import dag
from tests.support.graphs import parse
from tests.support.planning import PricedDevice, every_plan, random_pins
from tests.support.running import imported, spec_of

DEVICES = {"gpu": {"kind": "opencl"}, "npu": {"kind": "opencl", "index": 1}}
CPU = spec_of().host


def outline(function):
    return [(call.op, call.operands, call.results, call.attrs["device"]) for call in function.calls]


def clashes(main, pins):
    """Worked out from the spec alone: whether some call is wanted on two devices."""
    own = {call: pin for call in main.calls for pin in pins if pin["nodes"] in [x.name for x in call.origins]}
    wanted = {call: {own[call]["device"]} if call in own else set() for call in main.calls}
    for call, pin in own.items():
        for reader in main.consumers.get(call.results[0], []) * pin["is_fixed"]:
            wanted[reader].add(pin["device"])
    wanted |= {call: {HOST} for call in main.calls if not call.origins}  # These copy into outputs.
    return wanted, any(len(devices) > 1 for devices in wanted.values())


@pytest.mark.parametrize("policy", ["priority", "cost"])
def test_pins_hold_and_every_crossing_has_one_copy(policy):
    seen = Counter()
    for seed in range(120):
        model, feeds = dag(seed, length=4 + seed % 20)
        pins = random_pins(model, seed, [HOST, *DEVICES])
        main = imported(model, devices=DEVICES, on_device=pins).main
        gpu, npu = map(GpuBackend, devices_of(spec_of(devices=DEVICES)))
        wanted, is_conflict = clashes(main, pins)
        if is_conflict:
            with pytest.raises(PlacementConflict):
                annotate(main, [gpu, NATIVE, npu], CPU)
            seen["conflicts"] += 1
            continue
        plan = decide(annotate(main, [gpu, NATIVE, npu], CPU), policy).plan
        planned = plan.function

        devices = [call.attrs["device"] for call in planned.calls if call.op != DEVICE_COPY]
        for call, device in zip(main.calls, devices, strict=True):
            assert device in (wanted[call] or ({"gpu"} if policy == "priority" else {device})), seed

        lies = dict.fromkeys(planned.inputs, HOST) | {x: x.device for x in planned.constants}
        tensors, arrivals = {x: x for x in planned.inputs}, Counter()
        for call in planned.calls:
            if call.op == DEVICE_COPY:
                (x,), (y,) = call.given, call.results
                assert {lies[x], y.device} == {HOST, call.attrs["device"]} and x not in planned.constants, seed
                assert y in planned.consumers or y in planned.outputs, seed
                lies[y], tensors[y] = y.device, tensors[x]
            else:
                assert {lies[x] for x in call.reads} == {call.attrs["device"]}, seed
                lies |= dict.fromkeys(call.results, call.attrs["device"])
                tensors |= {y: y for y in call.results}
            arrivals.update((tensors[y], lies[y]) for y in call.results)
        assert max(arrivals.values()) == 1 and {lies[y] for y in planned.outputs} == {HOST}, seed
        assert all(any(call.op != DEVICE_COPY for call in region.calls) for region in plan.regions), seed

        assert outline(insert_copies(planned)) == outline(planned), seed
        bare = replace(main, calls=tuple(replace(call, attrs={}) for call in main.calls))
        settled = on_device(bare, [(call.results[0], Pin(device)) for call, device in zip(main.calls, devices)])
        assert outline(decide(annotate(settled, [gpu, NATIVE, npu], CPU), policy).plan.function) == outline(planned)

        in_order = replace(planned, calls=tuple(call for region in plan.regions for call in region.calls))
        before, after = (evaluate(x.expand(), dict(zip(main.inputs, feeds.values()))) for x in (main, in_order))
        assert [y.tolist() for y in before] == [y.tolist() for y in after], seed
        seen["plans"] += 1
        seen["copies"] += len(planned.calls) - len(main.calls)
    assert seen["conflicts"] > 5 and seen["plans"] > 60 and seen["copies"] > 300, seen


def priced_host(price):
    host = Priced("native", price)
    host.supports(EVERY_OP)
    return host


@pytest.mark.parametrize(("copy", "want"), [(3, "gpu gpu gpu"), (1, "gpu cpu gpu")])
def test_cost_keeps_a_cheap_operator_on_the_slower_device_if_two_copies_cost_more(copy, want):
    main = imported(parse("(float[4] x) => (float[4] y) { a = Exp(x) b = Neg(a) y = Tanh(b) }")).main
    gpu = PricedDevice("gpu", lambda call: 6 if call.op == "Neg" else 10, lambda tensor: copy)
    cpu = priced_host(lambda call: 1 if call.op == "Neg" else 100)
    decision = decide(annotate(main, [cpu, gpu], CPU), "cost")
    assert " ".join(each.backend.device for each in decision.plan.choices) == want
    assert decision.plan.seconds == min(26 + 2 * copy, 21 + 4 * copy)
    assert ("would not gain" in decision.declined(1)[0].reason) == (copy == 3)


def test_cost_is_within_a_tenth_of_exhaustive_search_and_never_worse_than_priority():
    gains = []
    for seed in range(40):
        model, _ = dag(seed, length=6)
        pins = [pin | {"is_fixed": False} for pin in random_pins(model, seed, [HOST, *DEVICES])]
        main = imported(model, devices=DEVICES, on_device=pins).main

        def price(who, most, seed=seed):
            return lambda item: random.Random(f"{seed}{who}{getattr(item, 'label', None) or item.name}").uniform(
                0, most
            )

        gpu, npu = (PricedDevice(name, price(name, 6), price(f"to {name}", 4)) for name in DEVICES)
        annotation = annotate(main, [gpu, priced_host(price("cpu", 12)), npu], CPU)
        decision = decide(annotation, "cost")
        best = min(plan.seconds for plan in every_plan(annotation, {}))
        assert best <= decision.plan.seconds <= min(1.1 * best, decision.others["priority"].seconds), seed
        gains.append(min(plan.seconds for plan in decision.others.values()) / best)
    assert sum(gain > 1.1 for gain in gains) > 10  # The simple plans would not have passed.
