"""The order in which the terminal, the notebook and the report show flagged rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from distad.pipeline.diagnosis import Diagnosis
from distad.pipeline.diagnosis_text import GROUP_COLUMN
from distad.pipeline.listing import AnomalyTableBuilder
from distad.pipeline.strategies import Findings

MAX_HIGHLIGHTS = 100
NOT_LISTED = "not listed"
_FIRST_PAGE_ROWS, _MAX_REPRESENTATIVES = 10, 3


async def build_highlights(
    builder: AnomalyTableBuilder, findings: Findings, diagnosis: Diagnosis, anomalies: pd.DataFrame
) -> pd.DataFrame:
    """Some `anomalies`, and rows that differing sites or groups displaced past `--max-listed`."""
    if not (diagnosis.differing_sites or diagnosis.groups):
        return anomalies
    displaced = await diagnosis.find_displaced_rows(findings, MAX_HIGHLIGHTS)
    if len(displaced):
        assert findings.explain_units
        reasons = await findings.explain_units(displaced)
        table = await builder.build_explained_table(displaced, NOT_LISTED, reasons)
        anomalies = pd.concat([anomalies, table], ignore_index=True)
    return _select_highlights(anomalies, diagnosis.site_names)


def _select_highlights(table: pd.DataFrame, differing_sites: Sequence[str]) -> pd.DataFrame:
    """Rows of `table`, which is worst first, without the bulk of differing sites and groups.

    The first page has the worst row of up to three sites or groups, and the worst other rows.
    If there are too few other rows, the sites and groups take turns.
    """
    keys = pd.Index(differing_sites).get_indexer(table["site"]) + 1
    if GROUP_COLUMN in table:
        keys = keys - table[GROUP_COLUMN].fillna(0).to_numpy(np.int64)
    others, bulk = np.flatnonzero(keys == 0), np.flatnonzero(keys)
    ranks = pd.Series(keys[bulk]).groupby(keys[bulk]).cumcount().to_numpy()
    bulk = bulk[np.argsort(ranks, kind="stable")]
    reserved = min(_MAX_REPRESENTATIVES, np.count_nonzero(ranks == 0))
    order = np.concatenate([bulk[:reserved], others, bulk[reserved:]])[:MAX_HIGHLIGHTS]
    order[:_FIRST_PAGE_ROWS].sort()
    return table.iloc[order]
