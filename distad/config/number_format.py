"""How a column writes its numbers."""

import re
from dataclasses import dataclass

# These patterns are for Arrow's regular expressions.
SPACE = r"[ \xa0\x{2009}\x{202f}]"
_APOSTROPHE = r"['\x{2019}]"


@dataclass(frozen=True)
class NumberFormat:
    """How a column writes its numbers.

    With `decimal` None only plain numbers such as -1234.5 are valid. Otherwise, `thousands` None
    accepts any usual group separator. `symbol` is a currency or percent sign that cells may carry.
    """

    decimal: str | None = None
    thousands: str | None = None
    symbol: str = ""

    @property
    def group_pattern(self) -> str:
        if self.thousands is None:
            return rf"(?:{SPACE}|{_APOSTROPHE}|{'\\.' if self.decimal == ',' else ','})"
        return {" ": SPACE, "'": _APOSTROPHE}.get(self.thousands, re.escape(self.thousands))

    @property
    def pattern(self) -> str:
        group, point = self.group_pattern, re.escape(self.decimal or ".")
        whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}"
        digits = rf"(?:{whole})(?:{point}\d*)?|{point}\d+"
        return rf"(?i)^[-+]?(?:(?:{digits})(?:e[-+]?\d+)?|inf|infinity)$"


PLAIN_NUMBERS = NumberFormat()
