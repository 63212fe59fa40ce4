"""Seeded pins for the graphs of `dags`, devices whose costs a test sets, and exhaustive search."""

import random

from compiler.backends.gpu import GpuBackend
from compiler.backends.opencl import OpenCl
from compiler.placement import Plan
from compiler.target import resolve_device


def random_pins(model, seed, devices, count=None):
    chance = random.Random(seed)
    nodes = chance.sample(list(model.graph.node), count or chance.randrange(len(model.graph.node) // 2 + 1))
    return [{"nodes": x.name, "device": chance.choice(devices), "is_fixed": chance.random() < 0.3} for x in nodes]


class PricedDevice(GpuBackend):
    """It asks `price(call)` for its estimates, and `toll(tensor)` for what a copy costs."""

    def __init__(self, device, price, toll):
        super().__init__(OpenCl(device, resolve_device({"kind": "opencl"})))
        self.price, self.toll = price, toll

    def estimate(self, call, target):
        return self.price(call)

    def crossing(self, tensor, target):
        return self.toll(tensor)


def every_plan(annotation, choices):
    position = next((n for n in range(len(annotation.candidates)) if n not in choices), None)
    if position is None:
        yield Plan(annotation, [choices[n] for n in sorted(choices)])
        return
    for each in annotation.candidates[position]:
        if choices.keys().isdisjoint(each.shares):
            yield from every_plan(annotation, choices | dict.fromkeys(each.shares, each))
