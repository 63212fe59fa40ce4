"""What the installed compiler offers. A process of its own finds that out, so that the API never loads the compiler."""

import subprocess
import sys
from functools import cache

from pydantic import BaseModel

from compiler.spec import OperatorReport

_SECONDS = 120


class Operators(BaseModel):
    ops: list[OperatorReport]


@cache
def operators() -> Operators:
    command = [sys.executable, "-P", "-m", __name__]
    return Operators.model_validate_json(subprocess.check_output(command, timeout=_SECONDS))


if __name__ == "__main__":
    from compiler import ops

    print(Operators(ops=ops.catalogue()).model_dump_json())
