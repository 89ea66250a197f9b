"""Where a job runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distad.config.base import FilePath, Options, option
from distad.errors import require, require_between, require_count

_MAX_TIMEOUT = 7 * 24 * 3600

type SiteNames = str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class PlacementOptions(Options):
    """By default a job runs in threads. `client` is a Dask client, a cluster or an address."""

    workers: int | None = option("Run on N local Dask processes.", "N")
    scheduler: str | None = option("Run on this Dask cluster.", "ADDRESS")
    cluster: FilePath | None = option("Start or join the cluster in this file.", "FILE")
    client: Any = None
    allow_missing: SiteNames | None = option("A site to do without.", "SITE")
    site_timeout: float | None = option(
        "A lost or hung site ends the job within this time.  [default: 60]", "SECONDS"
    )
    shared_pool: bool = option("Let any worker read any site's files.", default=False)
    allow_rows: bool = option("Accept summaries or model files that reveal rows.", default=False)
    partition_bytes: int | None = None

    def __post_init__(self) -> None:
        targets = (self.workers, self.scheduler, self.cluster, self.client)
        require(
            sum(target is not None for target in targets) <= 1,
            "give only one of --workers, --scheduler, --cluster and client=",
        )
        require(
            isinstance(self.cluster, str | os.PathLike | None),
            "cluster= takes the path of a cluster file; pass a running cluster as client=",
        )
        if self.workers is not None:
            require_count("--workers", self.workers)
        if self.partition_bytes is not None:
            require_count("partition_bytes", self.partition_bytes)
        if self.site_timeout is not None:
            require_between("--site-timeout", self.site_timeout, 0, _MAX_TIMEOUT)
