"""Recognises the models that are not ONNX, and gives the command that exports each."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from compiler.errors import InvalidModel

_SNIFFED_BYTES = 1 << 16
_HUB_ID = re.compile(r"\w[\w-]*|\w[\w.-]*/\w[\w.-]*(?<!\.onnx)", re.ASCII)
_LENGTH = rb"[\x80-\xff]*[\x00-\x7f]"  # This is the varint that gives the length of a protobuf field.
_OPTIMUM = "optimum-onnx"
_TF2ONNX = "tensorflow and tf2onnx"


@dataclass(frozen=True)
class _Format:
    """`signature` matches the start of such a file, and `member` the name of one of its members if it is a zip archive.

    In `advice`, `{file}` and `{folder}` stand for the file and its folder. `usual_name` is for an upload, which has
    lost its own name."""

    title: str
    signature: bytes
    usual_name: str
    advice: str
    member: bytes = b""


def _run(packages: str, command: str, first: str = "") -> str:
    return f"{first}With {packages} installed, this exports it:\n    {command}"


_SAVED_MODEL = _run(_TF2ONNX, "python -m tf2onnx.convert --saved-model {folder} --output model.onnx")
_TRANSFORMERS = _run(
    _OPTIMUM,
    "optimum-cli export onnx --model {folder} --task TASK exported",
    "It is exported from the folder with its config.json, for a TASK such as feature-extraction or text-generation. ",
)
_KERAS = _run(
    _TF2ONNX,
    # Keras's own export to ONNX refuses a model that has been loaded but never called.
    """python -c 'import sys, keras; keras.saving.load_model(sys.argv[1], compile=False).export("saved")' {file} && """
    "python -m tf2onnx.convert --saved-model saved --output model.onnx",
)
_CHECKPOINT = (
    "A checkpoint does not hold the model's code, so export the model from the program that builds it:\n"
    '    torch.onnx.export(module.eval(), (example_input,), "model.onnx")'
)
_ZIP = rb"PK\x03\x04"

# No signature can match an ONNX file. That begins with its IR version, and then with a name or the graph.
_FORMATS = (
    _Format(
        "a program that torch.export saved",
        _ZIP,
        "model.pt2",
        _run(
            "torch and onnxscript",
            "python -c 'import sys, torch; "
            """torch.onnx.export(torch.export.load(sys.argv[1]), f="model.onnx")' {file}""",
        ),
        member=rb"/archive_format|serialized_exported_program\.json",
    ),
    _Format(
        "a TorchScript module",
        _ZIP,
        "model.pt",
        _run(
            "torch and onnx",
            "python -c 'import sys, torch; x = torch.zeros(1, 3, 224, 224); "
            """torch.onnx.export(torch.jit.load(sys.argv[1]), (x,), "model.onnx", dynamo=False)' {file}""",
            "In the command below, give x the shape of its input. ",
        ),
        member=rb"/constants\.pkl",
    ),
    _Format("a Keras model", _ZIP, "model.keras", _KERAS, member=rb"model\.weights\.h5"),
    _Format(
        "a PyTorch checkpoint", _ZIP + rb".{26}[^\x00]*/data\.pkl|\x80\x02\x8a\x0a\x6c\xfc", "model.pt", _CHECKPOINT
    ),
    _Format("an HDF5 file, as Keras saves a model", rb"\x89HDF\r\n", "model.h5", _KERAS),
    _Format(
        "a TensorFlow SavedModel", rb"\x08\x01\x12%b\x0a%b[\x0a\x12]" % (_LENGTH, _LENGTH), "saved/model", _SAVED_MODEL
    ),
    _Format(
        "a frozen TensorFlow graph",
        rb"\x0a%b\x0a.{1,256}\x12(\x0bPlaceholder|\x05Const)" % _LENGTH,
        "model.pb",
        _run(
            _TF2ONNX,
            "python -m tf2onnx.convert --graphdef {file} --inputs INPUT:0 --outputs OUTPUT:0 --output model.onnx",
            "INPUT and OUTPUT below stand for the names of its nodes. ",
        ),
    ),
    _Format(
        "a TensorFlow Lite model",
        rb"..\x00\x00TFL3",
        "model.tflite",
        _run(_TF2ONNX, "python -m tf2onnx.convert --tflite {file} --output model.onnx"),
    ),
    _Format("a safetensors file, which holds only weights", rb'....\x00{4}\{"', "checkpoint/model", _TRANSFORMERS),
    _Format(
        "a GGUF file, which holds weights for llama.cpp",
        rb"GGUF",
        "model.gguf",
        _run(
            _OPTIMUM,
            "optimum-cli export onnx --model OWNER/NAME exported",
            "Take the model that it was made from, whose id on the Hugging Face Hub is OWNER/NAME below. ",
        ),
    ),
    _Format(
        "in onnxruntime's own format", rb"..\x00\x00ORTM", "model.ort", "Compile the .onnx file that it came from."
    ),
)


def refuse_other_format(path: Path, *, is_upload: bool = False) -> None:
    """Raises `InvalidModel` if the file or folder is a model in a known format other than ONNX."""
    subject = "The file" if is_upload else repr(str(path))
    if path.is_dir():
        if (path / "saved_model.pb").exists():
            raise _error(subject, "a TensorFlow SavedModel", _SAVED_MODEL, path / "saved_model.pb")
        if (path / "config.json").exists() and not any(path.glob("*.onnx")):
            raise _error(subject, "a Hugging Face checkpoint", _TRANSFORMERS, path / "config.json")
    elif path.is_file() and (found := _format_of(path)):
        raise _error(subject, found.title, found.advice, Path(found.usual_name) if is_upload else path)


def hub_advice(path: Path) -> str | None:
    """Returns advice for a path that does not exist, if it looks like the id of a model on the Hugging Face Hub."""
    if not _HUB_ID.fullmatch(str(path)) or os.path.lexists(path.parts[0]):
        return None
    command = f"optimum-cli export onnx --model {path} exported"  # The pattern admits nothing that a shell expands.
    return _run(_OPTIMUM, command, "If it is the id of a model on the Hugging Face Hub, that must be exported first. ")


def _format_of(path: Path) -> _Format | None:
    with path.open("rb") as file:
        head = file.read(_SNIFFED_BYTES)
        file.seek(max(path.stat().st_size - _SNIFFED_BYTES, 0))
        tail = file.read()  # A zip archive lists its members at its end.
    return next((x for x in _FORMATS if re.match(x.signature, head, re.DOTALL) and re.search(x.member, tail)), None)


def _error(subject: str, title: str, advice: str, file: Path) -> InvalidModel:
    filled = advice.format(file=_as_argument(file), folder=_as_argument(file.parent))
    return InvalidModel(f"{subject} is {title}, and only ONNX can be compiled. {filled}")


def _as_argument(path: Path) -> str:
    """Quotes a path for the shell, and keeps a command from taking it for a flag."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
