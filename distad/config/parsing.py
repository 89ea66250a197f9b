"""What a user may say about how text is laid out."""

import re
from dataclasses import dataclass

from distad.config.base import Options, option
from distad.config.number_format import NumberFormat
from distad.errors import InputError, require, require_choice

MAX_SKIPPED_LINES = 100_000
DATE_ORDERS = ("dmy", "mdy", "ymd")
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " "}
_LINE_RANGES = re.compile(r"\d{1,9}(-\d{1,9})?|\d{1,9}-\d{1,9}(,\d{1,9}-\d{1,9})+")


@dataclass(frozen=True, kw_only=True)
class ParseOptions(Options):
    """A setting left at None is inferred from the data.

    `skip_rows` is a count of lines from the top, or ranges of line numbers such as "1-2,4-4".
    `header` says whether the first line after those names the columns.
    """

    separator: str | None = option("Between fields.  [default: , ; | or tab]", "CHAR")
    decimal: str | None = option("The decimal mark.  [default: found]", "CHAR")
    thousands: str | None = option("The mark between thousands, or `space`.", "CHAR")
    encoding: str | None = option("Of text files.  [default: utf-8]", "NAME")
    skip_rows: int | str | None = option("Skip the first N lines, or lines A to B.", "N|A-B")
    header: bool | None = option("Whether the first line names the columns.  [default: found]")
    sheet: str | None = option("Of a workbook.  [default: its only table]", "NAME")
    date_order: str | None = option("dmy, mdy or ymd, for dates like 1/2/24.", "ORDER")

    def __post_init__(self) -> None:
        for name in ("separator", "thousands"):
            value = getattr(self, name)
            object.__setattr__(self, name, _SPELLED.get(str(value), value))
        require(
            self.separator is None
            or (
                isinstance(self.separator, str) and re.fullmatch(r"[\x01\t -!#-~]", self.separator)
            ),
            f"--separator must be one ASCII character, tab or space, not {self.separator!r}",
        )
        if self.decimal is not None:
            require_choice("--decimal", self.decimal, (".", ","))
        require(
            self.thousands in (None, ",", ".", "'", "_", " "),
            f"--thousands must be one of , . ' _ or space, not {self.thousands!r}",
        )
        require(self.thousands != self.decimal_mark, "--decimal and --thousands must differ")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError, TypeError, ValueError:
            raise InputError(f"--encoding: there is no encoding {self.encoding!r}") from None
        require(self.header in (None, True, False), "header= takes True, False or None")
        require(isinstance(self.sheet, str | None), "--sheet takes the name of a sheet")
        if self.date_order is not None:
            require_choice("--date-order", self.date_order, DATE_ORDERS)
        self.list_skipped_lines()

    @property
    def decimal_mark(self) -> str:
        return self.decimal or ("," if self.thousands == "." else ".")

    @property
    def number_format(self) -> NumberFormat:
        """The format that the options give, or plain numbers if they give none."""
        is_given = self.decimal or self.thousands
        return NumberFormat(self.decimal_mark if is_given else None, self.thousands)

    def list_skipped_lines(self) -> set[int]:
        """Line numbers, counted from 1."""
        ranges = "0" if self.skip_rows is None else str(self.skip_rows).replace(" ", "")
        usage = "--skip-rows takes a number of lines, or ranges of lines such as 2-2 or 1-3,5-5"
        require(_LINE_RANGES.fullmatch(ranges), usage)
        lines: set[int] = set()
        for part in ranges.split(","):
            first, last = map(int, (part if "-" in part else f"1-{part}").split("-"))
            require("-" not in part or 1 <= first <= last, usage)
            require(last <= MAX_SKIPPED_LINES, f"--skip-rows is at most {MAX_SKIPPED_LINES:,}")
            lines.update(range(first, last + 1))
        return lines


PLAIN = ParseOptions()
