"""A library with open sizes on another architecture."""

from tests.cross.bundles import report, selftest
from tests.support.graphs import normal, parse
from tests.support.needs import emulator_for
from tests.support.running import bundle


def test_an_open_library_with_a_lent_output_passes_its_selftest_on_aarch64():
    emulator_for("aarch64")
    text = "(float[n, 16] x) => (y, found) { a = MatMul(x, w)  y = Softmax(a)  r = Relu(x)  found = NonZero(r) }"
    with bundle(parse(text, w=normal(16, 24)), target="aarch64", verify=True) as out:
        verification = report(out, "verification")
        assert (verification["status"], verification["how"]) == ("passed", "emulated")
        assert report(out, "manifest")["memory"]["follows_the_run"]
        assert len({case["dims"]["n"] for case in verification["cases"]}) > 2
        assert "passed: {0} of {0} outputs match".format(2 * len(verification["cases"])) in selftest(out)
