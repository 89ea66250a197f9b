"""How anomalies are found, listed and written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distad.config.base import FilePath, Names, Options, option
from distad.config.incidents import Length, parse_length
from distad.errors import require, require_count

type Parameters = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class DetectionConfig(Options):
    detector: Any = option("See `distad list`.  [default: auto]", "NAME")
    strategy: str | None = option(
        "model-exchange, distributed-knn, data-exchange, centralised or local.  "
        "[default: model-exchange]",
        "NAME",
    )
    sample: int | None = option("Rows to send under data-exchange.", "N")
    set: Parameters | None = option("A parameter of the detector.", "KEY=VALUE")
    seed: int | None = option("The seed for anything random.  [default: 0]", "N")
    top: int | None = option("Flag the N worst rows.", "N")
    contamination: float | None = option("Flag this share of rows.", "Q")
    alpha: float | None = option(
        "The expected share of normal rows flagged, or a test's level.", "A"
    )
    period: Length | None = option("The season's length.  [default: found]", "N|1d")
    joint: Any = option("A point detector for all columns' residuals.", "NAME")
    keep: Names | None = option("Columns to copy to the output, or `all`.", "COLS")
    local: bool = option("Skip the verdicts.", default=True)
    max_listed: int = option("Rows to list.  [default: 100000]", "N", default=100_000)

    def __post_init__(self) -> None:
        require_count("--max-listed", self.max_listed)
        if self.sample is not None:
            require_count("--sample", self.sample)
        if self.seed is not None:
            require_count("--seed", self.seed, minimum=0, maximum=2**32 - 1)
        if self.period is not None:
            object.__setattr__(self, "period", parse_length("--period", self.period, 1))
        require(
            isinstance(self.set, Mapping | None), "set= takes a dict of the detector's parameters"
        )

    def collect_parameters(self, keywords: Parameters) -> dict[str, Any]:
        """The detector's parameters: other `keywords` that are not None, `alpha` and `set`."""
        given = {**keywords, "alpha": self.alpha}
        parameters = {name: value for name, value in given.items() if value is not None}
        parameters |= self.set or {}
        require(
            "alpha" not in parameters or self.top is self.contamination is None,
            "--alpha is a threshold too, so it cannot go with --top or --contamination",
        )
        return parameters


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    out: FilePath | None = option("The directory to write to.", "DIR")
    model: FilePath | None = option("The model file to write.", "FILE")
    overwrite: bool = option("Replace earlier output.", default=False)
    report: bool | None = option("Write report.html, as by default.")
    scores: bool = option("Each site also writes every row's score.", default=False)

    def __post_init__(self) -> None:
        require(self.out is not None or not self.scores, "--scores needs --out")
