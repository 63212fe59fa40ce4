"""A model that is not ONNX gets the command that exports it. The samples begin as the files of each tool do."""

import io
import json
import shlex
import zipfile

import onnx
import pytest

from compiler.errors import InvalidModel
from compiler.frontend import import_model
from compiler.frontend.other_formats import refuse_other_format
from tests.app.placements import run
from tests.support.graphs import parse
from tests.support.running import spec_of


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, bytes(100_000))
    return content.getvalue()


SAVED_MODEL = b"\x08\x01\x12\xb9\x5d\x0a\xa4\x08\x12\x9b\x07\x0a\x5e\x0a\x10AssignVariableOp"
SAMPLES = {
    "pt2": (zipped("m/data/weights/weight_0", "m/models/model.json", "m/archive_format"), "torch.export.load"),
    "torchscript": (zipped("m/data.pkl", "m/code/__torch__.py", "m/constants.pkl"), "torch.jit.load"),
    "checkpoint": (zipped("m/data.pkl", "m/data/0"), "torch.onnx.export(module.eval()"),
    "old checkpoint": (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "torch.onnx.export(module.eval()"),
    "keras": (zipped("metadata.json", "config.json", "model.weights.h5"), "keras.saving.load_model"),
    "h5": (b"\x89HDF\r\n\x1a\n", "keras.saving.load_model"),
    "saved model": (SAVED_MODEL, "tf2onnx.convert --saved-model"),
    "frozen": (b"\x0a\x32\x0a\x05input\x12\x0bPlaceholder", "tf2onnx.convert --graphdef"),
    "tflite": (b"\x1c\x00\x00\x00TFL3", "tf2onnx.convert --tflite"),
    "safetensors": (b'\x08\x01\x00\x00\x00\x00\x00\x00{"a":', "optimum-cli export onnx --model checkpoint --task"),
    "gguf": (b"GGUF\x03\x00\x00\x00", "optimum-cli export onnx"),
    "ort": (b"\x14\x00\x00\x00ORTM", "the .onnx file that it came from"),
}


@pytest.mark.parametrize(("content", "advice"), SAMPLES.values(), ids=SAMPLES)
def test_an_upload_is_known_by_its_content_and_its_place_is_not_told(content, advice, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InvalidModel, match="only ONNX can be compiled") as caught:
        import_model(path, spec_of())
    assert advice in caught.value.detail
    assert str(tmp_path) not in caught.value.detail


def test_an_onnx_model_is_never_taken_for_another_format(tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.producer_name, model.doc_string = "TFL3", "m/archive_format"
    onnx.save(model, path := tmp_path / "model.pt2", "protobuf")
    assert path.read_bytes()[4:8] == b"TFL3"
    refuse_other_format(path)


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """What `kiln compile` says of a path, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda path, status=1: json.loads(run("compile", "--out", "out", "--json", "--", path, status=status))[
        "detail"
    ]


@pytest.mark.parametrize(("name", "word"), [("it's $(mine) {file}.pt2",) * 2, ("-x.pt2", "./-x.pt2")])
def test_the_command_names_the_users_file_as_one_word(name, word, refusal, tmp_path):
    (tmp_path / name).write_bytes(SAMPLES["pt2"][0])
    assert shlex.split(refusal(name).splitlines()[-1])[3:] == [word]


def test_folders(refusal, tmp_path):
    for folder, file in [
        ("my tf", "saved_model.pb"),
        ("hf", "config.json"),
        ("done", "config.json"),
        ("done", "m.onnx"),
    ]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / file).touch()
    assert "--saved-model 'my tf' --output" in refusal("my tf")
    assert "optimum-cli export onnx --model hf --task" in refusal("hf")
    assert "Is a directory" in refusal("done", 2)


def test_an_id_on_the_hub_is_told_from_a_mistyped_path(refusal, tmp_path):
    for name in ("Qwen/Qwen2.5-0.5B", "gpt2"):
        assert refusal(name, 2).endswith(f"optimum-cli export onnx --model {name} exported")
    (tmp_path / "models").mkdir()
    for path in ("model.pt2", "gone/model.onnx", "models/bert", "a/b/c"):
        assert refusal(path, 2).endswith("No such file or directory.")
