"""Tests of a key's exact counts against its history, a limit, or the other keys."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from distad.arrays import Floats, Ints
from distad.detectors.cross_site.base import compute_score
from distad.detectors.cross_site.deviations import sum_windows

_BATCH_CELLS = 1 << 20
_MAX_WIDE_KEYS = 10
# Under Zipf's law, the ratio of consecutive keys' site counts is at most about this.
_ZIPF_RATIO = 3


@dataclass(frozen=True)
class SiteTotals:
    """`volumes` has shape (sites, buckets).

    `dispersions` are the sites' variance-to-mean ratios.
    """

    volumes: Floats
    keys: Ints
    dispersions: Floats

    @property
    def mean_dispersion(self) -> float:
        return float(np.average(self.dispersions, weights=self.keys))

    @property
    def window_lengths(self) -> list[int]:
        """Powers of two. A window may extend past the last bucket."""
        return [1 << power for power in range(int(self.volumes.shape[1] - 1).bit_length())]

    @property
    def test_count(self) -> float:
        return float(self.keys.sum()) * self.volumes.shape[1] * max(1, len(self.window_lengths))


def score_surges(entries: pd.DataFrame, totals: SiteTotals, min_score: float) -> pd.DataFrame:
    """Each key's best window, by a quasi-binomial test of its amount against all earlier buckets.

    `entries` has key, site, bucket and amount. Returns start, stop and score by key.
    """
    volumes = totals.volumes.sum(axis=0)
    codes, keys = pd.factorize(entries["key"], sort=True)
    batches = entries.assign(code=codes).groupby(codes // max(1, _BATCH_CELLS // len(volumes)))
    best = pd.concat([_find_best_windows(batch, volumes, totals) for _, batch in batches]).set_axis(
        keys
    )
    best = best[best["score"] > min_score]
    inside = select_in_windows(entries, best)
    # Overdispersion between sites discounts a burst that is confined to a few of them.
    by_site = inside.groupby(["key", "site"], as_index=False)["amount"].sum()
    fractions = totals.volumes.sum(axis=1) / volumes.sum()
    site_count = np.count_nonzero(fractions)
    squares = by_site["amount"] ** 2
    weighted_squares = np.minimum(
        (squares / fractions[by_site["site"]].clip(1e-300)).groupby(by_site["key"]).sum(),
        squares.groupby(by_site["key"]).sum() * site_count,
    )
    between_sites = (weighted_squares / best["amount"] - best["amount"]) / max(1, site_count - 1)
    dispersions = np.fmax(best["clump"], between_sites)
    p_values = compute_surge_p_value(best["amount"], best["past"], best["share"], dispersions)
    return best.assign(score=compute_score(p_values, totals.test_count))


def compute_surge_p_value(
    amount: Floats, past: Floats, fraction: Floats, dispersion: Floats | float
) -> Floats:
    """The p-value of `amount` in a window that holds `fraction` of the cumulative volume."""
    return special.betainc(np.maximum(amount / dispersion, 1e-300), past / dispersion + 1, fraction)


def select_in_windows(entries: pd.DataFrame, windows: pd.DataFrame) -> pd.DataFrame:
    joined = entries.join(windows[["start", "stop"]], on="key", how="inner")
    return joined[(joined["bucket"] >= joined["start"]) & (joined["bucket"] < joined["stop"])]


def _find_best_windows(entries: pd.DataFrame, volumes: Floats, totals: SiteTotals) -> pd.DataFrame:
    codes, buckets = entries["code"] - entries["code"].min(), len(volumes)
    amounts = np.zeros((buckets, codes.max() + 1))
    np.add.at(amounts, (entries["bucket"], codes), entries["amount"])
    volumes = volumes[:, None]
    past, past_volume = _sum_preceding(amounts), _sum_preceding(volumes)
    # The Pearson dispersion of the key's history, which seasonality or recurring bursts increase.
    squares = _sum_preceding(amounts**2 / np.where(volumes, volumes, 1))
    key_dispersion = (squares * past_volume / np.where(past, past, 1) - past) / (
        _sum_preceding(volumes > 0) - 1
    ).clip(1)
    dispersions = np.maximum(key_dispersion, totals.mean_dispersion)
    keys = np.arange(amounts.shape[1])
    by_length = []
    for length in totals.window_lengths:
        amount, volume = (
            sum_windows(np.pad(part, ((0, length - 1), (0, 0))), length)
            for part in (amounts, volumes)
        )
        fraction = np.where(volume > 0, volume / (volume + past_volume).clip(1e-300), 1)
        total = amount + past
        gain = special.rel_entr(amount, total * fraction) + special.rel_entr(
            past, total * (1 - fraction)
        )
        gain = np.where(amount > total * fraction, gain / dispersions, 0)
        start = gain.argmax(axis=0)
        parts = {"gain": gain, "amount": amount, "past": past, "clump": dispersions}
        window = {"start": start, "stop": np.minimum(start + length, buckets)}
        window |= {name: part[start, keys] for name, part in parts.items()}
        by_length.append(pd.DataFrame({**window, "share": fraction[start, 0]}))
    best = pd.concat(by_length).sort_values("gain", ascending=False, kind="stable")
    best = best[~best.index.duplicated()].sort_index()
    p_values = compute_surge_p_value(best["amount"], best["past"], best["share"], best["clump"])
    return best.assign(score=compute_score(p_values, totals.test_count))


def _sum_preceding(values: np.ndarray) -> Floats:
    return np.cumsum(values, axis=0) - values


def score_totals(entries: pd.DataFrame, limit: float) -> pd.DataFrame:
    sums = entries.groupby("key")["amount"].sum()
    return pd.DataFrame({"start": 0, "stop": 1, "score": sums[sums >= limit] / limit})


def score_evenness(entries: pd.DataFrame, totals: SiteTotals, unit: float) -> pd.DataFrame:
    """Score keys that are underdispersed over sites, or at far more sites than the next key."""
    site_count = np.count_nonzero(totals.keys)
    amounts = (entries["amount"] / unit).groupby(entries["key"])
    sums, site_counts = amounts.sum().clip(1e-300), amounts.size()
    squares = ((entries["amount"] / unit) ** 2).groupby(entries["key"]).sum()
    # Adding 1 is a continuity correction, since integer counts can be exactly equal.
    pearson = (site_count * (squares + 1) / sums - sums).clip(0)
    evenness = compute_score(special.chdtr(site_count - 1, pearson), 2 * totals.test_count)
    widest = site_counts.nlargest(_MAX_WIDE_KEYS + 1)
    next_counts = np.append(widest.to_numpy()[1:], widest.min())
    gap_p_values = special.betainc(
        widest.to_numpy(), next_counts + 1, _ZIPF_RATIO / (_ZIPF_RATIO + 1)
    )
    # The p-value of a gap applies to every key ranked above it.
    breadth = pd.Series(
        compute_score(np.minimum.accumulate(gap_p_values[::-1])[::-1], 2), widest.index
    )
    breadth = breadth[breadth > 0].reindex(site_counts.index, fill_value=-np.inf)
    return pd.DataFrame(
        {
            "start": 0,
            "stop": 1,
            "score": np.maximum(evenness, breadth),
            "is_even": evenness > breadth,
        }
    )
