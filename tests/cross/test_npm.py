"""A bundle for wasm32 as a package for npm."""

import json
import re
import tarfile

from compiler.runtime.model import _DTYPE_CODES
from tests.app import placements
from tests.app.harness import kiln
from tests.bundle.programs import need, run
from tests.support.graphs import parse
from tests.support.running import bundle

NAME = 'x "*/\u2028'


def test_it_is_packed_without_its_samples_installed_and_imported(tmp_path):
    need("npm")
    model = parse("(float[n] x, int64[1] s) => (float[n] y, int64[1] t) { y = Neg(x)  t = Neg(s) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = NAME
    npm = "npm", "--offline", "--no-audit", "--no-update-notifier", "--cache", tmp_path / "cache"
    with bundle(model, target="wasm32", name="Net", state={"s": "t"}) as out:
        assert "package.json" in placements.run("package", out, "--wheel", tmp_path, "--json", status=2)
        assert "only in JavaScript" in kiln("host", out, "--port", 0).stderr
        run(*npm, "pack", out, cwd=tmp_path)

    [archive] = tmp_path.glob("net-model-0.0.0-m*.tgz")  # `net` is a module of node's.
    with tarfile.open(archive) as tar:
        names = {name.removeprefix("package/") for name in tar.getnames()}
    assert names == {"Net.wasm", "manifest.json", "model.d.mts", "model.mjs", "package.json", "weights.bin"}
    (tmp_path / "package.json").write_text("{}")
    run(*npm, "install", archive, cwd=tmp_path)
    script = f"""
        import {{ load, DTYPES }} from "net-model";
        const {{ y }} = (await load()).run({{ {json.dumps(NAME)}: {{ data: Float32Array.of(3), shape: [1] }} }});
        console.log(JSON.stringify([y.data[0], Object.entries(DTYPES).map(([name, it]) => [name, it.Array.name])]));
    """
    y, arrays = json.loads(run("node", "--input-type=module", "-e", script, cwd=tmp_path))
    assert y == -3

    types = (tmp_path / "node_modules/net-model/model.d.mts").read_text(encoding="ascii")
    assert f'interface Inputs {{\n  {json.dumps(NAME)}: Tensor<"float32">; // ["n"]\n}}' in types
    assert 'interface StateOutputs {\n  "t": Tensor<"int64">; // [1]\n}' in types
    declared = dict(re.findall(r"(?m)^  (\w+): (\w+Array);$", types))
    assert declared == dict(arrays) and declared.keys() == _DTYPE_CODES.keys()
