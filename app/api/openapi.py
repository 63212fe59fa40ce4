"""What FastAPI cannot see of the API: the bodies that routes read by themselves, and an example for each route."""

from typing import Any

from fastapi import FastAPI

from app.api import examples, form
from app.api.order import JobRequest
from compiler.spec import Spec

_REFERENCE = "#/components/schemas/{model}"


def complete(app: FastAPI) -> None:
    """Makes the app's OpenAPI document include the submission's bodies and the examples."""
    inferred = app.openapi

    def openapi() -> dict[str, Any]:
        if app.openapi_schema is None:
            schema = inferred()
            _add_submission(schema)
            _add_examples(schema)
            app.openapi_schema = schema
        return app.openapi_schema

    app.openapi = openapi  # type: ignore[method-assign]  # FastAPI's documented way.


def _add_submission(schema: dict[str, Any]) -> None:
    spec = Spec.model_json_schema(ref_template=_REFERENCE.replace("{model}", "Spec{model}"))
    parts = {f"Spec{name}": part for name, part in spec.pop("$defs").items()}
    order = JobRequest.model_json_schema()
    order["properties"]["spec"] = {"$ref": _REFERENCE.format(model="Spec")}
    schema["components"]["schemas"] |= {**parts, "Spec": spec, "JobRequest": order}
    content = {
        "multipart/form-data": {"schema": form.SCHEMA},
        "application/json": {"schema": {"$ref": _REFERENCE.format(model="JobRequest")}},
    }
    schema["paths"]["/v1/jobs"]["post"]["requestBody"] = {"required": True, "content": content}


def _add_examples(schema: dict[str, Any]) -> None:
    for operation in (each for path in schema["paths"].values() for each in path.values()):
        example = examples.OPERATIONS[operation["operationId"]]
        token = '-H "Authorization: Bearer $KILN_TOKEN" ' if "security" in operation else ""
        operation["description"] += f"\n\n```sh\ncurl {token}{example.curl}\n```"
        for parameter in operation.get("parameters", ()):
            if parameter["name"] in examples.PARAMETERS:
                parameter["example"] = examples.PARAMETERS[parameter["name"]]
        for kind, body in example.bodies.items():
            operation["requestBody"]["content"][kind]["example"] = body
        for status, response in operation["responses"].items():
            answer = {"4XX": examples.REFUSAL, "5XX": examples.FAILURE}.get(status, example.answer)
            for content in response.get("content", {}).values() if answer else ():
                content["example"] = answer
