"""`spread`: one key thinly spread over many sites.

Sites send a sketch, then exact counts of the keys in its largest cells, and finally the text of the
flagged keys.
"""

from typing import Annotated, Any

import numpy as np
import pandas as pd
from scipy import special

from distad.arrays import Floats, Ints
from distad.detectors.cross_site import key_tests
from distad.detectors.cross_site.base import (
    CrossSiteEvents,
    CrossSiteScanner,
    CrossSiteTraits,
    build_event_table,
    compute_score,
)
from distad.detectors.cross_site.grid import Grid, build_grid
from distad.detectors.cross_site.key_counts import MAX_CELL, KeyCounts, downcast_ints, look_up_keys
from distad.detectors.cross_site.key_tests import SiteTotals
from distad.detectors.cross_site.site_queries import query_sites
from distad.detectors.estimator import with_parameters
from distad.detectors.parameters import Between
from distad.errors import format_count, require
from distad.sites import Sites
from distad.sites.dataset import Dataset

_TARGET_BUCKETS, _MAX_BUCKETS = 64, 20_000
_CELLS_PER_KEY, _MIN_CELLS, _MAX_CELLS = 0.75, 32, 1 << 24
_RECOUNT_FRACTION, _UNTIMED_RECOUNT_FRACTION = 0.01, 0.035
# The cap on one site's weight for a key, so that a large cell requires many sites.
_MAX_WEIGHT, _MAX_UNTIMED_WEIGHT = 6, 3
_MAX_SPARSE_COUNT = 6
_BURST_PENALTY = 2


@with_parameters
class Spread(CrossSiteScanner):
    """Keys whose row count, or sum of one column, is anomalous only in total over the sites.

    With a time column, a key is tested against its own history. Without one, it is tested against
    `limit` or, if that is None, against the other keys.

    Parameters
    ----------
    alpha : float, default=0.05
        The significance level for flagging any event.
    every : str, timedelta or float, optional
        The width of a time bucket. By default it is derived from the sites' sampling steps.
    limit : float, optional
        The minimum total of a flagged key. Without a time column, the score is total / `limit`.

    Examples
    --------
    >>> import distad, pandas as pd
    >>> sites = {name: pd.DataFrame({"user": [name, name, "eve"]}) for name in "abcd"}
    >>> distad.correlate(sites, "spread", key="user", limit=4).events["key"].tolist()
    ['eve']
    """

    traits = CrossSiteTraits(
        name="spread",
        finds="one key thinly spread over many sites",
        rounds="3 or more",
        sends="totals by time bucket, a sketch, counts of hashed keys, and the flagged keys",
        unit_free=False,
        reveals_values=True,
        uses_key=True,
    )

    every: Any = None
    limit: Annotated[float | None, Between(0, 1e300)] = None

    async def find_events(self, data: Dataset, top: int | None = None) -> CrossSiteEvents:
        require(len(data.rows.names) > 1, "spread needs several sites: tables, or --site-column")
        require(len(data.features) <= 1, "spread sums one column, but --columns names several")
        require(data.time or self.every is None, "--every needs --time")
        readings, grid = self.load_partitions(data), None
        if data.time:
            grid, _ = await build_grid(
                readings, data.time, self.every, _TARGET_BUCKETS, _MAX_BUCKETS
            )
            require(grid.count > 1, "all the rows are in one time bucket, so no key has a history")
        key_counts = readings.map(KeyCounts.from_readings, grid)
        replies = await query_sites(key_counts, KeyCounts.compute_totals, grid.count if grid else 1)
        rows, keys, volumes, dispersions = map(np.array, zip(*replies, strict=True))
        require(volumes.any(), f"no row has a {data.key!r} and something to count")
        unit = volumes.sum() / rows.sum()
        totals = SiteTotals(volumes, keys, np.maximum(dispersions, unit))
        if self.limit and not grid:
            entries, scored = await _search_totals(key_counts, totals, self.limit)
            limit = np.nextafter(1, 0)  # A total that equals `self.limit` scores 1 and is flagged.
        else:
            entries, scored = await self._search_sketch(key_counts, totals, unit, bool(grid), top)
            limit = self.significant_score
        summary = {
            **(grid.summarize_buckets() if grid else {}),
            "key": data.key,
            "limit": self.limit,
            "keys_recounted": entries["key"].nunique(),
            "unused_cells": data.rows.n_rows - int(rows.sum()),
        }
        # The threshold is applied here so that only the text of flagged keys leaves the sites.
        scored = CrossSiteEvents.from_table(scored, limit, summary).select_flagged(top).table
        requested = scored.index.to_numpy(np.uint64)
        key_texts: dict[int, str] = {}
        if len(requested):
            for reply in await readings.collect(look_up_keys, requested):
                key_texts |= reply
        records = [
            (key_texts[key], *self._describe_key(group, scored.loc[key], totals, grid, data))
            for key, group in entries[entries["key"].isin(requested)].groupby("key")
        ]
        table = build_event_table(records, "key", last_column="sum" if data.features else "count")
        return CrossSiteEvents.from_table(table, limit, summary)

    async def _search_sketch(
        self, key_counts: Sites, totals: SiteTotals, unit: float, has_time: bool, top: int | None
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The exact entries of the keys in the largest sketch cells, and those keys' scores."""
        width, min_score = _choose_sketch_width(totals), self.get_min_score(top)
        build_sketch = _sketch_surges if has_time else _sketch_sparse
        cells = await _sum_sketches(key_counts, build_sketch, unit, width)
        ranked = np.argsort(-cells, kind="stable")
        fraction = _RECOUNT_FRACTION if has_time else _UNTIMED_RECOUNT_FRACTION
        done, count, parts = 0, max(_MIN_CELLS, int(fraction * width), 2 * (top or 0)), []
        while True:
            parts.append(await _fetch_entries(key_counts, ranked[done:count], width))
            entries = pd.concat(parts, ignore_index=True)
            if has_time:
                scored = key_tests.score_surges(entries, totals, min_score)
                scored = scored[scored["amount"] >= (self.limit or 0)]
            else:
                scored = key_tests.score_evenness(entries, totals, unit)
            inside = key_tests.select_in_windows(entries, scored)
            site_counts = inside.groupby("key")["site"].nunique().reindex(scored.index)
            scored = scored[(scored["score"] > min_score) & (site_counts > 1)]
            # If events fill a quarter of the recounted cells, the next cells may hold more.
            if count >= width or np.sum(scored["score"] > self.significant_score) < count / 4:
                return entries, scored
            done, count = count, 4 * count

    def _describe_key(
        self,
        entries: pd.DataFrame,
        scored: Any,
        totals: SiteTotals,
        grid: Grid | None,
        data: Dataset,
    ) -> tuple[Any, ...]:
        """The score, local flag, sites, reason and total of the key that has these `entries`."""
        start, stop = int(scored["start"]), int(scored["stop"])
        inside = entries[entries["bucket"].between(start, stop - 1)]
        by_site = inside.groupby("site")["amount"].sum().sort_values(ascending=False, kind="stable")
        total, largest = by_site.sum(), by_site.max()
        reason = (
            f"{data.features[0]} sums to {total:,.10g}" if data.features else f"{total:,.0f} rows"
        )
        reason += f" at {format_count(len(by_site), 'site')}, at most {largest:,.10g} at each"
        if grid:
            first, last = grid.get_start_times([inside["bucket"].min(), inside["bucket"].max() + 1])
            reason += f", from {first} to {last}"
            reason += f", against {scored['past']:,.10g} in all the time before"
            is_local = _is_flagged_locally(entries, by_site, slice(start, stop), totals, self.alpha)
        elif self.limit:
            reason += f"; the limit is {self.limit:,.10g}"
            is_local = largest >= self.limit
        elif scored["is_even"]:
            reason, is_local = f"{reason}: spread more evenly than chance allows", False
        else:
            reason, is_local = f"{reason}: spread far wider than other keys", False
        names = ", ".join(data.rows.names[site] for site in by_site.index)
        total = total if data.features else int(total)
        return scored["score"], is_local, names, reason, total


def _choose_sketch_width(totals: SiteTotals) -> int:
    return int(np.clip(_CELLS_PER_KEY * totals.keys.mean(), _MIN_CELLS, _MAX_CELLS))


async def _search_totals(
    key_counts: Sites, totals: SiteTotals, limit: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The exact entries of the candidate keys, and the scores of those that reach `limit`."""
    step, width = limit / MAX_CELL, _choose_sketch_width(totals)
    # A cell's total is an upper bound for each key in it, so no key that reaches `limit` is missed.
    cells = await _sum_sketches(key_counts, _sketch_totals, step, width)
    entries = await _fetch_entries(key_counts, np.flatnonzero(cells >= MAX_CELL), width)
    return entries, key_tests.score_totals(entries, limit)


async def _sum_sketches(key_counts: Sites, build_sketch: Any, unit: float, width: int) -> Ints:
    return np.sum(await query_sites(key_counts, build_sketch, unit, width), axis=0, dtype=np.int64)


async def _fetch_entries(key_counts: Sites, cells: Ints, width: int) -> pd.DataFrame:
    replies = await query_sites(key_counts, KeyCounts.select_entries, downcast_ints(cells), width)
    keys, lengths, buckets, amounts = map(np.concatenate, zip(*replies, strict=True))
    sites = np.repeat(np.arange(len(replies)), [len(reply[-1]) for reply in replies])
    entries = {"key": np.repeat(keys, lengths), "site": sites, "bucket": buckets.astype(np.int64)}
    return pd.DataFrame({**entries, "amount": amounts.astype(float)})


def _sketch_totals(counts: KeyCounts, step: float, width: int) -> np.ndarray:
    return counts.build_sketch(counts.sum_by_key()[1] / step * (1 + 1e-9), width)


def _sketch_sparse(counts: KeyCounts, unit: float, width: int) -> np.ndarray:
    amounts = counts.sum_by_key()[1] / unit
    return counts.build_sketch(
        np.where(amounts <= _MAX_SPARSE_COUNT, np.minimum(amounts, _MAX_UNTIMED_WEIGHT), 0), width
    )


def _sketch_surges(counts: KeyCounts, unit: float, width: int) -> np.ndarray:
    """A key's weight is the log likelihood ratio, in nats, of a surge at this site."""
    firsts, totals = counts.sum_by_key()
    lengths = np.diff(firsts, append=len(counts.keys))
    volumes = np.bincount(counts.buckets, counts.amounts, 1)
    fractions = (volumes / (volumes.sum() or 1)).clip(1e-12)
    tail_fractions = np.append(np.cumsum(fractions[::-1])[::-1], 0)
    amounts, totals = counts.amounts / unit, totals / unit
    from_first = tail_fractions[counts.buckets[firsts]]
    span = (from_first - tail_fractions[counts.buckets[firsts + lengths - 1] + 1]).clip(1e-12)
    novelty = -totals * np.log(from_first)
    burstiness = -(totals - 1) * np.log(span) - _BURST_PENALTY
    total, earlier = np.repeat(totals, lengths), np.cumsum(amounts) - amounts
    remaining = total - (earlier - np.repeat(earlier[firsts], lengths))
    gains = np.zeros(len(amounts))
    for amount, fraction in ((amounts, fractions), (remaining, tail_fractions)):
        expected = total * fraction[counts.buckets]
        gains = np.maximum(gains, special.kl_div(np.maximum(amount, expected), expected))
    growth = np.maximum.reduceat(gains, firsts) - np.log(len(fractions))
    weights = np.max([novelty, burstiness, growth], axis=0).clip(0, _MAX_WEIGHT)
    return counts.build_sketch(4 * weights, width)  # Cells are integers, so scale by 4.


def _is_flagged_locally(
    entries: pd.DataFrame, by_site: pd.Series, window: slice, totals: SiteTotals, alpha: float
) -> bool:
    sites = by_site.index
    earlier = entries[entries["bucket"] < window.start].groupby("site")["amount"].sum()
    past: Floats = earlier.reindex(sites, fill_value=0)
    volumes = totals.volumes[sites]
    fraction = volumes[:, window].sum(axis=1) / volumes[:, : window.stop].sum(axis=1).clip(1e-300)
    p_values = key_tests.compute_surge_p_value(by_site, past, fraction, totals.dispersions[sites])
    return bool(np.any(compute_score(p_values, totals.test_count) > -np.log10(alpha)))
