"""Take one option from each of several lists, for the least total cost within a total size."""

import math
from collections.abc import Sequence

import numpy as np

_MOST_BINS = 1 << 17


def cheapest(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], capacity: int) -> list[int]:
    """The index of each list's option. The smallest ones must fit together.

    It is a dynamic program over bins of size. Sizes are rounded up to whole bins, so the capacity is never passed.
    """
    extras = [[size - min(options) for size in options] for options in sizes]
    room = min(capacity - sum(map(min, sizes)), sum(map(max, extras)) * 2)
    bin_size = max(math.gcd(*(extra for options in extras for extra in options)), math.ceil(room / _MOST_BINS), 1)
    bins = [[math.ceil(extra / bin_size) for extra in options] for options in extras]
    least = np.zeros(room // bin_size + 1)  # the least cost so far, for each number of bins that may be used
    choices = []
    for widths, prices in zip(bins, costs, strict=True):
        totals = np.full((len(widths), len(least)), np.inf)
        for row, width, price in zip(totals, widths, prices, strict=True):
            row[width:] = least[: max(len(least) - width, 0)] + price
        choices.append(totals.argmin(0).astype(np.int8))
        least = totals.min(0)
    left, chosen = len(least) - 1, []
    for widths, choice in zip(bins[::-1], choices[::-1], strict=True):
        chosen.append(int(choice[left]))
        left -= widths[chosen[-1]]
    return chosen[::-1]
