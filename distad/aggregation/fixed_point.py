"""Numbers as fixed-point fields, whose sum over the sites is exact."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from distad.arrays import Floats, Ints
from distad.errors import InputError

# A field holds the sum of up to 2 ** 16 values.
_CARRY_BITS = 16


@dataclass(frozen=True)
class FixedPoint:
    """A field of `byte_count` bytes holds `value * 2 ** fraction_bits` plus `bias`."""

    byte_count: int
    fraction_bits: int = 0

    @property
    def bias(self) -> int:
        return 1 << (8 * self.byte_count - _CARRY_BITS - 1)

    def encode_integers(self, values: Iterable[int], label: str) -> bytes:
        bias, size, fields = self.bias, self.byte_count, []
        for value in values:
            if not -bias <= value < bias:
                raise _create_overflow_error(label)
            fields.append((value + bias).to_bytes(size, "little"))
        return b"".join(fields)

    def decode_integers(self, data: bytes, site_count: int) -> list[int]:
        bias, size = site_count * self.bias, self.byte_count
        fields = (data[start : start + size] for start in range(0, len(data), size))
        return [int.from_bytes(field, "little") - bias for field in fields]

    def encode_floats(self, values: Floats, label: str) -> bytes:
        if not np.isfinite(values).all():
            raise _create_overflow_error(label)
        ratios = map(float.as_integer_ratio, values.ravel().tolist())
        bits = self.fraction_bits
        # Rounding towards zero keeps a negligible negative value from becoming one unit.
        scaled = ((n << bits) // d if n >= 0 else -((-n << bits) // d) for n, d in ratios)
        return self.encode_integers(scaled, label)

    def decode_floats(self, data: bytes, site_count: int, label: str) -> Floats:
        unit = 1 << self.fraction_bits
        try:
            return np.array([total / unit for total in self.decode_integers(data, site_count)])
        except OverflowError:
            raise _create_overflow_error(label) from None


# Every finite float, exactly.
FULL_RANGE = FixedPoint(265, 1074)
# For values of about unit scale: magnitudes up to 1e33, in steps of 3e-39.
UNIT_SCALE = FixedPoint(32, 128)
_COUNTS = FixedPoint(8)
# Every encoding holds smaller magnitudes than these.
MAX_FLOAT, MAX_COUNT = (
    np.float64(UNIT_SCALE.bias >> UNIT_SCALE.fraction_bits),
    np.int64(_COUNTS.bias),
)


def encode_counts(values: np.ndarray, label: str) -> bytes:
    """`_COUNTS.encode_integers`, vectorised."""
    if values.size and not -_COUNTS.bias <= int(values.min()) <= int(values.max()) < _COUNTS.bias:
        raise _create_overflow_error(label)
    return (values.astype(np.int64) + _COUNTS.bias).astype("<u8").tobytes()


def decode_counts(data: bytes, site_count: int) -> Ints:
    return (np.frombuffer(data, "<u8") - np.uint64(site_count * _COUNTS.bias)).view(np.int64)


def _create_overflow_error(label: str) -> InputError:
    return InputError(f"{label} overflows the range of a secure sum; scale down the largest column")
