"""What `detect` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from distad.arrays import Ints
from distad.errors import InputError, SiteError
from distad.pipeline.highlights import MAX_HIGHLIGHTS
from distad.pipeline.job import Outcome
from distad.pipeline.text_summary import describe_result, format_flag_count
from distad.sites import Sites, run
from distad.sites.dataset import Dataset
from distad.sites.sources import is_dask
from distad.sites.surveys import RowRuns
from distad.summaries.scores import Scored

MAX_PICKLED_SCORES = 50_000_000
_SCORE_TYPES = {
    "site": "str",
    "source": "str",
    "row": "int64",
    "score": "float64",
    "flagged": "bool",
}


@dataclass(frozen=True)
class _Snapshot:
    """What a pickled result holds of its sites. `scores` may be the reason why there are none."""

    traffic: pd.DataFrame
    scores: pd.DataFrame | str

    def get_scores(self) -> pd.DataFrame:
        if isinstance(self.scores, str):
            raise InputError(f"this result was pickled without its scores: {self.scores}")
        return self.scores.copy()


class Result:
    """What `detect`, `score` and `correlate` return, for any kind of detector.

    Attributes
    ----------
    anomalies : pandas.DataFrame
        The flagged rows, sequences, regions or nodes, worst first.
    highlights : pandas.DataFrame
        Up to 100 of them, as the terminal and the report show them: most rows of differing
        sites and of groups are moved to the end.
    local_only : pandas.DataFrame
        Those that their own site flags and the global model clears.
    incidents : pandas.DataFrame or None
        With `time`, the anomalies in groups, in order of time.
    events : pandas.DataFrame or None
        From a method of `correlate`, the content of events.csv. These are its anomalies.
    heat : pandas.DataFrame or None
        From `simultaneous` and `network-pca`, z-scores of shape (n_buckets, n_sites).
    summary : dict
        The content of summary.json.
    detector : object or None
        The fitted detector. The local strategy has none.
    report : object or None
        The page in report.html, if `out` or `report=True` was given.

    Examples
    --------
    >>> import distad
    >>> result = distad.detect([*range(50), 900], "zscore")
    >>> result, result.scores()["flagged"].sum().item()
    (<Result: zscore under model-exchange flagged 1 of 51 rows>, 1)
    """

    _snapshot: _Snapshot | None = None

    def __init__(self, dataset: Dataset, outcome: Outcome, summary: dict[str, Any]) -> None:
        self._dataset = dataset
        self._outcome = outcome
        self._scored: Sites | None = None
        self.anomalies = outcome.anomalies
        highlights = self.anomalies if outcome.highlights is None else outcome.highlights
        self.highlights = highlights.head(MAX_HIGHLIGHTS)
        self.local_only = outcome.local_only
        self.incidents = outcome.incidents
        self.incident_ranks = outcome.incident_ranks
        self.events = outcome.events
        self.heat = outcome.heat
        self.summary = summary
        self.detector: Any = outcome.detector
        self.plot_data = outcome.plot_data
        self.report: Any = None

    def __repr__(self) -> str:
        summary = self.summary
        return (
            f"<Result: {summary['detector']} under {summary['strategy']} flagged "
            f"{format_flag_count(summary)}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Partitions belong to a running process or cluster, so the scores take their place."""
        state = {name: value for name, value in vars(self).items() if name[0] != "_"}
        if getattr(self.detector, "is_tied_to_cluster", False):
            state["detector"] = None
        return state | {"_snapshot": self._snapshot or self._take_snapshot()}

    def _take_snapshot(self) -> _Snapshot:
        if self.summary["rows"] > MAX_PICKLED_SCORES:
            return _Snapshot(self.traffic, f"it had over {MAX_PICKLED_SCORES:,} rows")
        try:
            scores = self.scores()
            return _Snapshot(self.traffic, scores.compute() if is_dask(scores) else scores)
        except (InputError, SiteError) as error:
            return _Snapshot(self.traffic, str(error))

    def _repr_html_(self) -> str:
        return describe_result(self.summary, self.anomalies).above(
            self.highlights, len(self.anomalies)
        )

    @property
    def traffic(self) -> pd.DataFrame:
        """Every message so far, which includes those of later calls to `scores`."""
        if self._snapshot is not None:
            return self._snapshot.traffic
        ledger = self._dataset.ledger
        assert ledger is not None
        return ledger.to_frame()

    def scores(self) -> Any:
        """Every row, in input order, with the index of pandas or Dask frames.

        For Dask frames it is lazy, and has their partitions.
        """
        if self._snapshot is not None:
            return self._snapshot.get_scores()
        if self._dataset.index.is_lazy:
            from dask import delayed

            pieces: dict[object, list[Any]] = {origin: [] for origin in self._dataset.table_runs}
            parts = self._dataset.rows.partitions
            for part, piece in zip(parts, self.score_tables().delay(), strict=True):
                pieces[part.origin].append(piece)
            tables = [delayed(_concat_sorted)(group) for group in pieces.values()]
            return self._dataset.index.align_lazily(tables, _SCORE_TYPES)
        scored = Scored.join(run(self.compute_all_scores().collect()))
        positions = scored.ids
        if self._dataset.is_regrouped:
            positions = np.concatenate(run(self._dataset.positions().collect()))
        sites = self._dataset.find_sites(scored.ids)
        limits = np.repeat(self.limits, [len(part.ids) for part in self._dataset.rows.partitions])
        table = _build_table(scored, positions, sites, limits, self._dataset.row_runs)
        return self._dataset.index.align(_concat_sorted([table]))

    def score_tables(self) -> Sites:
        """Each partition's part of `scores`, at its site."""
        parts, runs = self._dataset.rows.partitions, self._dataset.table_runs
        messages = [
            (part.site, limit, runs[part.origin])
            for part, limit in zip(parts, self.limits, strict=True)
        ]
        return (
            self.compute_all_scores()
            .zip(self._dataset.positions())
            .address(_build_site_table, messages)
        )

    @property
    def limits(self) -> list[float]:
        """For each partition, the score above which its rows are flagged."""
        return [self._outcome.limits[part.site] for part in self._dataset.rows.partitions]

    def compute_all_scores(self) -> Sites:
        """Partitions of `Scored` with every row, at their sites."""
        self._scored = self._scored or run(self._outcome.score_all())
        return self._scored


def _build_site_table(
    scored: Scored, positions: Ints, message: tuple[str, float, RowRuns]
) -> pd.DataFrame:
    site, limit, runs = message
    return _build_table(
        scored, positions, pd.Series([site] * len(scored), dtype="str"), limit, runs
    )


def _build_table(
    scored: Scored, positions: Ints, sites: pd.Series, limits: Any, runs: RowRuns
) -> pd.DataFrame:
    columns = {"site": sites, **runs.locate(positions), "score": scored.scores}
    return pd.DataFrame({**columns, "flagged": scored.scores > limits}).set_axis(positions)


def _concat_sorted(tables: list[pd.DataFrame]) -> pd.DataFrame:
    if not tables:
        return pd.DataFrame(columns=list(_SCORE_TYPES)).astype(_SCORE_TYPES)
    return pd.concat(tables).sort_index().reset_index(drop=True)
