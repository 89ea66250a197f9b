"""Each site's trimmed mean and standard deviation of each column."""

from typing import NamedTuple

import numpy as np

from distad.arrays import Floats
from distad.io.rows import MAX_VALUE, Rows
from distad.sites import Sites
from distad.summaries.moments import Moments

_TRIM_PASSES = 3
_TRIM_SIGMAS = 5.0


class Profiles(NamedTuple):
    """Each array has shape (sites, columns). `counts` include the trimmed values."""

    counts: Floats
    means: Floats
    stds: Floats


async def compute_profiles(rows: Sites) -> Profiles:
    """Outlying rows are trimmed, so that a few of them do not make their site an outlier."""
    counts, means, stds = _stack_moments(
        await rows.reduce_by_site(_compute_trimmed_moments, (0.0, MAX_VALUE))
    )
    indices = {name: index for index, name in enumerate(rows.names)}
    for _ in range(_TRIM_PASSES):
        bounds = [
            (means[indices[p.site]], _TRIM_SIGMAS * stds[indices[p.site]]) for p in rows.partitions
        ]
        _, trimmed_means, trimmed_stds = _stack_moments(
            await rows.address(_compute_trimmed_moments, bounds).reduce_by_site()
        )
        # Trimming is skipped where it leaves a constant, as in a sparse indicator column.
        varies = trimmed_stds > 0
        means = np.where(varies, trimmed_means, means)
        stds = np.where(varies, trimmed_stds, stds)
    return Profiles(counts, means, stds)


def _compute_trimmed_moments(rows: Rows, bounds: tuple[Floats, Floats]) -> tuple[Moments, ...]:
    means, radii = bounds
    inside = np.abs(rows.values - means) <= radii
    columns = zip(rows.values.T, inside.T, strict=True)
    return tuple(
        Moments.from_rows(Rows.from_values(column[keep, None])) for column, keep in columns
    )


def _stack_moments(by_site: dict[str, tuple[Moments, ...]]) -> Floats:
    def unpack_moments(moments: Moments) -> tuple[float, float, float]:
        std = np.sqrt(moments.scatter[0] / max(1, moments.count - 1))
        return moments.count, moments.origin[0] + moments.offset[0], std

    table = [[unpack_moments(column) for column in site] for site in by_site.values()]
    return np.array(table).transpose(2, 0, 1)
