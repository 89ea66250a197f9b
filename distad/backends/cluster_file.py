"""A cluster file: Dask's own configuration, and under `distad` the workers to start."""

import ipaddress
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import dask
import yaml
from dask.utils import parse_timedelta

from distad.errors import InputError, require, require_choice, require_count

LOOPBACK = "127.0.0.1"
LAUNCHERS = ("local", "ssh", "slurm")
MAX_WORKERS = 10_000
# A name goes into command lines, which Dask's launchers do not quote.
_SITE_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class WorkerGroup:
    """`options` go to Dask's `Nanny` or `SLURMJob`, and `ssh` to `asyncssh.connect`."""

    site: str | None = None
    count: int = 1
    no_rows: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    ssh: dict[str, Any] = field(default_factory=dict)
    python: str | None = None

    @classmethod
    def parse(cls, entry: Any) -> Self:
        keys = ("site", "count", "no-rows", "options", "ssh", "python")
        entry = _read_section(entry, "a group of workers", keys)
        site, count = entry.get("site"), entry.get("count", 1)
        require(
            site is None or (isinstance(site, str) and _SITE_NAME.fullmatch(site)),
            f"the site name {site!r} must be text of letters, digits, '_', '.' and '-'",
        )
        require_count("count", count, maximum=MAX_WORKERS)
        no_rows = entry.get("no-rows", False)
        require(isinstance(no_rows, bool), "no-rows must be true or false")
        options, ssh = (_read_section(entry.get(key), key) for key in ("options", "ssh"))
        return cls(site, count, no_rows, options, ssh, entry.get("python"))


@dataclass(frozen=True)
class ClusterFile:
    """A running cluster at `address`, or else one to start, with its scheduler in this process."""

    settings: dict[str, Any] = field(default_factory=dict)
    address: str | None = None
    launcher: str = "local"
    scheduler: dict[str, Any] = field(default_factory=dict)
    groups: tuple[WorkerGroup, ...] = ()
    site_timeout: float | None = None

    @classmethod
    def read(cls, file: str | os.PathLike[str]) -> Self:
        path = Path(file).expanduser()
        try:
            cluster = cls._parse_content(yaml.safe_load(path.read_bytes()), path.absolute().parent)
            cluster._check_exposure()
        except yaml.MarkedYAMLError as error:  # Its own message would quote a line, or a key.
            line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(f"--cluster {file}: this is not valid YAML{line}") from None
        except (OSError, ValueError, yaml.YAMLError) as error:
            cause = getattr(error, "flag_message", error)
            raise InputError(f"--cluster {file}: {cause}") from error
        return cluster

    @classmethod
    def _parse_content(cls, content: Any, directory: Path) -> Self:
        settings = _read_section(content, "the file")
        keys = ("launcher", "scheduler", "workers", "site-timeout")
        own = _read_section(settings.pop("distad", None), "distad", keys)
        address, workers = settings.pop("scheduler-address", None), own.get("workers")
        require(
            bool(address) != bool(workers),
            "give either scheduler-address, to join a cluster, or distad.workers, to start one",
        )
        require(isinstance(workers or [], list), "distad.workers must be a list")
        launcher = own.get("launcher", "local")
        require_choice("distad.launcher", launcher, LAUNCHERS)
        groups = tuple(map(WorkerGroup.parse, workers or ()))
        require(
            all(("host" in group.ssh) == (launcher == "ssh") for group in groups),
            "each group of workers has an ssh.host under the ssh launcher, and under no other",
        )
        _resolve_tls_paths(dask.config.get("distributed.comm.tls", {}, settings), directory)
        timeout = own.get("site-timeout")
        return cls(
            settings,
            address and str(address),
            launcher,
            _read_section(own.get("scheduler"), "distad.scheduler"),
            groups,
            None if timeout is None else _parse_seconds(timeout),
        )

    @property
    def sites(self) -> set[str]:
        return {group.site for group in self.groups if group.site}

    @property
    def has_tls(self) -> bool:
        key = "distributed.comm.tls.ca-file"
        return bool(dask.config.get(key, None, self.settings) or dask.config.get(key, None))

    @property
    def is_on_loopback(self) -> bool:
        """Whether only this machine can reach the scheduler that is to be started."""
        return "interface" not in self.scheduler and is_loopback(
            self.scheduler.get("host", LOOPBACK)
        )

    def _check_exposure(self) -> None:
        servers = [self.scheduler, *(group.options for group in self.groups)]
        require(
            all(is_loopback(server.get("dashboard_address", LOOPBACK)) for server in servers),
            "a dashboard has no access control, so its address must be on loopback",
        )
        if self.address:
            is_exposed = not is_loopback(self.address)
            is_encrypted = self.has_tls and self.address.startswith("tls://")
        else:
            hosts = [s[key] for s in servers for key in ("host", "listen_address") if key in s]
            is_exposed = self.launcher != "local" or not all(map(is_loopback, hosts))
            is_exposed |= any("interface" in server for server in servers)
            is_encrypted = self.has_tls
        require(
            is_encrypted or not is_exposed,
            "a cluster that reaches beyond loopback requires TLS: set distributed.comm.tls"
            + (", and a tls:// scheduler-address" if self.address else ""),
        )


def is_loopback(address: Any) -> bool:
    text = str(address)
    try:
        host = urlsplit(text if "://" in text else f"//{text}").hostname or ""
        return "," not in text and (host == "localhost" or ipaddress.ip_address(host).is_loopback)
    except ValueError:
        return False


def _read_section(content: Any, name: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    require(content is None or isinstance(content, Mapping), f"{name} must hold keys and values")
    for key in (content or ()) if keys else ():
        require(key in keys, f"{name} has no key {key!r}; its keys are {', '.join(keys)}")
    return dict(content or {})


def _parse_seconds(duration: Any) -> float:
    try:
        seconds = float(parse_timedelta(str(duration)))
    except KeyError, IndexError, ValueError:
        raise InputError("distad.site-timeout must be a time such as 90s or 5m") from None
    require(0 < seconds < math.inf, "distad.site-timeout must be above 0")
    return seconds


def _resolve_tls_paths(tls: Any, directory: Path) -> None:
    """A relative path to a certificate or a key starts from the cluster file's directory."""
    for key, value in _read_section(tls, "distributed.comm.tls").items():
        if isinstance(value, dict):
            _resolve_tls_paths(value, directory)
        elif key in ("ca-file", "ca_file", "cert", "key") and value and "\n" not in str(value):
            tls[key] = str(directory / Path(str(value)).expanduser())
