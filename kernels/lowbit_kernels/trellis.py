"""The EXL3 layout of trellis codes, in plain torch.

A matrix Q [inputs, outputs] is cut into tiles of 16 x 16. Each tile is a ring of 256 x `bits` bits, stored as int16 in
`trellis` [inputs / 16, outputs / 16, 16 x bits]. The *state* of position p is the 16 bits that end just before bit
floor((p + 1) x bits), and a code book turns it into the weight. A layer's weights are diag(suh) H Q H diag(svh),
where H is made of Hadamard matrices of 128.
"""

import functools

import torch
from torch import Tensor

BOOKS = ("mul1", "mcg", "3inst")
RATES = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)
BLOCK = 128  # the side of a Hadamard matrix, to whose multiples a layer is padded
TILE, POSITIONS = 16, 256  # a tile's side, and its weights
STATES = 1 << 16

# MUL1's values are these two float16 numbers away from the sums of its bytes: (1024 + sum) x step + start.
MUL1_STEP, MUL1_START = 887 / 131072, -10.3828125


def rate(trellis: Tensor) -> float:
    """The bits for each weight, which only the shape tells."""
    if trellis.dtype != torch.int16 or trellis.ndim != 3 or trellis.shape[2] / 16 not in RATES:
        raise ValueError(
            f"a trellis is int16 [inputs / 16, outputs / 16, 16 x bits], with bits in {RATES}, "
            f"not {trellis.dtype} {[*trellis.shape]}"
        )
    return trellis.shape[2] / 16


def check_book(book: str) -> None:
    if book not in BOOKS:
        raise ValueError(f"the code book is one of {BOOKS}, not {book!r}")


def byte_sums(device: torch.device) -> Tensor:
    """What MUL1 makes of each state, from 0 to 1020."""
    product = torch.arange(STATES, device=device) * 0x83DCD12D
    return torch.stack([product >> shift & 255 for shift in (0, 8, 16, 24)]).sum(0)


@functools.cache
def code_book(book: str, device: torch.device) -> Tensor:
    """The float16 value of each state."""
    check_book(book)
    if book == "mul1":
        return ((1024 + byte_sums(device)) * MUL1_STEP + MUL1_START).half()
    states = torch.arange(STATES, device=device)
    mixed = states * 0xCBAC1FED if book == "mcg" else states * 89226354 + 64248484
    low, high = ((mixed >> shift & 0x8FFF ^ 0x3B60).short().view(torch.float16) for shift in (0, 16))
    return low + high


def swap_pairs(words: Tensor) -> Tensor:
    """A ring is stored in 32-bit words, highest bit first. This turns its int16 into the ring's order, and back."""
    return torch.unflatten(words, -1, (-1, 2)).flip(-1).flatten(-2)


def _ends(bits: float, device: torch.device) -> Tensor:
    return torch.arange(1, POSITIONS + 1, dtype=torch.int32, device=device) * int(2 * bits) // 2


def unpack(trellis: Tensor) -> Tensor:
    """The states, as int32 [inputs / 16, outputs / 16, 256]."""
    last = _ends(rate(trellis), trellis.device) - 1
    words = swap_pairs(trellis).int() & 0xFFFF
    windows = words.roll(1, -1) << 16 | words
    return windows[..., last // 16] >> 15 - last % 16 & 0xFFFF


def pack(states: Tensor, bits: float) -> Tensor:
    """The inverse of `unpack`, for states that form rings: each is the one before it, with new bits shifted in."""
    if bits not in RATES:
        raise ValueError(f"a trellis has one of {RATES} bits for each weight, not {bits}")
    ends = _ends(bits, states.device)
    word_ends = torch.arange(1, int(16 * bits) + 1, dtype=torch.int32, device=states.device) * 16
    after = torch.searchsorted(ends, word_ends)  # this state and the one before it cover the word between them
    words = states[..., after] >> ends[after] - word_ends | states[..., after - 1] << word_ends - ends[after - 1]
    return swap_pairs(words.short())


def to_tiles(matrix: Tensor) -> Tensor:
    """[inputs, outputs] -> [inputs / 16, outputs / 16, 256], in the order of a ring's positions."""
    k, n = matrix.shape
    return matrix.reshape(k // 16, 2, 4, 2, n // 16, 2, 8).permute(0, 4, 6, 2, 5, 1, 3).flatten(2)


def from_tiles(tiles: Tensor) -> Tensor:
    """The inverse of `to_tiles`."""
    return torch.unflatten(tiles, 2, (8, 4, 2, 2, 2)).permute(0, 5, 3, 6, 1, 4, 2).flatten(4).flatten(0, 3)


def values(trellis: Tensor, book: str = "mul1") -> Tensor:
    """Q, as float16 [inputs, outputs]."""
    return from_tiles(code_book(book, trellis.device)[unpack(trellis)])


def hadamard(x: Tensor) -> Tensor:
    """x H, along the last dimension. H is orthogonal, and its own inverse."""
    two = x.new_tensor([[1, 1], [1, -1]])
    matrix: Tensor = functools.reduce(torch.kron, [two] * 7) * BLOCK**-0.5
    return (x.reshape(-1, BLOCK) @ matrix).view(x.shape)


def decode(trellis: Tensor, suh: Tensor, svh: Tensor, book: str = "mul1") -> Tensor:
    """A layer's weights, as float32 [outputs, inputs] with their padding."""
    return hadamard((hadamard(values(trellis, book).float()) * svh).t()) * suh
