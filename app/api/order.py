"""Reads the JSON that submits a job whose files are uploaded already."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from app.api.body import Body
from app.schemas import MAX_LABELS
from app.specs import merge_spec
from compiler.errors import LimitExceeded, did_you_mean
from compiler.spec import Spec, parse_spec
from compiler.spec.text import distinct_keys
from workers.errors import InvalidRequest
from workers.service import Submission

MAX_SPEC_BYTES = 1 << 20
MAX_FILES = 10_000
MAX_JSON_BYTES = 4 << 20
DIGEST = "^[0-9a-fA-F]{64}$"

_Digest = Annotated[str, StringConstraints(pattern=DIGEST, to_lower=True)]
_LabelKey = Annotated[str, StringConstraints(pattern=r"^[\w./-]+$", max_length=64)]
_LabelValue = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f-\x9f]*$", max_length=256)]
Labels = Annotated[dict[_LabelKey, _LabelValue], Field(max_length=MAX_LABELS)]


class JobRequest(BaseModel):
    """Each file is the SHA-256 under which it was PUT to /v1/files."""

    model_config = ConfigDict(extra="forbid")

    model: _Digest = Field(description="The ONNX file.")
    spec: dict[str, Any] = Field(description="The compile spec.")
    data: dict[str, _Digest] = Field({}, description="External data, by its `location`.")
    samples: _Digest | None = Field(None, description="An .npz of inputs to verify on.")
    labels: Labels = Field({}, description="Strings to find the job by.")
    webhook: str | None = Field(None, description="A URL that is told when the job ends.")


def body_of(request: Request) -> Body:
    detail = f"The JSON is over {MAX_JSON_BYTES >> 20} MiB. Files go to PUT /v1/files/SHA256, and only digests here."
    return Body(request, MAX_JSON_BYTES, LimitExceeded(detail))


def parse(text: bytes) -> Submission:
    try:
        order = JobRequest.model_validate(_within_limits(json.loads(text, object_pairs_hook=distinct_keys)))
    except ValidationError as error:
        faults = [{"field": ".".join(map(str, it["loc"])), "message": _message(it)} for it in error.errors()[:100]]
        lines = (f"{fault['field'] or 'The body'}: {fault['message']}" for fault in faults)
        raise InvalidRequest("\n".join(lines), errors=faults) from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not JSON: {error}.") from None
    fields = merge_spec(order.spec, target=None)
    if len(json.dumps(fields, separators=(",", ":"))) > MAX_SPEC_BYTES:
        raise LimitExceeded(f"The spec is over {MAX_SPEC_BYTES >> 20} MiB.")
    data = list(order.data.items())
    return Submission(parse_spec(fields), order.model, data, order.samples, order.labels, order.webhook)


def _within_limits(given: Any) -> Any:
    """Returns `given`, unless an object in it has too many keys. pydantic would validate every item first."""
    for name, part in [("The body", given), *given.items()] if isinstance(given, dict) else ():
        if isinstance(part, dict) and len(part) > MAX_FILES:
            raise InvalidRequest(f"{name[:100]} has over {MAX_FILES} keys.")
    return given


def _message(fault: Any) -> str:
    if fault["type"] == "extra_forbidden":
        return f"Unknown field. {where_it_belongs(fault['loc'][0], JobRequest.model_fields)}"
    return "Input should be a JSON object." if fault["type"] == "model_type" else f"{fault['msg']}."


def where_it_belongs(name: str, known: Iterable[str]) -> str:
    """Returns a hint for the unknown field `name`."""
    return "It belongs inside `spec`." if name in Spec.model_fields else did_you_mean(name, known)
