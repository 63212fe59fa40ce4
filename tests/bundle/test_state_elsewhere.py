"""State from C and from JavaScript."""

import json
import shutil

import numpy as np
import pytest

from tests.bundle.programs import need, run
from tests.support import decoders
from tests.support.decoders import Reference
from tests.support.running import bundle

STEPS = 70

CLIENT = r"""
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

static kiln_context *context;

/* Returns the likeliest token after this one, or -1 if the run is refused. */
static int64_t step(int64_t token) {
    float logits[96];
    kiln_tensor x = {&token, KILN_INT64, 2, {1, 1}, sizeof token}, y = {.data = logits, .capacity = sizeof logits};
    if (model_run(context, &x, model_INPUT_COUNT, &y, model_OUTPUT_COUNT)) return -1;
    int64_t best = 0;
    for (int i = 0; i < y.shape[2]; i++) best = logits[i] > logits[best] ? i : best;
    return best;
}

int main(int count, char **words) {
    kiln_model *model;
    kiln_context_options options = {sizeof options, 1};
    if (count != 3 || model_load(words[1], NULL, &model) || model_context_create(model, &options, &context)) return 1;
    if (step(9) < 0 || model_reset(context) || model_STATE_COUNT != 2) return 2;
    for (int64_t i = 0, token = 5; i < atoi(words[2]); i++) {
        if (step(96) != -1) return 3;
        printf("%d,", (int)(token = step(token)));
    }
    model_context_free(context);
    model_free(model);
}
"""

SCRIPT = """
const model = await (await import("./model.mjs")).load(), session = model.session();
const after = (runner, token) => {
  const { logits } = runner.run({ input_ids: { data: BigInt64Array.of(BigInt(token)), shape: [1, 1] } });
  return logits.data.indexOf(Math.max(...logits.data));
};
after(model, 9);
model.reset();
const tokens = [[5], [5]];
for (let i = 0; i < STEPS; i++) [model, session].forEach((x, n) => tokens[n].push(after(x, tokens[n].at(-1))));
session.close();
console.log(JSON.stringify(tokens));
"""


@pytest.fixture(scope="module")
def greedy():
    return Reference(decoders.spelled_out()).greedy([5], STEPS)


@pytest.mark.parametrize("dims", [{}, {"past": {"max": 100}, "length": {"min": 1, "max": 4}}], ids=["open", "bounded"])
def test_c_keeps_the_cache_and_valgrind_finds_no_fault(dims, greedy, tmp_path):
    need("gcc", "valgrind")
    with bundle(decoders.spelled_out(), target="x86-64-v2", generate=True, dims=dims) as built:
        out = shutil.copytree(built, tmp_path / "bundle")
    (source := tmp_path / "client.c").write_text(CLIENT)
    run(
        "gcc",
        "-Wall",
        "-Werror",
        "-I",
        out,
        source,
        out / "libmodel.so",
        f"-Wl,-rpath,{out}",
        "-o",
        tmp_path / "client",
    )
    command = "valgrind", "--error-exitcode=9", "--leak-check=full", tmp_path / "client", out / "weights.bin"
    once, often = (run(*command, str(steps)) for steps in (1, STEPS))
    assert ",".join(map(str, greedy)) in often
    allocations = [text.partition("total heap usage: ")[2].split()[0] for text in (once, often)]
    assert (allocations[0] == allocations[1]) == bool(dims), "With every size bounded, a run allocates nothing."


def test_javascript_has_sessions_and_its_selftest_gives_the_state(greedy):
    need("node")
    with bundle(
        decoders.spelled_out(), target="wasm32", generate=True, verify=True, require={"verified": "any"}
    ) as out:
        printed = run("node", "--input-type=module", "-e", SCRIPT.replace("STEPS", str(STEPS)), cwd=out)
        np.testing.assert_array_equal(json.loads(printed), [[5, *greedy]] * 2)
        assert "passed" in run("node", out / "selftest")
