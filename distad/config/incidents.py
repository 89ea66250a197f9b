"""The rules that group flags into incidents."""

import re
from dataclasses import dataclass

lazy import pandas as pd

from distad.config.base import Options, option
from distad.errors import InputError, require_count

# A number of points, or a duration such as "90min".
type Length = int | str


def parse_duration(duration: str) -> float:
    """In microseconds."""
    spelled = re.sub(r"(?<![a-z])[dw](?![a-z])", lambda unit: unit[0].upper(), duration)
    return pd.Timedelta(spelled) / pd.Timedelta(1, "us")


def parse_length(flag: str, length: Length, minimum: int) -> Length:
    """A whole number counts points. Other text must be a duration."""
    if isinstance(length, str) and length.strip().isdecimal():
        length = int(length)
    if not isinstance(length, str):
        require_count(flag, length, minimum)
        return int(length)
    try:
        is_valid = parse_duration(length) > 0 and length.strip()[-1].isalpha()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{flag} must be a number of points or a duration such as 90min or 2d")
    return length


@dataclass(frozen=True, kw_only=True)
class IncidentRules(Options):
    """A flag joins its series' incident if it follows directly, or within the `cool_down`.

    An incident is raised once it has lasted `min_duration`, unless that day's `budget` is spent.
    """

    min_duration: Length = option("How long an incident must last.", "N|5min", default=1)
    cool_down: Length = option("The gap without flags that ends an incident.", "N|1h", default=0)
    budget: int | None = option("Incidents to raise a day, at most.", "N")

    def __post_init__(self) -> None:
        for name, flag in (("min_duration", "--min-duration"), ("cool_down", "--cool-down")):
            object.__setattr__(self, name, parse_length(flag, getattr(self, name), 0))
        if self.budget is not None:
            require_count("--budget", self.budget)

    @property
    def needs_timestamps(self) -> bool:
        return bool(self.budget) or str in map(type, (self.min_duration, self.cool_down))
