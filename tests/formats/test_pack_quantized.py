import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from hypothesis import given
from hypothesis import strategies as st

from lowbit.formats.pack_quantized import pack_rows, unpack_rows


@st.composite
def matrices(draw):
    bits, rows, columns = draw(st.integers(2, 8)), draw(st.integers(1, 5)), draw(st.integers(1, 100))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    half = 1 << bits - 1
    return bits, torch.randint(-half, half, (rows, columns), dtype=torch.int8, generator=generator)


@pytest.mark.parametrize(("bits", "first", "expected"), [(4, -8, "10325476"), (3, -4, "88c6fa00")])
def test_known_words(bits, first, expected):
    assert pack_rows(torch.arange(first, first + 8, dtype=torch.int8)[None], bits).numpy().tobytes().hex() == expected


@given(matrices())
def test_a_row_is_one_little_endian_number(case):
    bits, codes = case
    for row, words in zip(codes.tolist(), pack_rows(codes, bits), strict=True):
        expected = sum(code + (1 << bits - 1) << i * bits for i, code in enumerate(row))
        assert int.from_bytes(words.numpy().tobytes(), "little") == expected


@given(matrices())
def test_both_decoders_invert_the_packer(case):
    bits, codes = case
    packed = pack_rows(codes, bits)
    assert torch.equal(unpack_rows(packed, bits, codes.shape[1]), codes)
    assert torch.equal(unpack_from_int32(packed, bits, codes.shape), codes)
