"""The runtimes that a bundle is held against, as their users get them. Each opens a model, and gives its run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]
Run = Callable[[], Sequence[np.ndarray]]


def onnxruntime(model: Path, feeds: Feeds, threads: int) -> Run:
    session = onnxruntime_session(model, threads)
    return lambda: session.run(None, feeds)


def onnxruntime_session(model: Path, threads: int) -> Any:
    """With all its optimisations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def openvino(model: Path, feeds: Feeds, threads: int, *, may_round: bool = False) -> Run:
    """For the shapes of the feeds, and for latency. Unless it is told not to, it rounds to bfloat16 where a CPU can."""
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    settings |= {} if may_round else {"INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()
