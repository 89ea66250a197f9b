"""Fetching the details and bands of the listed points from the sites."""

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.reasons import Reasons
from distad.io.rows import Rows
from distad.pipeline.series.payloads import ScoreRecords, ValueRecords
from distad.pipeline.series.points import Points
from distad.pipeline.series.scoring import ScoredBlock
from distad.pipeline.series.timeline import POSITION_FIELDS, list_positions
from distad.sites import Sites

BAND = ["expected", "lower", "upper"]
MAX_RANKED_COLUMNS = 20
_DTYPE = np.dtype([*POSITION_FIELDS, *((name, np.int64) for name in ("column", "kind", "is_high"))])


async def fetch_details(pairs: Sites, ranks: Ints) -> tuple[np.recarray, Reasons]:
    """For pairs of `Points` and `ScoredBlock`: a record for each of the ascending `ranks`."""
    replies = await pairs.pick(_read_details, ranks).collect()
    records = np.vstack(
        [np.zeros((0, len(_DTYPE.descr))), *(reply.records for reply, _ in replies)]
    )
    return np.rec.fromarrays(list(records.T), _DTYPE), Reasons.join(
        [reasons for _, reasons in replies]
    )


async def fetch_leading_columns(pairs: Sites, ranks: Ints) -> Ints:
    """For each of the ascending `ranks`: its highest-scoring columns, and their scores in tenths
    of the highest. The shape is (ranks, 2, columns)."""
    replies = await pairs.pick(_read_leading_columns, ranks).collect()
    records = np.vstack([reply.records for reply in replies] or [np.zeros((0, 2))])
    return records.reshape(len(ranks), 2, records.shape[1] // 2).astype(np.int64)


async def fetch_bands(pairs: Sites, ranks: Ints, limit: float, shown: list[bool]) -> Floats:
    """Bands of shape (ranks, 3), with NaN for the columns where `shown` is false."""
    records = np.full((len(ranks), len(BAND)), np.nan)
    if any(shown):
        for bands in await pairs.pick(_read_bands, ranks, limit, np.array(shown)).collect():
            records[ranks.searchsorted(bands.records[:, 0])] = bands.records[:, 1:]
    return records


def find_top_columns(block: ScoredBlock, indices: Ints | slice) -> Ints:
    return np.nan_to_num(np.abs(block.signed[:, indices]), nan=-1).round(6).argmax(axis=0)


def compute_band(
    block: ScoredBlock, columns: Ints | int, indices: Ints | slice, limit: float
) -> list[Floats]:
    expected, below, above = (
        x[columns, indices] for x in (block.expected, block.below, block.above)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        return [expected, expected - limit * below, expected + limit * above]


def _read_details(pair: tuple[Points, ScoredBlock], ranks: Ints) -> tuple[ScoreRecords, Reasons]:
    (points, block), indices = pair, ranks - pair[1].first_rank
    columns, signed = find_top_columns(block, indices), block.signed[:, indices].T
    records = list_positions(points, indices, block.first_rank, block.lengths[columns, indices])
    records += [columns, block.kinds[columns, indices], block.signed[columns, indices] > 0]
    rows = Rows(points.values[indices], ranks, clean=False)
    signed = np.nan_to_num(signed[~rows.mask_infinite()]).clip(-1e150, 1e150)
    reasons = Reasons.from_contributions(rows, signed * np.abs(signed))
    return ScoreRecords(np.column_stack(records)), reasons


def _read_leading_columns(pair: tuple[Points, ScoredBlock], ranks: Ints) -> ScoreRecords:
    sizes = np.nan_to_num(np.abs(pair[1].signed[:, ranks - pair[1].first_rank].T))
    fractions = (sizes / sizes.max(axis=1, keepdims=True).clip(1e-300)).round(6)
    columns = np.argsort(-fractions, axis=1, kind="stable")[:, :MAX_RANKED_COLUMNS]
    tenths = np.floor(10 * np.take_along_axis(fractions, columns, axis=1))
    return ScoreRecords(np.hstack([columns, tenths]).astype(np.min_scalar_type(sizes.shape[1])))


def _read_bands(
    pair: tuple[Points, ScoredBlock], ranks: Ints, limit: float, shown: np.ndarray
) -> ValueRecords:
    """A point's band and score determine its value, so the band counts as a row."""
    block = pair[1]
    point_indices = ranks - block.first_rank
    columns = find_top_columns(block, point_indices)
    return ValueRecords(
        np.column_stack([ranks, *compute_band(block, columns, point_indices, limit)])[
            shown[columns]
        ]
    )
