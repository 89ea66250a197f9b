"""The protocol of a series detector that supports streams."""

from typing import Any, Protocol, runtime_checkable

from distad.arrays import Floats, Ints
from distad.detectors.series.base import Fit


@runtime_checkable
class Sequential(Protocol):
    """A state is a dataclass of arrays and numbers, of bounded size. Checkpoints store it."""

    @property
    def limit(self) -> float: ...

    def start(self) -> Any:
        """The initial state."""

    def advance(self, state: Any, values: Floats, times: Ints | None = None) -> Fit:
        """Score and learn finite `values` in order of arrival. This mutates `state`.

        `times` are microseconds on the local clock. The result covers only `values`, does not
        depend on batch boundaries, and is NaN during the warm-up.
        """
