"""What one site contributes to a round, and how the contributions of all sites combine."""

import json
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self


class Operation(StrEnum):
    ADD = "add"  # Little-endian integers, with room for the carries of all sites.
    XOR = "xor"
    DISCLOSE = "disclose"  # JSON, which every site of the roster reads as it is.


@dataclass(frozen=True, eq=False)
class Term:
    """Awaiting it gives the combined `data` of all sites or, to disclose, the data of each.

    `label` names the quantity and its shape, and must be the same at every site. `exchange` plays
    one round for a list of terms.
    """

    label: str
    operation: Operation
    data: bytes
    exchange: Callable[[Sequence[Term]], list[Any]]

    def __await__(self) -> Generator[list[Term], list[Any], Any]:
        reply = None
        while reply is None:  # The driver defers a term until all local work is done.
            (reply,) = yield [self]
        return reply


@dataclass(frozen=True)
class Vector:
    """The masked terms of a round: one integer modulo `256 ** len(added)`, and one bit string.

    Each field of `added` has room for its total, so no carry of the unmasked sum crosses fields.
    """

    added: bytes
    xored: bytes

    @classmethod
    def from_terms(cls, terms: Sequence[Term]) -> Self:
        return cls(*(b"".join(t.data for t in terms if t.operation is o) for o in _MASKED))

    @classmethod
    def from_bytes(cls, data: bytes, added_size: int) -> Self:
        return cls(data[:added_size], data[added_size:])

    def to_bytes(self) -> bytes:
        return self.added + self.xored

    def combine(self, others: Iterable[Vector], subtracted: Iterable[Vector] = ()) -> Vector:
        """The group operation, applied to `others` and to the inverses of `subtracted`."""
        added, xored = _read_integer(self.added), _read_integer(self.xored)
        for sign, vectors in ((1, others), (-1, subtracted)):
            for vector in vectors:
                added += sign * _read_integer(vector.added)
                xored ^= _read_integer(vector.xored)
        added &= (1 << 8 * len(self.added)) - 1
        return Vector(
            added.to_bytes(len(self.added), "little"), xored.to_bytes(len(self.xored), "little")
        )

    def split(self, terms: Sequence[Term]) -> dict[Term, bytes]:
        """The part of this vector that corresponds to each of the masked `terms`."""
        parts = {}
        for operation, data in zip(_MASKED, (self.added, self.xored), strict=True):
            start = 0
            for term in (term for term in terms if term.operation is operation):
                parts[term] = data[start : start + len(term.data)]
                start += len(term.data)
        return parts


_MASKED = Operation.ADD, Operation.XOR


def describe_layout(terms: Sequence[Term]) -> bytes:
    """What two sites must have in common for their terms to be combined."""
    fields = [(t.label, t.operation, len(t.data) * (t.operation in _MASKED)) for t in terms]
    return json.dumps(fields).encode()


def _read_integer(data: bytes) -> int:
    return int.from_bytes(data, "little")
