"""Maxima and frequent keys, found a few bits a round from totals alone."""

import numpy as np

from distad.aggregation.aggregator import Aggregator, encode_flags
from distad.arrays import Floats, Ints, locate
from distad.coroutines import gather
from distad.errors import SiteError

# The entries that one search sends in a round, unless its smallest digit needs more.
_FLAGS_PER_ROUND, _COUNTS_PER_ROUND = 1 << 16, 1 << 14
_SIGN = np.uint64(1 << 63)


async def find_maxima(aggregator: Aggregator, name: str, values: np.ndarray) -> np.ndarray:
    """The elementwise maximum over the sites, of bytes or of floats other than NaN."""
    label = f"{aggregator.scope}{name} {list(values.shape)}"
    aggregator.record("contributed to a search for the maximum of", label, values)
    if values.dtype == np.uint8:
        keys = await _search_maxima(aggregator, name, values.ravel().astype(np.uint64), 8)
        maxima: np.ndarray = keys.astype(np.uint8)
    else:
        maxima = _decode_floats(await _search_maxima(aggregator, name, _encode_floats(values), 64))
    aggregator.record("learned the maximum of", label, maxima)
    return maxima.reshape(values.shape)


async def _search_maxima(
    aggregator: Aggregator, name: str, keys: np.ndarray, bit_count: int
) -> np.ndarray:
    """Each round finds the next digit, among the sites whose key has the digits found so far.

    A site sets a flag for every digit up to its own, so the flags show only the largest digit.
    A search ends early if no such site has further bits, or if only one remains and sends its key.
    """
    maxima, active = np.zeros_like(keys), np.arange(len(keys))
    candidates, is_sole = keys.copy(), np.zeros(len(keys), bool)
    has_early_exit = bit_count > 8
    while bit_count and len(active):
        digit_bits = min(bit_count, _choose_digit_bits(_FLAGS_PER_ROUND, len(active), 3, 11))
        bit_count -= digit_bits
        digits = (candidates >> np.uint64(bit_count)).astype(np.int64) & ((1 << digit_bits) - 1)
        flags = digits[:, None] >= np.arange(1 << digit_bits)
        flags[:, 0] = candidates & np.uint64((1 << bit_count) - 1) != 0  # Digit 0 needs no flag.
        words = encode_flags(flags, np.uint32)
        sole_keys = candidates * is_sole if has_early_exit else candidates[:0]
        totals, sent = await gather(
            aggregator.xor(f"{name}, next digit", words),
            aggregator.xor(f"{name}, sole value", sole_keys),
        )
        sent = sent if has_early_exit else np.zeros_like(candidates)
        largest = np.max((totals != 0) * np.arange(1 << digit_bits), axis=1)
        maxima[active] |= largest.astype(np.uint64) << np.uint64(bit_count)
        maxima[active[sent != 0]] = sent[sent != 0]
        at_largest = np.arange(len(active)), largest
        is_sole = (largest > 0) & (totals[at_largest] == words[at_largest]) & has_early_exit
        is_open = (sent == 0) & (totals[:, 0] != 0)
        candidates = (candidates * (digits == largest))[is_open]
        active, is_sole = active[is_open], is_sole[is_open]
    if np.any(maxima < keys):  # Random words cancel with a probability of 2 ** -32.
        raise SiteError(f"the search for {aggregator.scope}{name} failed; start a new --run")
    return maxima


async def count_frequent_keys(
    aggregator: Aggregator,
    name: str,
    keys: Ints,
    counts: Ints,
    bit_count: int,
    min_count: int,
    max_keys: float = np.inf,
) -> tuple[Ints, Ints, int]:
    """The ascending keys whose `counts` total at least `min_count`, and those totals.

    Only a prefix with that total is extended, so the sites learn a few bits of any other key. The
    search stops once it has over `max_keys` prefixes; the third result is the bits then left.
    """
    prefixes, totals = np.zeros(1, np.int64), np.zeros(1, np.int64)
    while bit_count and 0 < len(prefixes) <= max_keys:
        digit_bits = min(bit_count, _choose_digit_bits(_COUNTS_PER_ROUND, len(prefixes), 4, 8))
        matched, indexes = locate(keys >> bit_count, prefixes)
        keys, counts, bit_count = keys[matched], counts[matched], bit_count - digit_bits
        table = np.zeros((len(prefixes), 1 << digit_bits), np.int64)
        np.add.at(table, (indexes, (keys >> bit_count) & ((1 << digit_bits) - 1)), counts)
        table = await aggregator.add(f"{name}, by prefix", table)
        parents, digits = np.nonzero(table >= min_count)
        prefixes, totals = prefixes[parents] << digit_bits | digits, table[parents, digits]
    return prefixes, totals, bit_count if len(prefixes) else 0


def _choose_digit_bits(budget: int, search_count: int, min_bits: int, max_bits: int) -> int:
    return min(max((budget // search_count).bit_length() - 1, min_bits), max_bits)


def _encode_floats(values: Floats) -> np.ndarray:
    """Keys in the order of `values`, with the same trailing zeros. Minus infinity is 0."""
    values = values.astype(np.float64).ravel()
    magnitudes = np.abs(values).view(np.uint64)
    return np.where(values < 0, _SIGN - magnitudes, _SIGN + magnitudes) * (values > -np.inf)


def _decode_floats(keys: np.ndarray) -> Floats:
    is_negative = keys < _SIGN
    magnitudes = np.where(is_negative, _SIGN - keys, keys - _SIGN).view(np.float64)
    return np.where(keys == 0, -np.inf, np.where(is_negative, -magnitudes, magnitudes))
