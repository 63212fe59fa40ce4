"""The examples of the OpenAPI page, which follow one small model. Its lists are cut short, and its digests made up."""

from dataclasses import dataclass, field
from typing import Any

from compiler import __version__
from compiler.spec import parse_spec
from workers.errors import NotFound, Unavailable


@dataclass(frozen=True)
class Example:
    curl: str
    answer: Any = None
    bodies: dict[str, Any] = field(default_factory=dict)


_ID, _MODEL, _ARCHIVE = "3f9c2a7be41d0865", "5d" * 32, "b7" * 32
_JOB = f"$URL/v1/jobs/{_ID}"
_SPEC = {"target": "x86-64-v3"}
_RESOLVED = parse_spec(_SPEC).model_dump(mode="json")

PARAMETERS = {"id": _ID, "sha256": _MODEL, "name": "bundle.tar", "wait": 60, "idempotency-key": "release-1.4-x86"}
REFUSAL = NotFound(f"There is no job {_ID!r}.").problem() | {"status": 404}
FAILURE = Unavailable("The service cannot use its database or its files. Try again later.").problem() | {"status": 503}

_QUEUED: dict[str, Any] = {
    "id": _ID,
    "status": "queued",
    "waiting_for": None,
    "stage": None,
    "progress": 0.0,
    "cached": False,
    "attempts": 0,
    "created_at": "2026-03-02T09:30:00Z",
    "started_at": None,
    "finished_at": None,
    "labels": {"team": "search"},
    "uploads": {"model": _MODEL, "data": {}, "samples": None},
    "spec": _RESOLVED,
    "webhook": None,
    "error": None,
    "verification": None,
    "artifacts": [],
}
_FEATURES = _RESOLVED["target"]["features"]
_HARDWARE = {"cpu": "AMD EPYC 7763", "cpus": 8, "arch": "x86_64", "features": _FEATURES, "libc": "glibc", "devices": []}
_ARTIFACTS = [{"name": "bundle.tar", "size": 512000, "sha256": _ARCHIVE, "url": f"/v1/jobs/{_ID}/artifacts/bundle.tar"}]
_SUCCEEDED = _QUEUED | {
    "status": "succeeded",
    "stage": "done",
    "progress": 1.0,
    "attempts": 1,
    "started_at": "2026-03-02T09:30:00Z",
    "finished_at": "2026-03-02T09:30:03Z",
    "verification": {"status": "passed", "how": "native"},
    "artifacts": _ARTIFACTS,
}
_COST = {"flops": 10, "estimate_seconds": 1e-7}
_ON_CPU = {"device": "cpu", "backend": "native"}
_PLACEMENT = {
    "format": 1,
    "inputs": [{"name": "x", "dtype": "float32", "shape": [1, 10], "max_shape": [1, 10]}],
    "outputs": [{"name": "y", "dtype": "float32", "shape": [1, 10], "max_shape": [1, 10]}],
    "dims": {},
    "nodes": [
        {"index": 0, "name": "act", "op": "Relu", "scope": "", "inputs": ["x"], "outputs": ["y"], "fate": "placed"}
        | _ON_CPU
        | {"region": 0, "kernels": ["k0_relu"], "reason": "native is the only backend.", "declined": []}
        | _COST
    ],
    "regions": [{"id": 0, **_ON_CPU, "inputs": ["x"], "outputs": ["y"], **_COST, "crossing_estimate_seconds": 0.0}],
    "kernels": [
        {"name": "k0_relu", "op_pattern": "elementwise", "schedule": "vectorized", "intrinsics": []}
        | {"launches": 1, "bytes": 80, "tasks": 1, **_ON_CPU, **_COST}
    ],
    "copies": [],
    "summary": {
        "offload": 0.0,
        "placed": 1,
        "folded": 0,
        "removed": 0,
        "policy": "priority",
        "other_plans_estimate_seconds": {},
        **_COST,
    },
}
_NATIVE = {"name": "native", "package": "tensorkiln", "version": __version__, "available": True, "ops": ["*"]}
_SECRET = {"secret": "whsec_" + "A" * 43 + "="}

OPERATIONS = {
    "submit_job": Example(
        "$URL/v1/jobs -F model=@model.onnx -F target=x86-64-v3",
        _QUEUED,
        {"application/json": {"model": _MODEL, "spec": _SPEC, "labels": {"team": "search"}}},
    ),
    "list_jobs": Example('"$URL/v1/jobs?label=team=search"', {"jobs": [_SUCCEEDED], "next_cursor": None}),
    "get_job": Example(f'"{_JOB}?wait=60"', _SUCCEEDED),
    "cancel_job": Example(
        f"-X POST {_JOB}/cancel", _QUEUED | {"status": "cancelled", "finished_at": "2026-03-02T09:30:01Z"}
    ),
    "delete_job": Example(f"-X DELETE {_JOB}"),
    "get_result": Example(
        f"{_JOB}/result", {"manifest": {"format": 1, "name": "model"}, "placement": _PLACEMENT, "artifacts": _ARTIFACTS}
    ),
    "get_placement": Example(f"{_JOB}/placement", _PLACEMENT),
    "get_logs": Example(
        f"{_JOB}/logs", "2026-03-02T09:30:01Z INFO Stage: lower\n2026-03-02T09:30:03Z INFO Succeeded.\n"
    ),
    "get_artifact": Example(f"--fail -O {_JOB}/artifacts/bundle.tar"),
    "head_artifact": Example(f"--head {_JOB}/artifacts/bundle.tar"),
    "put_file": Example(f"-T model.onnx $URL/v1/files/{_MODEL}", {"sha256": _MODEL, "size": 80925}),
    "head_file": Example(f"--head $URL/v1/files/{_MODEL}"),
    "get_webhook_secret": Example("$URL/v1/webhook-secret", _SECRET),
    "replace_webhook_secret": Example("-X POST $URL/v1/webhook-secret", _SECRET),
    "list_targets": Example(
        "$URL/v1/targets",
        {
            "targets": [
                {
                    "name": "x86-64-v3",
                    "target": _RESOLVED["target"],
                    "keys": ["avx2", "x86", "cpu"],
                    "runs_on": ["w1:7"],
                }
            ],
            "workers": [{"name": "w1:7", "hardware": _HARDWARE}],
        },
    ),
    "list_backends": Example("$URL/v1/backends", {"backends": [_NATIVE], "devices": [], "intrinsics": []}),
    "list_ops": Example(
        "$URL/v1/ops", {"ops": [{"domain": "", "name": "GridSample", "since": 16, "how": "definition"}]}
    ),
    "get_me": Example("$URL/v1/me", {"tenant": "search", "token": "ci", "operator": False}),
    "check_alive": Example("$URL/healthz", {"status": "ok"}),
    "check_ready": Example("$URL/readyz", {"status": "ok"}),
    "get_metrics": Example("$URL/metrics", '# TYPE kiln_queue_depth gauge\nkiln_queue_depth{tenant="default"} 0.0\n'),
}
