"""bfloat16 and the 8-bit floats on a device, which casts them by the same C as a CPU."""

from tests.support.narrow_floats import assert_casts_round_rightly


def test_casts_of_every_value_and_around_every_tie(device):
    assert_casts_round_rightly(**device)
