"""When a stream learns, and where `watch` reads and writes."""

from dataclasses import dataclass

from distad.config.base import FilePath, Options, option
from distad.errors import require_choice, require_count

POLICIES = INCREMENTAL, PERIODIC, REACTIVE = ("incremental", "periodic", "reactive")
_DEFAULT_WARM_UP = 250
_MIN_ROWS, _MAX_ROWS = 20, 10_000_000


@dataclass(frozen=True, kw_only=True)
class Schedule(Options):
    """A site's periods start at `warm_up` rows and double up to `every`.

    Under the incremental policy a row's weight falls by e in each `memory` rows a site.
    """

    policy: str = option("incremental (the default), periodic or reactive.", "NAME", INCREMENTAL)
    every: int = option("Rows between merges.  [default: 1000]", "N", default=1000)
    warm_up: int | None = option("Rows before any score.  [default: 250]", "N")
    memory: int = option("Rows to forget over.  [default: 10000]", "N", default=10_000)

    def __post_init__(self) -> None:
        require_choice("--policy", self.policy, POLICIES)
        require_count("--every", self.every, _MIN_ROWS, _MAX_ROWS)
        require_count("--memory", self.memory, _MIN_ROWS)
        if self.warm_up is not None:
            require_count("--warm-up", self.warm_up, _MIN_ROWS, _MAX_ROWS)

    def get_period_length(self, seen: int, min_rows: int) -> int:
        """Of the period that starts there, for a model that needs `min_rows`."""
        if seen:
            return min(seen, self.every)
        return self.warm_up or max(min(_DEFAULT_WARM_UP, self.every), 5 * min_rows)


@dataclass(frozen=True, kw_only=True)
class WatchOptions(Options):
    detector: object = option("[default: surprise for one column, else half-space-trees]", "NAME")
    out: FilePath | None = option("Append alerts here.  [default: stdout]", "FILE")
    once: bool = option("Stop at the end of the files, instead of waiting.", default=False)
    checkpoint: FilePath | None = option("Save progress here, and resume from it.", "FILE")
    limit: float | None = option("Flag the rows that score above this.", "SCORE")
