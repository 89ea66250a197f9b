"""The part of Dask's configuration that a remote worker receives."""

import os
from collections.abc import Callable, Mapping
from typing import Any

# Dask reads a serialised configuration from this environment variable when it is imported.
INHERITED_CONFIG = "DASK_INTERNAL_INHERIT_CONFIG"

_WORKER_KEYS = (
    "array",
    "dataframe",
    "logging",
    "optimization",
    "temporary-directory",
    "tokenize",
    "distributed.admin",
    "distributed.comm",
    "distributed.diagnostics",
    "distributed.logging",
    "distributed.nanny",
    "distributed.p2p",
    "distributed.worker",
)
_COORDINATOR_KEYS = ("distributed.comm.tls.client", "distributed.comm.tls.scheduler")
# Free-form settings, which may hold passwords and tokens.
_SECRET_KEYS = (
    "distributed.nanny.environ",
    "distributed.nanny.pre-spawn-environ",
    "distributed.nanny.preload",
    "distributed.nanny.preload-argv",
    "distributed.worker.preload",
    "distributed.worker.preload-argv",
)


def select_worker_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config` with only the settings that workers read."""
    return _filter_config(config, lambda key, _: _is_worker_key(key))


def remove_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config` without inline keys or certificates, and without free-form settings."""
    return _filter_config(
        config, lambda key, value: not (_is_under(key, _SECRET_KEYS) or is_inline(value))
    )


def select_worker_environment() -> dict[str, str]:
    """`os.environ` without the nested Dask settings (`DASK_A__B`) that workers do not read."""

    def is_excluded(name: str) -> bool:
        is_setting = name.startswith("DASK_") and "__" in name
        key = name.removeprefix("DASK_").lower().replace("__", ".").replace("_", "-")
        return name == INHERITED_CONFIG or (is_setting and not _is_worker_key(key))

    return {name: value for name, value in os.environ.items() if not is_excluded(name)}


def is_inline(value: Any) -> bool:
    """Dask takes a TLS setting with a line break as PEM text, and any other as a path."""
    return isinstance(value, str) and "\n" in value


def _is_worker_key(key: str) -> bool:
    return _is_under(key, _WORKER_KEYS) and not _is_under(key, _COORDINATOR_KEYS)


def _is_under(key: str, prefixes: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def _filter_config(
    config: Mapping[str, Any], predicate: Callable[[str, Any], bool], prefix: str = ""
) -> dict[str, Any]:
    """The leaves for which `predicate(dotted key, value)` is true."""
    selected: dict[str, Any] = {}
    for name, value in config.items():
        key = prefix + str(name).replace("_", "-")
        if isinstance(value, Mapping) and value:
            if section := _filter_config(value, predicate, f"{key}."):
                selected[name] = section
        elif predicate(key, value):
            selected[name] = value
    return selected
