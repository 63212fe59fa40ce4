"""The bundle's model.py."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from compiler.bundle.load import load_model
from tests.bundle import toy
from tests.bundle.programs import run

OTHER_TABLE = toy.TABLE + 1


def python(script, *arguments):
    """Runs a script in a new interpreter, in which nothing of the compiler or of ONNX can be imported."""
    prelude = "import sys; sys.modules.update(compiler=None, onnx=None, onnxruntime=None)\n"
    return run(sys.executable, "-I", "-B", "-c", prelude + script, *arguments)


FEEDS = "import numpy as np; feeds = {'ids': np.ones((4, 9), np.int64), 'x': np.ones((4, 9), np.float32)}\n"


@pytest.mark.parametrize("threads", [None, 1, 5])
def test_one_model_serves_every_size(toy_bundle, threads):
    with load_model(toy_bundle, threads) as model:
        for batch, length in [(1, 0), (1, 1), (4, 64), (3, 7), (3, 7)]:
            toy.assert_right(model, toy.feeds(batch, length))


def test_inputs_and_outputs_are_described_as_onnxruntime_describes_them(toy_model):
    session = onnxruntime.InferenceSession(toy.model().SerializeToString())
    for ours, theirs in [
        (toy_model.get_inputs(), session.get_inputs()),
        (toy_model.get_outputs(), session.get_outputs()),
    ]:
        assert [(i.name, i.shape, i.type) for i in ours] == [(i.name, i.shape, i.type) for i in theirs]


def test_outputs_are_chosen_by_name_and_outlive_later_runs(toy_model):
    given = toy.feeds()
    positive, y = toy_model.run(["positive", "y"], given)
    toy_model.run(None, toy.feeds(seed=1))
    toy_model.close()
    np.testing.assert_array_equal(positive, given["x"][given["x"] > 0])
    np.testing.assert_array_equal(y, toy.TABLE[given["ids"]] * given["x"][..., None])


def test_arrays_may_be_strided_misaligned_or_read_only(toy_model):
    given = toy.feeds()
    misaligned = np.frombuffer(b"\0" + given["x"].tobytes(), np.float32, offset=1).reshape(2, 5)
    toy.assert_right(toy_model, {"ids": np.asfortranarray(given["ids"]), "x": misaligned})


GOOD = toy.feeds()


@pytest.mark.parametrize(
    ("names", "feeds", "words"),
    [
        (None, {"ids": GOOD["ids"]}, "Input 'x' is missing"),
        (None, {**GOOD, "z": 1}, "There is no input 'z'"),
        (None, list(GOOD.values()), "must be a dict"),
        (None, {**GOOD, "x": GOOD["x"].astype(float)}, "'x' is float64; it must be float32"),
        (None, {**GOOD, "x": GOOD["x"].astype(">f4")}, "it must be float32"),
        (None, {**GOOD, "x": None}, "'x' is object"),
        (None, {**GOOD, "x": [[1], [1, 2]]}, "'x' is not an array"),
        (None, {**GOOD, "x": GOOD["x"][0]}, r"'x' has shape \[5\]"),
        (None, {**GOOD, "x": GOOD["x"][:1]}, r"must have shape \[2, 5\]"),
        (None, toy.feeds(2, 65), r"'length' is 65; the library was compiled for 0\.\.64"),
        (None, toy.feeds(0, 5), "'batch' is 0"),
        (None, {**GOOD, "ids": GOOD["ids"] + 10}, "Gather 'look_up': an index is out of bounds"),
        (["z"], GOOD, "There is no output 'z'"),
        ([["y"]], GOOD, "There is no output"),
        ("y", GOOD, "must be a list"),
    ],
)
def test_bad_input_is_a_value_error_and_does_no_harm(toy_model, names, feeds, words):
    toy.assert_right(toy_model, GOOD)
    with pytest.raises(ValueError, match=words):
        toy_model.run(names, feeds)
    toy.assert_right(toy_model, GOOD)


@pytest.mark.parametrize("threads", [0, -1, 1025])
def test_a_bad_thread_count_is_a_value_error(toy_bundle, threads):
    with pytest.raises(ValueError, match=f"threads is {threads}"):
        load_model(toy_bundle, threads)


def test_closing_gives_everything_back(toy_bundle):
    def held():
        return len(list(Path("/proc/self/fd").iterdir())), Path("/proc/self/maps").read_text().count("libmodel.so")

    model = load_model(toy_bundle)
    descriptors, mappings = held()
    model.close()
    model.close()
    assert held()[0] < descriptors
    assert held()[1] < mappings
    with pytest.raises(ValueError, match="closed"):
        model.run(None, GOOD)


def test_threads_share_a_model(toy_model):
    def check(seed):
        toy.assert_right(toy_model, toy.feeds(1 + seed % 4, seed % 65, seed))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, range(600)))


def test_a_run_releases_the_gil_and_survives_a_close(tmp_path):
    """The library stops inside its run until Python has answered it, through two pipes."""
    (from_library, says), (hears, to_library) = os.pipe(), os.pipe()
    start = "static void run(kiln_frame *frame) {"
    pause = f'#include <unistd.h>\n{start} write({says}, "!", 1); read({hears}, &(char){{0}}, 1);'
    out = toy.build(tmp_path / "bundle", edit=(start, pause))
    script = f"""
import os, threading; sys.path.insert(0, sys.argv[1]); from model import Model
model = Model()
runs = [threading.Thread(target=lambda: os.write(1, b"%d " % model.run(None, feeds)[0].size)) for _ in range(2)]
for each in runs:
    each.start(); os.read({from_library}, 1)
model.close()
os.write({to_library}, b"!!")"""
    descriptors = from_library, says, hears, to_library
    printed = run(sys.executable, "-c", "import sys; " + FEEDS + script, out, pass_fds=descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    assert printed == "144 144 "


def test_it_works_after_a_fork(toy_bundle):
    script = """
import os, warnings; sys.path.insert(0, sys.argv[1]); from model import Model
warnings.simplefilter("ignore", DeprecationWarning)
model, unused = Model(threads=3), Model(threads=3)
want = model.run(None, feeds)[0]
if os.fork() == 0:
    unused.close()
    print((model.run(None, feeds)[0] == want).all(), len(os.listdir("/proc/self/task")), flush=True)
    model.close()
    os._exit(0)
print(os.wait()[1], (model.run(None, feeds)[0] == want).all())"""
    assert python(FEEDS + script, toy_bundle) == "True 3\n0 True\n"


def test_it_loads_alone_by_its_path_and_as_a_package(toy_bundle):
    script = """
import importlib.util, pathlib
folder = pathlib.Path(sys.argv[1])
spec = importlib.util.spec_from_file_location("anything", folder / "model.py")
alone = importlib.util.module_from_spec(spec); spec.loader.exec_module(alone)
sys.path.insert(0, str(folder.parent)); import bundle
print([model.run(None, feeds)[0].shape for model in (alone.Model(), bundle.Model(), bundle.Model(sys.argv[1]))])"""
    assert python(FEEDS + script, toy_bundle) == f"{[(4, 9, 4)] * 3}\n"


def test_bundles_of_equal_name_coexist(toy_model, tmp_path):
    with load_model(toy.build(tmp_path / "a b 'é'", OTHER_TABLE, ("* x[task]", "* -x[task]"))) as other:
        toy.assert_right(other, GOOD, -OTHER_TABLE)
        toy.assert_right(toy_model, GOOD)


def test_a_replaced_bundle_loads_afresh_and_the_old_one_goes_on(tmp_path):
    old = load_model(toy.build(tmp_path / "bundle"))
    shutil.rmtree(tmp_path / "bundle")
    new = load_model(toy.build(tmp_path / "bundle", edit=("* x[task]", "* -x[task]")))
    toy.assert_right(new, GOOD, -toy.TABLE)
    toy.assert_right(old, GOOD)


def test_a_model_whose_files_were_overwritten_raises(tmp_path):
    old = load_model(toy.build(tmp_path / "bundle"))
    shutil.copytree(toy.build(tmp_path / "next", OTHER_TABLE), tmp_path / "bundle", dirs_exist_ok=True)
    with pytest.raises(RuntimeError, match="overwritten while in use"):
        old.run(None, GOOD)
    toy.assert_right(load_model(tmp_path / "bundle"), GOOD, OTHER_TABLE)


def test_a_manifest_of_another_library_raises(tmp_path):
    path = toy.build(tmp_path / "bundle") / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["outputs"][0]["dtype"] = "uint8"
    path.write_text(json.dumps(manifest))
    with pytest.raises(RuntimeError, match="Replace the bundle as a whole"):
        load_model(path.parent).run(None, GOOD)


def test_a_library_for_another_machine_says_so(tmp_path):
    foreign = "aarch64" if os.uname().machine == "x86_64" else "x86-64-v2"
    with pytest.raises(OSError, match="compiled for this kind of machine"):
        load_model(toy.build(tmp_path / "bundle", target=foreign))
