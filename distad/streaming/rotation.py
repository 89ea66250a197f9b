"""The names that log rotation and compression give to a file."""

import re
from pathlib import PurePath

from distad.io.streams import COMPRESSIONS

# A rotation index or a date, such as `1`, `20270108` or `2027-01-08T10`.
_SEQUENCE = r"\d[\d._:T-]*"
_AFTER_EXTENSION = re.compile(rf"(.+\.[A-Za-z]+)[._-]{_SEQUENCE}")
_BEFORE_EXTENSION = re.compile(rf"(?=[._-]{_SEQUENCE}?(\.[A-Za-z]\w*)?$)")
# A longer sequence is a date or a timestamp.
_MAX_INDEX_DIGITS = 4


def get_compression(source: str) -> str:
    """The suffix that names the compression, or "" for an uncompressed file."""
    suffix = PurePath(source).suffix.lower()
    return suffix if suffix in COMPRESSIONS else ""


def strip_compression(source: str) -> str:
    return source[: len(source) - len(get_compression(source))]


def get_rotation_base(source: str) -> str | None:
    """The base name if `source` can only be a rotated file.

    >>> [get_rotation_base(name) for name in ("log.csv.2.gz", "log.csv-20270108", "log-2.csv")]
    ['log.csv', 'log.csv', None]
    """
    match = _AFTER_EXTENSION.fullmatch(strip_compression(source))
    return match and match[1]


def list_base_names(source: str) -> set[str]:
    """Every name of which `source` could be a rotated or compressed version.

    >>> sorted(list_base_names("cpu-1-20270108.csv.gz"))
    ['cpu-1-20270108', 'cpu-1-20270108.csv', 'cpu-1.csv', 'cpu.csv']
    """
    name = strip_compression(source)
    numbered = {name[: x.start()] + (x[1] or "") for x in _BEFORE_EXTENSION.finditer(name)}
    return {name, name.removesuffix(PurePath(name).suffix), *numbered}


def get_name_template(source: str) -> str:
    """A string that is equal for all files that one rotation scheme produces."""
    return re.sub(r"\d+", "#", strip_compression(source))


def get_rotation_order(source: str, base: str) -> tuple[int, ...]:
    """A sort key that puts older rotations of `base` first: high indices, or early dates."""
    numbers = re.findall(r"\d+", strip_compression(source))[len(re.findall(r"\d+", base)) :]
    if len(numbers) == 1 and len(numbers[0]) <= _MAX_INDEX_DIGITS:
        return (-int(numbers[0]),)
    return tuple(map(int, numbers))
