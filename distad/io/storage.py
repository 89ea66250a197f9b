"""Files on a disk or behind a URL: finding them, opening them, and noticing that they changed."""

import glob
import os
import re
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from distad.errors import InputError, require

_URL = re.compile(r"[a-z][a-z0-9+.-]+(://|::)", re.IGNORECASE)
_CHAIN_LINK = re.compile(r"::(?=[a-z][a-z0-9+.-]+://)", re.IGNORECASE)
# A secret may hold a slash. Except on S3, digits between a colon and a slash are a port.
_LOGIN = re.compile(
    r"(?<=://)((?:(?<=s3://)|(?<=s3a://))[^/:@]*:[^@]*|[^/:@]*:(?!\d+/|/).*|[^/]*)@", re.DOTALL
)
_QUERY = re.compile(r"(https?://[^?#]*)[?#].*|\?[\w.-]+=.*", re.DOTALL | re.IGNORECASE)
# Less than is usual, since Parquet is read in scattered pieces.
_READ_AHEAD = 8 << 20
# These cache no listings, and pass unknown options on to a library that refuses them.
_UNCACHED_PROTOCOLS = frozenset({"sftp", "ssh", "zip", "tar"})
_VERSION_FIELDS = (
    "ETag",
    "etag",
    "CRC",
    "mtime",
    "modify",
    "last_modified",
    "Last-Modified",
    "created",
)


class NoMatch(InputError):
    """A path or pattern matches nothing."""


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def without_credentials(path: str) -> str:
    """A path as it may be shown: a URL loses its login and its query."""
    if not is_url(path):
        return path
    return "::".join(_QUERY.sub(r"\1", _LOGIN.sub("", url)) for url in _CHAIN_LINK.split(path))


def is_hidden(name: str) -> bool:
    """Spark and Hive keep their own files under such names, and Excel its lock files."""
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


@dataclass(frozen=True)
class File:
    """`source` is the path as the user would write it, and is safe to show; `path` is not.

    For a URL, `path` is the one that was listed and `key` is this file within its file system.
    """

    source: str
    path: str = field(repr=False)
    key: str = field(repr=False)
    size: int
    version: str

    @property
    def name(self) -> str:
        """A lower-case path that ends as the file's name does, also inside an archive."""
        return (without_credentials(self.key) or self.source).lower()

    @property
    def location(self) -> str:
        """Its path within its file system, with forward slashes."""
        return self.key or Path(self.path).as_posix()

    def check(self) -> None:
        with translate_errors(self.source):
            try:
                is_same = (self.size, self.version) == self._stat_version()
            except FileNotFoundError:
                is_same = False
        require(is_same, f"{self.source} changed while the job was running")

    def open(self) -> pa.NativeFile:
        self.check()
        with translate_errors(self.source):
            if not self.key:
                return pa.OSFile(self.path)
            system, _ = open_file_system(self.path)
            stream = system.open(self.key, "rb", block_size=_READ_AHEAD)
            # An archive is closed when its file system is collected.
            weakref.finalize(stream, _release_file_system, system)
            return pa.PythonFile(stream, "r")

    def _stat_version(self) -> tuple[int, str]:
        if self.key:
            return _get_remote_version(open_file_system(self.path)[0].info(self.key))
        status = Path(self.path).stat()
        return status.st_size, str(status.st_mtime_ns)


def _release_file_system(system: Any) -> None:
    """Being this function's argument keeps a file system alive until it is called."""


@contextmanager
def translate_errors(source: str) -> Iterator[None]:
    """A library's own message may quote a cell or a URL's credentials, so it is left out."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except UnicodeError:
        raise InputError(f"{source} is not text in the given --encoding") from None
    except Exception as error:
        raise InputError(f"{source} cannot be read: {describe_failure(error)}") from None


def describe_failure(error: Exception) -> str:
    number = getattr(error, "errno", None)
    if isinstance(number, int) and number > 0:
        return os.strerror(number)
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return "access is denied; check the credentials at its site"
    return f"it is damaged, cut short or out of reach ({type(error).__name__})"


def find(pattern: str, directory: str | None, endings: tuple[str, ...]) -> list[File]:
    """The files that `pattern` matches, and those with `endings` in matching directories."""
    shown = without_credentials(pattern)
    with translate_errors(shown):
        if is_url(pattern):
            files = _find_remote(pattern, endings)
        else:
            files = _find_local(Path(pattern).expanduser(), Path(directory or Path.cwd()), endings)
        return sorted(set(files), key=lambda file: file.source.split("/"))


def _find_local(pattern: Path, directory: Path, endings: tuple[str, ...]) -> Iterator[File]:
    matches = [str(pattern)]
    if not (directory / pattern).exists():
        matches = glob.glob(str(pattern), root_dir=directory, recursive=True)  # noqa: PTH207
    if not matches:
        raise NoMatch(f"{pattern}: no such file or directory")
    seen: set[Path] = set()

    def visit(source: str, entry: Path | os.DirEntry[str]) -> Iterator[File]:
        if not entry.is_dir():
            with translate_errors(source):
                status = entry.stat()
            require(stat.S_ISREG(status.st_mode), f"{source} is a pipe or device, not a file")
            yield File(source, os.fspath(entry), "", status.st_size, str(status.st_mtime_ns))
        elif (real := Path(entry).resolve()) not in seen:  # A link may lead back here.
            seen.add(real)
            prefix = "" if source == "." else source.rstrip(os.sep) + os.sep
            for inner in sorted(os.scandir(entry), key=os.fspath):
                is_requested = inner.name.lower().endswith(endings) or inner.is_dir()
                if is_requested and not is_hidden(inner.name):
                    yield from visit(prefix + inner.name, inner)

    for match in matches:
        if match == str(pattern) or not _is_stray(Path(match).as_posix(), pattern.as_posix()):
            yield from visit(str(Path(match)), directory / match)


def _is_stray(match: str, pattern: str) -> bool:
    """Whether a wildcard has matched a hidden name that the pattern does not ask for."""
    return sum(map(is_hidden, match.split("/"))) > sum(map(is_hidden, pattern.split("/")))


def _find_remote(url: str, endings: tuple[str, ...]) -> Iterator[File]:
    system, pattern = open_file_system(url)
    whole = without_credentials(url)
    shown, archive = _split_archive(whole)
    fixed = re.split(r"[^/]*[*?[]", pattern)[0]
    shown_fixed = re.split(r"[^/]*[*?[]", shown)[0]
    try:
        matches = {pattern: system.info(pattern)}
        fixed, shown_fixed = pattern.rstrip("/"), shown
    except FileNotFoundError:
        is_pattern = glob.has_magic(shown)
        matches = system.glob(pattern, detail=True) if is_pattern else {}
    if not matches:
        raise NoMatch(f"{whole}: no such file or directory, or no access to it")
    for match, details in matches.items():
        is_directory = details["type"] == "directory"
        for key, info in (
            system.find(match, detail=True) if is_directory else {match: details}
        ).items():
            is_requested = not is_directory or key.lower().endswith(endings)
            if is_requested and not _is_stray(key, pattern):
                source = shown_fixed + key[len(fixed) :] + archive
                yield File(source, url, key, *_get_remote_version(info))


def _split_archive(url: str) -> tuple[str, str]:
    """`zip://a.csv::b.zip` as the URL of the member and `::b.zip`. Other URLs stay whole."""
    if match := re.fullmatch(r"(zip|tar)(?:://(.*?))?(::.*)", url, re.DOTALL):
        return f"{match[1]}://{(match[2] or '').rstrip('/')}", match[3]
    return url.rstrip("/"), ""


def is_directory(file: File, location: str) -> bool:
    """Whether `location` is a directory on the file system of `file`."""
    with translate_errors(file.source):
        return (
            open_file_system(file.path)[0].isdir(location) if file.key else Path(location).is_dir()
        )


def get_url(file: File, location: str) -> tuple[str, dict[str, str]]:
    """`location` on the file system of `file`, and the S3 login of its URL as AWS names it."""
    if not file.key:
        return location, {}
    login = _parse_s3_login(file.path)
    names = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY"}
    url = open_file_system(file.path)[0].unstrip_protocol(location)
    return url, {names[option]: value for option, value in login.items()}


def _parse_s3_login(url: str) -> dict[str, str]:
    if url.startswith(("s3://", "s3a://")) and (login := _LOGIN.search(url)):
        key, _, secret = login[1].partition(":")
        return {"key": unquote(key), "secret": unquote(secret)}
    return {}


def _get_remote_version(info: dict[str, Any]) -> tuple[int, str]:
    version = next((info[name] for name in _VERSION_FIELDS if info.get(name)), "")
    return info.get("size") or 0, str(version)


def open_file_system(url: str) -> tuple[Any, str]:
    import fsspec  # Local files do without it.

    *outer, inner = _CHAIN_LINK.split(url)
    options: dict[str, Any] = {}
    if login := _parse_s3_login(inner):
        options = {inner.partition(":")[0]: login} if outer else {**login}
        url = "::".join([*outer, _LOGIN.sub("", inner)])
    protocols = re.findall(r"(?:^|::)([\w+.-]+)(?=://|::)", without_credentials(url))
    for protocol in protocols:
        try:
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            remedy = "install distad[s3] at its site" if protocol.startswith("s3") else error
            raise InputError(f"{without_credentials(url)} cannot be read: {remedy}") from None
    if _UNCACHED_PROTOCOLS.isdisjoint(protocols[:1]):
        options["use_listings_cache"] = False
    return fsspec.url_to_fs(url, **options)
