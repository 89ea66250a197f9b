"""Imputation within the segments of a context, for a detector that fits one model to them all."""

from dataclasses import replace

import numpy as np

from distad.detectors.context.base import get_context
from distad.detectors.context.census import count_by_partition, take_census
from distad.detectors.context.segments import Grouped, Segmenter
from distad.detectors.context.separate import cut_renumbered
from distad.detectors.imputation import Imputer, get_first_id, impute_rows
from distad.io.rows import Rows
from distad.sites import Sites, gather
from distad.summaries.extremes import MinMax

_MIN_SEGMENT_ROWS = 40
_MAX_SEGMENTS = 256


async def impute_by_segment(rows: Sites) -> Sites:
    """Impute the large segments, except in columns that have no value in the segment.

    The remaining empty cells are left for an imputer of all rows.
    """
    min_rows = max(_MIN_SEGMENT_ROWS, rows.n_rows // _MAX_SEGMENTS)
    segmenter = await Segmenter.from_rows(rows, 0, min_rows)
    grouped = rows.map(Grouped.from_rows, segmenter)
    segment_counts, _ = await take_census(grouped)
    keys = np.unique(np.concatenate([segment_keys for segment_keys, _ in segment_counts]))
    keys = keys[count_by_partition(segment_counts, keys).sum(axis=1) >= min_rows]
    fits = await gather(*map(Imputer.fit, await cut_renumbered(grouped, segment_counts, keys)))
    imputers = dict(zip(keys.tolist(), fits, strict=True))
    return rows.map(_impute_segments, segmenter, imputers, get_first_id(rows))


def _impute_segments(
    rows: Rows, segmenter: Segmenter, imputers: dict[int, tuple[Imputer, MinMax]], first_id: int
) -> Rows:
    rows = rows.drop_infinite()
    values, (keys, codes) = rows.values.copy(), segmenter.segments(get_context(rows))
    for code, key in enumerate(keys.tolist()):
        if key in imputers:
            imputer, bounds = imputers[key]
            imputed = impute_rows(rows.take(codes == code), imputer, bounds, first_id)
            values[codes == code] = np.where(imputer.observed_counts > 0, imputed.values, np.nan)
    return replace(rows, values=values)
