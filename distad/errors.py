"""The errors that users are meant to read."""

import re

_SWITCHES = {"allow-rows", "header", "overwrite", "scores", "shared-pool"}
# A flag, and its value if what follows is not prose.
_FLAG = re.compile(
    r"(?<![\w'\"/=-])--(?P<name>[a-z]+(?:-[a-z]+)*)(?: (?P<value>"
    r"'[^']*'|\"'\"|[.,](?= |$)|\w+=[^ ]*[^ ,;]|[a-z]*[\d:-][\w:-]*(?:,\d[\d-]*)*"
    r"|(?:dmy|mdy|ymd|space|hour|weekday|month|mahalanobis)\b))?"
)


class InputError(ValueError):
    """Bad usage or bad data. The message names the cause and never quotes a cell.

    It is written with the command's flags, as `flag_message` gives it. `str` names the keywords.
    """

    @property
    def flag_message(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return _FLAG.sub(_spell_keyword, self.flag_message)


def _spell_keyword(flag: re.Match[str]) -> str:
    name, value = flag["name"], flag["value"] or ""
    if name in _SWITCHES or name.startswith("no-"):
        keyword = name.removeprefix("no-").replace("-", "_")
        return f"{keyword}={not name.startswith('no-')} {value}".rstrip()
    if name == "set" and value:
        return value
    keyword = name.replace("-", "_")
    if not value:
        return f"`{keyword}`"
    is_literal = value.isdecimal() or value[0] in "'\""
    return f"{keyword}={value if is_literal else repr(value)}"


class AmbiguousInput(InputError):
    """The data has two readings. An option settles that, so no row is to be skipped for it."""


class TooFewRows(InputError):
    """The rows cannot support the model. For a site's own model, that is no error."""


class SiteError(RuntimeError):
    """A site failed or was lost."""


class SiteLost(SiteError):
    """The `sites` stopped answering for longer than the site timeout."""

    def __init__(self, message: str, sites: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.sites = sites


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> None:
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    require(
        is_whole and value >= minimum,  # type: ignore[operator]
        f"{name} must be a whole number of at least {minimum}, not {value!r}",
    )
    if maximum is not None:
        require(value <= maximum, f"{name} must be at most {maximum:,}, not {value!r}")  # type: ignore[operator]


def require_between(name: str, value: object, low: float, high: float) -> None:
    is_number = hasattr(value, "__float__") and not isinstance(value, bool)
    require(
        is_number and low < value <= high,  # type: ignore[operator]
        f"{name} must be a number above {low:g} and at most {high:g}, not {value!r}",
    )


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def make_printable(text: str) -> str:
    """Users' text without line breaks or terminal control codes."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def shorten_text(text: object, max_length: int = 40) -> str:
    """Users' text on one line of bounded length. Both ends stay, since names differ at either."""
    line = str(text)
    return make_printable(
        line if len(line) <= max_length else f"{line[: max_length - 13]}…{line[-12:]}"
    )
