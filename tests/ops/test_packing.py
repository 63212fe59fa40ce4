import numpy as np

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_refused
from tests.support.quantised import codes


def packed(row, radix, digits, dtype):
    """By one integer that holds the whole stream."""
    width, word = (radix**digits - 1).bit_length(), np.iinfo(dtype).bits
    stream = sum(int(code) * radix ** (n % digits) << n // digits * width for n, code in enumerate(row))
    return np.array([stream >> at & (1 << word) - 1 for at in range(0, -(-len(row) // digits) * width, word)], dtype)


def test_codes_go_into_words_and_come_back():
    cases = Cases(29)
    for number, (radix, digits) in enumerate([(2, 1), (8, 1), (32, 1), (256, 1), (3, 5), (5, 3), (3, 39), (256, 7)]):
        options = {"bits": radix.bit_length() - 1} if digits == 1 else {"radix": radix, "group_size": digits}
        x, axis = (codes(np.uint16, 43, 41) % radix).astype(np.uint8), number % 2
        dtype, code = (np.uint32, 12) if number % 3 else (np.uint8, 2)
        words = np.apply_along_axis(packed, axis, x, radix, digits, dtype)
        cases.expect(words, "Pack", [x], axis=axis, output_type=code, **options)
        cases.expect(x, "Unpack", [words], np.int64(x.shape[axis]), axis=axis, **options)
    cases.expect(np.uint8([7, 7]), "Unpack", [np.uint8([255])], np.int64(2), bits=3)
    cases.expect(np.zeros((2, 0), np.uint8), "Pack", [np.zeros((2, 0), np.uint8)], bits=3)
    cases.check()


def test_refusals():
    x = [np.uint8([1, 2, 3])]
    assert_refused(InvalidModel, "either bits", "Pack", x, opset=29, bits=2, radix=3)
    assert_refused(InvalidModel, "must fit in 1..63 bits", "Pack", x, opset=29, radix=3, group_size=40)
    assert_refused(InvalidModel, "those of 9 codes .* are 3 and 4", "Unpack", x, np.int64(9), opset=29, bits=3)
