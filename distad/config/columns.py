"""The role of each column."""

from dataclasses import dataclass

from distad.config.base import ColumnName, Names, Options, option
from distad.errors import require


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(Options):
    columns: Names | None = option(
        "The features.  [default: all that suit the detector, except ids, times and labels]", "COLS"
    )
    ignore: Names | None = option("Columns that are not features.", "COLS")
    categorical: Names | None = option("Features that are categories, whatever they hold.", "COLS")
    label: ColumnName | None = option("The truth, for metrics: 1 and 0, or two words.", "COL")
    site_column: ColumnName | None = option("Split one table into sites by this column.", "COL")
    time: ColumnName | Names | None = option(
        "The rows' times, in one column or several: for series, incidents, events and a --context "
        "such as `hour`.",
        "COL",
    )
    key: ColumnName | None = option("One series, sequence or entity for each value of this.", "COL")
    context: Names | None = option(
        "Judge rows within these columns, `site`, `hour` or `weekday`.", "COLS"
    )

    def check_roles(self) -> None:
        if isinstance(parts := vars(self)["time"], list | tuple):
            object.__setattr__(self, "time", ",".join(map(str, parts)))
        for role in ("label", "site_column", "time", "key"):
            is_one = isinstance(getattr(self, role), str | int | None)
            require(is_one, f"--{role.replace('_', '-')} names one column")
