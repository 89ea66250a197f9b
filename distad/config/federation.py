"""The federation that a job is one site's part of."""

import os
import re
from dataclasses import dataclass

from distad.config.base import FilePath, Options, option
from distad.errors import require

_RUN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


@dataclass(frozen=True, kw_only=True)
class FederationOptions(Options):
    federation: FilePath | None = option("Run as one site of the federation in this file.", "FILE")
    identity: FilePath | None = option("This site's private key, from `distad keygen`.", "KEY")
    run: str | None = option("A new name for this run, the same at every site.", "NAME")
    federation_log: FilePath | None = option(
        "Where to log what this site sends and learns.  [default: KEY.NAME.log]", "FILE"
    )

    def __post_init__(self) -> None:
        if all(value is None for value in vars(self).values()):
            return
        require(
            self.federation and self.identity and self.run is not None,
            "--federation, --identity and --run must be given together",
        )
        for name in ("federation", "identity", "federation_log"):
            is_path = isinstance(getattr(self, name), str | os.PathLike | None)
            require(is_path, f"--{name.replace('_', '-')} takes the path of a file")
        require(
            isinstance(self.run, str) and _RUN_NAME.fullmatch(self.run),
            "--run takes up to 64 letters, digits, dots, hyphens and underscores, starting with a "
            f"letter or digit, not {self.run!r}",
        )
