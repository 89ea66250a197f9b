"""`odd-series`: each site extracts its series' features, and the coordinator compares them."""

from dataclasses import dataclass, replace

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.series.odd_series import MIN_PEERS, OddSeries
from distad.errors import require
from distad.pipeline.series.points import Points
from distad.pipeline.series.scoring import ScoredBlock, TimeSettings
from distad.sites import Sites
from distad.summaries.scores import HIGHEST_SCORE, Scored


@dataclass(frozen=True)
class _SeriesFeatures:
    """For each series: its column, its first and last row in the block, and its features."""

    locations: Ints
    features: Floats


async def compare_series(
    blocks: Sites, block_scores: Sites, model: OddSeries, settings: TimeSettings
) -> tuple[Sites, Scored]:
    """`block_scores` with each series' global score inserted, and the sites' local scores."""
    replies = await blocks.collect(_extract_features, model, settings)
    locations = np.vstack([reply.locations for reply in replies])
    features = np.vstack([reply.features for reply in replies])
    sizes = [len(reply.locations) for reply in replies]
    sites = np.repeat([blocks.names.index(part.site) for part in blocks.partitions], sizes)
    scores, kinds = _score_groups(model, features, locations[:, 0])
    require(
        not np.isnan(scores).all(),
        f"odd-series needs at least {MIN_PEERS} series of {model.min_points} points; "
        "name the column that tells them apart with --key",
    )
    local = np.abs(_score_groups(model, features, locations[:, 0] * len(blocks.names) + sites)[0])
    ranks = locations[:, 1] + np.repeat([part.ids.start for part in blocks.partitions], sizes)
    pieces = (np.split(array, np.cumsum(sizes)[:-1]) for array in (locations, scores, kinds))
    compared = block_scores.zip(blocks.scatter_values(list(zip(*pieces, strict=True)))).map(
        _insert_scores
    )
    ranks, series = np.unique(ranks, return_inverse=True)
    local_scores = np.full(len(ranks), np.nan)
    np.fmax.at(local_scores, series, local)
    return compared, Scored(ranks, local_scores)


def _score_groups(model: OddSeries, features: Floats, groups: Ints) -> tuple[Floats, Ints]:
    scores, kinds = np.empty(len(groups)), np.empty(len(groups), np.int64)
    order = np.argsort(groups, kind="stable")
    for members in np.split(order, 1 + np.flatnonzero(np.diff(groups[order]))):
        scores[members], kinds[members] = model.score_features(features[members])
    return scores, kinds


def _extract_features(points: Points, model: OddSeries, settings: TimeSettings) -> _SeriesFeatures:
    rows, locations, features = np.arange(len(points)), [], []
    for column, indices, series in settings.iterate_series(points):
        if len(series) >= model.min_points:
            locations.append((column, *rows[indices][[0, -1]]))
            features.append(model.extract_features(series))
    return _SeriesFeatures(
        np.array(locations, np.int64).reshape(-1, 3),
        np.reshape(features, (-1, model.feature_count)),
    )


def _insert_scores(block: ScoredBlock, message: tuple[Ints, Floats, Ints]) -> ScoredBlock:
    locations, scores, new_kinds = message
    columns, firsts, lasts = locations.T
    signed, kinds, lengths = block.signed.copy(), block.kinds.copy(), block.lengths.copy()
    signed[columns, firsts] = scores.clip(-HIGHEST_SCORE, HIGHEST_SCORE)
    kinds[columns, firsts], lengths[columns, firsts] = new_kinds, lasts - firsts
    return replace(block, signed=signed, kinds=kinds, lengths=lengths)
