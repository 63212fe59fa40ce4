"""What the installed compiler offers. A process of its own finds that out, so that the API never loads the compiler."""

import subprocess
import sys
from functools import cache

from pydantic import BaseModel

from compiler.spec import OperatorReport

_SECONDS = 120


class Catalogue(BaseModel):
    ops: list[OperatorReport]


@cache
def catalogue() -> Catalogue:
    command = [sys.executable, "-P", "-m", __name__]
    return Catalogue.model_validate_json(subprocess.check_output(command, timeout=_SECONDS))


if __name__ == "__main__":
    from compiler import ops

    print(Catalogue(ops=ops.catalogue()).model_dump_json())
