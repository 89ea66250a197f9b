"""The federation file: the sites, their public keys, and the exchange."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from distad.backends.ledger import COORDINATOR
from distad.config.base import FilePath
from distad.errors import InputError, require, shorten_text
from distad.federation.identity import format_public_key, parse_public_key
from distad.federation.keys import compute_digest
from distad.io.storage import is_url

MAX_SITES = 1000
_DEFAULT_MIN_SITES = 3
_FIELDS = ("exchange", "sites", "min-sites")


class _Loader(yaml.BaseLoader):
    """Reads every scalar as text, so that a site may be named `no`, and refuses repeated keys."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="repeated key", problem_mark=node.start_mark)
        return mapping


@dataclass(frozen=True)
class Roster:
    """`keys` has each site's public key, in the order of the row identities."""

    exchange: str
    keys: dict[str, Ed25519PublicKey]
    min_sites: int

    @classmethod
    def read(cls, path: FilePath) -> Self:
        source = Path(path).expanduser()
        content = _read_yaml(source)
        require(isinstance(content, dict), f"{path} needs the keys `exchange` and `sites`")
        for name in content:
            require(name in _FIELDS, f"{path}: the keys are {', '.join(_FIELDS)}, not {name!r}")
        exchange, sites = content.get("exchange"), content.get("sites")
        require(exchange and isinstance(exchange, str), f"{path}: `exchange` needs a path or URL")
        require(isinstance(sites, dict), f"{path}: `sites` needs a line NAME: PUBLIC-KEY a site")
        keys = {}
        for name, text in sites.items():
            is_valid = name.isprintable() and name not in ("", COORDINATOR)
            require(is_valid, f"{path}: a site cannot be named {name!r}")
            if (key := parse_public_key(text)) is None:
                raise InputError(
                    f"{path}: site {shorten_text(name)!r} needs the public key that "
                    "`distad keygen` printed"
                )
            keys[name] = key
        require(len(set(sites.values())) == len(keys), f"{path}: two sites have the same key")
        require(len(keys) <= MAX_SITES, f"{path}: a federation has at most {MAX_SITES:,} sites")
        min_sites = str(content.get("min-sites", _DEFAULT_MIN_SITES))
        require(min_sites.isdecimal() and int(min_sites) >= 2, f"{path}: `min-sites` is 2 or more")
        require(
            len(keys) >= int(min_sites),
            f"{path} lists {len(keys)} site(s), and needs {min_sites}. Of two sites, each can "
            "subtract its own summary from a total to get the other's; `min-sites: 2` accepts that",
        )
        if not is_url(exchange):
            exchange = str(source.absolute().parent / Path(exchange).expanduser())
        return cls(exchange, keys, int(min_sites))

    def find_site(self, key: Ed25519PublicKey) -> str | None:
        return next((name for name, listed in self.keys.items() if listed == key), None)

    def compute_digest(self) -> str:
        """Of all but the exchange, which each site may reach by a path of its own."""
        sites = [(name, format_public_key(key)) for name, key in self.keys.items()]
        return compute_digest(json.dumps([sites, self.min_sites]).encode()).hex()


def _read_yaml(path: Path) -> Any:
    """The parser's message is left out, since it quotes lines, and a URL may hold credentials."""
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"--federation: {path} cannot be read: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f" from line {mark.line + 1}" if mark else ""
        raise InputError(f"{path} has invalid YAML or a repeated key{location}") from None
