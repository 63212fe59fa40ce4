"""One library with several x86 levels."""

import json
import re
import shutil
import zlib

import pytest

from compiler.bundle.load import load_model
from compiler.errors import GateFailed, InvalidSpec, VerificationFailed
from compiler.ir.traverse import Rewriter
from compiler.pipeline import compile_model
from compiler.schedule.kernels import lower_region
from compiler.spec import parse_spec
from compiler.target import PRESETS, host_features
from compiler.verify.running import emulation
from tests.bundle.programs import need, on_x86, run
from tests.cross.bundles import all_passed, on_cpu, report
from tests.support.graphs import normal, parse
from tests.support.needs import need_dnnl
from tests.support.networks import classifier, convnet
from tests.support.running import assert_same, bundle, oracle, saved, spec_of
from tests.verify.test_divergence import TEXT, add_pass, erf_for_tanh

pytestmark = on_x86

V2, V3, V4 = "x86-64-v2", "x86-64-v3", "x86-64-v4"
RUNS_HERE = [name for name in (V4, V3, V2) if set(PRESETS[name].attrs.features) <= set(host_features())]


@pytest.fixture(scope="module")
def out():
    model, spec, _ = convnet()
    with bundle(model, **spec, target=[V3, V4, V2], verify={}) as folder:
        yield folder


@pytest.mark.parametrize(("cpu", "level"), [("Nehalem", V2), ("SandyBridge", V2), ("Haswell", V3)])
def test_an_older_cpu_takes_another_level_and_is_right(out, cpu, level):
    printed = on_cpu(cpu, out / "selftest")
    assert f"level {level}\n" in printed
    assert all_passed(out) in printed


def test_this_cpu_takes_the_best_that_it_can_run_or_the_one_that_is_named(out):
    model, _, (feeds, _) = convnet()
    assert run(out / "selftest").startswith(f"level {RUNS_HERE[0]}\n")
    for asked in (None, *RUNS_HERE):
        with load_model(out, level=asked) as library:
            assert library.get_level() == (asked or RUNS_HERE[0])
            assert_same({"y": library.run(None, feeds)[0]}, oracle(model, feeds))


def test_a_level_that_is_not_there_or_cannot_run_is_refused(out):
    with pytest.raises(ValueError, match="no level 'x86-64-v5'"):
        load_model(out, level="x86-64-v5")
    assert "no level 'v3'" in run(out / "selftest", "--level", "v3", status=1)
    assert "This CPU lacks avx, avx2," in on_cpu("Nehalem", out / "selftest", "--level", V3, status=1)
    assert "This CPU lacks popcnt, sse4.1, sse4.2," in on_cpu("core2duo", out / "selftest", status=1)


def test_a_level_checks_its_own_weights(out, tmp_path):
    weights = shutil.copytree(out, tmp_path / "copy") / "weights.bin"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\7")  # The lowest level's section is the last.
    with pytest.raises(RuntimeError, match=r"section 'cpu\.2' does not match its checksum"):
        load_model(weights.parent, level=V2)
    assert "passed" in on_cpu("Haswell", weights.parent / "selftest")


def test_each_level_has_its_own_placement_which_names_the_kernels_that_run(out, tmp_path):
    manifest = report(out, "manifest")
    levels = {level["name"]: level for level in manifest["levels"]}
    assert list(levels) == [V4, V3, V2]
    assert levels[V4]["placement"] == "placement.json"
    assert manifest["requires"]["cpu_features"] == list(PRESETS[V2].attrs.features)
    assert manifest["memory"]["total_bytes"] == max(level["memory"]["total_bytes"] for level in levels.values())
    for name, widest in {V4: "avx512", V3: "avx2", V2: "cpu"}.items():
        text = (out / levels[name]["placement"]).read_bytes()
        placement = json.loads(text)
        keys = {intrinsic.split(".")[0] for kernel in placement["kernels"] for intrinsic in kernel["intrinsics"]}
        assert placement["level"] == name
        assert widest in keys <= set(PRESETS[name].keys)
        if name in RUNS_HERE:
            run(out / "selftest", "--level", name, "--profile", tmp_path / "profile.json")
            profile = report(tmp_path, "profile")
            assert {each["name"] for each in profile["kernels"]} == {each["name"] for each in placement["kernels"]}
            assert profile["placement_crc32"] == zlib.crc32(text)


def verified_on(level, monkeypatch, **spec):
    monkeypatch.setattr(emulation, "host_features", lambda: PRESETS[level].attrs.features)
    model, sizes, _ = classifier()
    with bundle(model, **sizes, **spec, verify={}) as folder:
        return report(folder, "verification")


def test_each_level_is_verified_where_it_can_run(monkeypatch):
    need("qemu-x86_64")
    found = verified_on(V2, monkeypatch, target=[V2, V3, V4])
    assert [(level["name"], level["status"], level["how"]) for level in found["levels"]] == [
        (V4, "not_run", None),
        (V3, "passed", "emulated"),
        (V2, "passed", "native"),
    ]
    assert found["status"] == "not_run"
    assert found["reason"].startswith(f"Level {V4}: ")
    with pytest.raises(GateFailed, match="verified under qemu-x86_64"):
        verified_on(V2, monkeypatch, target=[V2, V3], require={"verified": "native"})


def test_a_fault_in_only_the_lower_level_is_caught(monkeypatch, tmp_path):
    def plant(segment):
        return segment.of([stage.rewritten(Rewriter(erf_for_tanh)) for stage in segment.stages])

    def planted(region, target, *rest, **options):
        with monkeypatch.context() as patch:
            if "avx2" not in target.keys:
                add_pass(patch, plant)
            return lower_region(region, target, *rest, **options)

    monkeypatch.setattr("compiler.backends.native.lower_region", planted)
    model = parse(TEXT, w=normal(20, 20) / 4, b=normal(20))
    with saved(model) as path, pytest.raises(VerificationFailed, match=f"Level {V2}: Case") as raised:
        compile_model(path, spec_of(target=[V2, V3], dims={"rows": 3}), tmp_path)
    assert raised.value.data["node"]["name"] == "bend"
    assert [level["status"] for level in report(tmp_path, "verification")["levels"]] == ["passed", "failed"]


def test_levels_share_an_external_backend():
    need_dnnl()
    model, spec, (feeds, _) = convnet()
    with bundle(model, **spec, target=[V2, V3], backends=["dnnl"]) as folder:
        assert report(folder, f"placement.{V2}")["summary"]["offload"] > 0.5
        for level in {V2, V3}.intersection(RUNS_HERE):
            with load_model(folder, level=level) as library:
                assert_same({"y": library.run(None, feeds)[0]}, oracle(model, feeds))


def test_levels_can_be_spelt_in_several_ways():
    spec = parse_spec({"target": [V4, V2]})
    assert spec.host.levels == (PRESETS[V2], PRESETS[V4])
    for same in ("X86-64-V2, x86-64-v4", [{"preset": V2}, PRESETS[V4].describe()], spec.target):
        assert parse_spec({"target": same}) == spec
    assert parse_spec({"target": [V3]}) == parse_spec({"target": V3})


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ([], "lists 0 levels"),
        ([V2, V2], "x86-64-v2 twice"),
        ([V2, "aarch64"], "Compile for aarch64 separately"),
        ([V2, f"{V3}-musl"], "one libc"),
        (["x86-64-v3-vnni", V4], "Also list a level that is below both"),
        ([V2, 3], "not 3"),
        ([V2, [V3]], "a preset's name or an object"),
        ({"preset": V2, "higher_levels": V3}, "must be a list"),
        (f"{V2},", "There is no target ''"),
    ],
)
def test_a_bad_list_of_levels_says_why(target, words):
    with pytest.raises(InvalidSpec, match=re.escape(words)):
        parse_spec({"target": target})
