"""What the fork server does ahead of every compile. No plug-in is loaded here, since the server is not confined."""

import onnx

from compiler import pipeline  # noqa: F401
from workers import errors, sandbox  # noqa: F401

onnx.defs.get_all_schemas()  # onnx registers its operators when it is first asked for one.
