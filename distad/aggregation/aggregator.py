"""The operations across sites from which a summary's `aggregate` method is built."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distad.aggregation import fixed_point
from distad.aggregation.fixed_point import FULL_RANGE, UNIT_SCALE, FixedPoint
from distad.aggregation.terms import Operation, Term
from distad.arrays import Bools
from distad.coroutines import gather
from distad.errors import InputError

# By default, a larger array of floats must be of about unit scale.
_MAX_FULL_RANGE_SIZE = 128


def _discard_entry(verb: str, label: str, value: Any) -> None:
    pass


@dataclass(frozen=True)
class Aggregator:
    """Every site must make the same calls, with arrays of the same shapes.

    `record` receives each contribution and each result, for the log. With `allows_rows`, the
    sites have agreed that totals may describe fewer than five rows. Otherwise a summary that
    withholds such totals adds the reason to `omissions`. `scope` prefixes every label.
    """

    site_count: int
    exchange: Callable[[Sequence[Term]], list[Any]]
    record: Callable[[str, str, Any], None] = _discard_entry
    allows_rows: bool = False
    omissions: set[str] = field(default_factory=set)
    scope: str = ""

    def enter_scope(self, name: str) -> Aggregator:
        return replace(self, scope=f"{self.scope}{name}: ")

    async def combine(self, summary: Any) -> Any:
        """The merged value of every site's `summary`. A tuple holds independent summaries."""
        if isinstance(summary, tuple):
            return tuple(await gather(*map(self.combine, summary)))
        if not hasattr(summary, "aggregate"):
            raise InputError(
                f"{self.scope}{type(summary).__name__} cannot be expressed as sums, since it has "
                "no `aggregate` method, so it cannot be used with --federation"
            )
        return await summary.aggregate(self)

    async def add(self, name: str, values: Any, encoding: FixedPoint | None = None) -> np.ndarray:
        """The sum of an array of integers, or of floats in an `encoding` that suits their scale."""
        values = np.asarray(values)
        label = self._create_label(name, values)
        if values.dtype.kind == "f":
            encoding = encoding or (
                UNIT_SCALE if values.size > _MAX_FULL_RANGE_SIZE else FULL_RANGE
            )
            data = await self._send(label, values, encoding.encode_floats(values, label))
            total: np.ndarray = encoding.decode_floats(data, self.site_count, label)
        else:
            data = await self._send(label, values, fixed_point.encode_counts(values, label))
            total = fixed_point.decode_counts(data, self.site_count)
        self.record("learned the sum of", label, total)
        return total.reshape(values.shape)

    async def add_integers(self, name: str, values: Sequence[int], byte_count: int) -> list[int]:
        """The sums of integers that need fields of `byte_count` bytes."""
        label, encoding = self._create_label(name, np.array(values)), FixedPoint(byte_count)
        data = await self._send(label, values, encoding.encode_integers(values, label))
        totals = encoding.decode_integers(data, self.site_count)
        self.record("learned the sum of", label, totals)
        return totals

    async def xor(self, name: str, words: np.ndarray) -> np.ndarray:
        """The exclusive or of arrays of unsigned integers. The caller records their meaning."""
        stored = words.astype(words.dtype.newbyteorder("<"), copy=False)
        label = self._create_label(name, words)
        data = await Term(label, Operation.XOR, stored.tobytes(), self.exchange)
        return np.frombuffer(data, stored.dtype).astype(words.dtype).reshape(words.shape)

    async def find_any(self, name: str, flags: Any) -> Bools:
        """The logical or of an array of flags. It does not show how many sites set one."""
        flags = np.asarray(flags, bool)
        label = self._create_label(name, flags)
        self.record("contributed", label, flags)
        is_set = await self.xor(name, encode_flags(flags, np.uint64)) != 0
        self.record("learned whether any site set", label, is_set)
        return is_set

    async def disclose(self, name: str, value: Any) -> list[Any]:
        """Every site's `value`, which is JSON, in the order of the roster. This hides nothing."""
        label = self.scope + name
        self.record("disclosed", label, value)
        texts = await Term(label, Operation.DISCLOSE, json.dumps(value).encode(), self.exchange)
        values = [json.loads(text) for text in texts]
        self.record("learned each site's", label, values)
        return values

    def _create_label(self, name: str, values: np.ndarray) -> str:
        return f"{self.scope}{name} {list(values.shape)}"

    def _send(self, label: str, values: Any, data: bytes) -> Term:
        self.record("contributed", label, values)
        return Term(label, Operation.ADD, data, self.exchange)


def encode_flags(flags: Bools, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """A uniformly random word for each flag that is set, and zero for the others."""
    random_bytes = secrets.token_bytes(flags.size * np.dtype(dtype).itemsize)
    return np.frombuffer(random_bytes, dtype).reshape(flags.shape) * flags
