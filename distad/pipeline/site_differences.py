"""The columns in which a whole site differs from most other sites, whatever the detector.

Two rounds on a sample: interquartile sums that fix common bins, then each site's counts in them.
"""

import math

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.reasons import HIGH, LOW, RARE
from distad.io.context import CALENDAR
from distad.pipeline.site_samples import SiteSamples, count_site_rows
from distad.sites.dataset import Dataset
from distad.summaries.counts import ArraySum, CompactCounts

# Pairs of a feature index and a key of `reasons.WORDS`, most important first.
type ColumnKinds = list[tuple[int, int]]

MIN_SITE_ROWS = 20
# The fraction of a site's rows that must differ. A foreign cluster within a site is a smaller one.
MIN_DIFFERING_FRACTION = 0.8
# An upper bound on the probability of a finding, where all sites have one distribution.
FALSE_POSITIVE_RATE = 1e-3
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 100, 500, 200_000
_MIN_PARTITION_ROWS = 10
_MAX_REFERENCE_SITES = 15
_BIN_COUNT = 31
# Two categories may share a bin, so a categorical column is binned by several parts of its hash.
_HASH_PARTS = 3
# Bins are this wide on the scale of asinh(z), where z is about a standard score for Gaussian data.
_BIN_WIDTH = 0.3
_SIGMA_PER_INTERQUARTILE_DEVIATION = 3.0


async def compare_site_columns(dataset: Dataset, seed: int) -> dict[str, ColumnKinds]:
    """For each site that has such columns, those that separate it from most other sites."""
    row_counts = count_site_rows(dataset.rows, MIN_SITE_ROWS)
    # Sites that cover different periods differ in every date.
    columns = np.setdiff1d(np.arange(len(dataset.features)), dataset.dates)
    # Any other context may account for a difference between sites.
    is_comparable = all(column.rule in CALENDAR for column in dataset.context)
    if len(row_counts) < 2 or not len(columns) or not is_comparable:
        return {}
    quota = int(np.clip(_MAX_SAMPLE_CELLS // len(columns), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))
    columns = np.repeat(columns, np.where(np.isin(columns, dataset.categorical), _HASH_PARTS, 1))
    is_category = np.isin(columns, dataset.categorical)
    samples = SiteSamples.from_rows(dataset.rows, row_counts, quota, columns.tolist(), seed)
    sums = await samples.values.reduce_by_site(_sum_interquartile, is_category)
    centres, scales = _choose_scales(np.array([reply.value for reply in sums.values()]))
    replies = await samples.values.reduce_by_site(_count_in_bins, is_category, centres, scales)
    counts = np.array([reply.counts for reply in replies.values()])
    sizes = np.array([row_counts[name] for name in replies])
    references = np.argsort(-sizes, kind="stable")[:_MAX_REFERENCE_SITES]
    distances, shifts = _compare_histograms(counts, references)
    kinds = np.where(is_category, RARE, np.where(shifts < 0, LOW, HIGH))
    differences = {}
    for name, distance, kind, shift in zip(replies, distances, kinds, shifts, strict=True):
        order = np.lexsort((-np.abs(shift), -distance.round(2)))[: np.count_nonzero(distance)]
        if len(order):
            pairs = zip(columns[order].tolist(), kind[order].tolist(), strict=True)
            differences[name] = list(dict.fromkeys(pairs))
    return differences


def _sum_interquartile(sample: Floats, is_category: Bools) -> ArraySum:
    """(3, columns): the count, sum and summed absolute deviation of the middle half."""
    ordered, counts = np.sort(sample, axis=0), np.sum(~np.isnan(sample), axis=0)
    ranks, cuts = np.arange(len(sample))[:, None], -(-counts // 4)
    is_used = (ranks >= cuts) & (ranks < counts - cuts)
    is_used &= (counts >= _MIN_PARTITION_ROWS) & ~is_category
    used_counts, totals = is_used.sum(axis=0), ordered.sum(axis=0, where=is_used)
    means = totals / np.maximum(used_counts, 1)
    deviations = np.abs(ordered - means).sum(axis=0, where=is_used)
    # What rounding leaves in a constant column is no deviation.
    deviations *= deviations > 1e-13 * np.abs(totals)
    return ArraySum(np.array([used_counts, totals, deviations]))


def _choose_scales(sums: Floats) -> tuple[Floats, Floats]:
    """Each column's median centre and scale over the sites, from (sites, 3, columns) sums."""
    counts, totals, deviations = sums.transpose(1, 0, 2)
    centres = _compute_lower_medians(totals / np.maximum(counts, 1), counts > 0)
    scales = _compute_lower_medians(deviations / np.maximum(counts, 1), deviations > 0)
    min_scales = 1e-12 * np.abs(centres) + 1e-160
    return centres, np.maximum(_SIGMA_PER_INTERQUARTILE_DEVIATION * scales, min_scales)


def _compute_lower_medians(values: Floats, is_valid: Bools) -> Floats:
    """Along the first axis, among the valid entries; zero where there is none."""
    counts = is_valid.sum(axis=0)
    ordered = np.sort(np.where(is_valid, values, np.inf), axis=0)
    medians = np.take_along_axis(ordered, np.maximum(counts[None] - 1, 0) // 2, axis=0)[0]
    return np.where(counts > 0, medians, 0)


def _count_in_bins(
    sample: Floats, is_category: Bools, centres: Floats, scales: Floats
) -> CompactCounts:
    """(columns, bins). Categories are assigned to bins by their hash."""
    bins = np.round(np.arcsinh((sample - centres) / scales) / _BIN_WIDTH) + _BIN_COUNT // 2
    bins = bins.clip(0, _BIN_COUNT - 1)
    divisors = _BIN_COUNT ** (np.arange(is_category.sum()) % _HASH_PARTS)
    bins[:, is_category] = sample[:, is_category] // divisors % _BIN_COUNT
    indices = (bins + _BIN_COUNT * np.arange(len(centres)))[~np.isnan(sample)].astype(np.intp)
    counts = np.bincount(indices, minlength=_BIN_COUNT * len(centres))
    return CompactCounts.from_counts(counts.reshape(-1, _BIN_COUNT))


def _compare_histograms(counts: np.ndarray, references: Ints) -> tuple[Floats, Floats]:
    """Two (sites, columns) arrays, from (sites, columns, bins) counts.

    The first is the mean total variation distance from the `references` that a site is separated
    from, or zero unless those are a majority. The second is its mean shift from them, in bins.
    """
    totals = counts.sum(axis=2)
    fractions = (counts / np.maximum(totals, 1)[:, :, None]).astype(np.float32)
    mean_bins, is_occupied = fractions @ np.arange(_BIN_COUNT), counts > 0
    # A column that is constant within every site only identifies the site.
    is_usable = (totals >= MIN_SITE_ROWS) & (is_occupied.sum(axis=2) > 1).any(axis=0)
    min_exponent = math.log(totals.size / FALSE_POSITIVE_RATE)
    compared, separated, distances, shifts = np.zeros((4, *totals.shape))
    for reference in references:
        is_compared = is_usable & is_usable[reference]
        is_compared[reference] = False
        distance = 1 - np.minimum(fractions, fractions[reference]).sum(axis=2)
        # Hoeffding's inequality for two samples, with a union bound over the subsets of bins.
        effective_size = totals * totals[reference] / np.maximum(totals + totals[reference], 1)
        subset_bits = (is_occupied | is_occupied[reference]).sum(axis=2)
        exponent = 2 * effective_size * distance**2 - subset_bits * math.log(2)
        is_separated = (
            is_compared & (distance >= MIN_DIFFERING_FRACTION) & (exponent >= min_exponent)
        )
        compared += is_compared
        separated += is_separated
        distances += is_separated * distance
        shifts += is_separated * (mean_bins - mean_bins[reference])
    divisors = np.maximum(separated, 1)
    return (2 * separated > compared) * distances / divisors, shifts / divisors
