"""Find identical rows, so that the tree stores and searches each distinct point once."""

import numpy as np
from numpy.typing import NDArray

from distad.arrays import Floats
from distad.kernels.compiler import kernel

type Positions = NDArray[np.int32]

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio.


def find_first_copies(points: Floats) -> Positions:
    """For each row, the position of the first row with the same bits."""
    table = np.full(1 << (2 * len(points)).bit_length(), -1, np.int32)
    first = np.empty(len(points), np.int32)
    _probe_table(points.view(np.uint64), table, first)
    return first


def group_by_slot(slots: Positions, slot_count: int) -> tuple[Positions, Positions]:
    """`rows[starts[s] : starts[s + 1]]` are the ascending positions at which `slots == s`."""
    starts = np.zeros(slot_count + 1, np.int32)
    rows = np.empty_like(slots)
    _counting_sort(slots, starts, rows)
    return starts, rows


@kernel()
def _probe_table(bits: NDArray[np.uint64], table: Positions, first: Positions) -> None:
    wrap = len(table) - 1
    # Hashing in a pass of its own lets the cache misses of the look-ups overlap.
    for row in range(len(bits)):
        code = np.uint64(0)
        for column in range(bits.shape[1]):
            code ^= bits[row, column]
            code = (code ^ (code >> np.uint64(32))) * _MIXER
        first[row] = np.int64(code >> np.uint64(33)) & wrap
    for row in range(len(bits)):
        index = np.int64(first[row])
        while table[index] >= 0:
            other, column = table[index], 0
            while column < bits.shape[1] and bits[row, column] == bits[other, column]:
                column += 1
            if column == bits.shape[1]:
                break
            index = (index + 1) & wrap
        if table[index] < 0:
            table[index] = row
        first[row] = table[index]


@kernel()
def _counting_sort(slots: Positions, starts: Positions, rows: Positions) -> None:
    for slot in slots:
        starts[slot] += 1
    for slot in range(1, len(starts)):
        starts[slot] += starts[slot - 1]
    for row in range(len(slots) - 1, -1, -1):
        starts[slots[row]] -= 1
        rows[starts[slots[row]]] = row
