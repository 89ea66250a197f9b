"""The options of `correlate`."""

from dataclasses import dataclass
from typing import Any

from distad.config.base import Options, option
from distad.errors import require_between


@dataclass(frozen=True, kw_only=True)
class CorrelateConfig(Options):
    method: str = option(
        "simultaneous, network-pca, spread or odd-site.", "NAME", default="simultaneous"
    )
    time: str | None = option("The column of timestamps or numbers.", "COL")
    key: str | None = option("For spread: the column of entities.", "COL")
    every: Any = option("The time bucket: 5min, 1h, or a number.", "WIDTH")
    limit: float | None = option("For spread: the total that a key must reach.", "TOTAL")
    alpha: float = option("The chance of any false event.  [default: 0.05]", "A", default=0.05)
    top: int | None = option("List the N best, significant or not.", "N")

    def __post_init__(self) -> None:
        require_between("--alpha", self.alpha, 0, 0.5)
        if self.limit is not None:
            require_between("--limit", self.limit, 0, 1e300)
