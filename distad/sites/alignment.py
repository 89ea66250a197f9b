"""Values for each row, under the index of the frames that the rows came from."""

from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from distad.io.table import Table
from distad.sites.sites import Sites
from distad.sites.sources import as_dask_frame, is_dask


class RowIndex:
    """The index of `sources`, if they are all pandas frames or all Dask frames."""

    def __init__(self, sources: Collection[Any], tables: Sites) -> None:
        self.is_lazy = all(map(is_dask, sources))
        is_pandas = all(isinstance(source, pd.DataFrame | pd.Series) for source in sources)
        self._indexes = [source.index for source in sources if is_pandas]
        self._frames = [as_dask_frame(source) for source in sources if self.is_lazy]
        self._tables = tables

    def align(self, table: pd.DataFrame) -> pd.DataFrame:
        """`table` has a row for each row of the sources, in their order."""
        if not self._indexes:
            return table
        first, *others = self._indexes
        return table.set_axis(first.append(others) if others else first)

    def align_lazily(self, parts: Sequence[Any], types: dict[str, Any]) -> Any:
        """A Dask frame of the delayed `parts`, one for each partition of the sources.

        The labels are those that were read with the rows. Asked for the index alone, Dask may
        build another plan, with other partitions or another order.
        """
        import dask.dataframe as dd
        from dask import delayed

        pairs = zip(parts, self._tables.view(Table.get_index).delay(), strict=True)
        indexed = [delayed(pd.DataFrame.set_axis)(*pair) for pair in pairs]
        first = self._frames[0]
        meta = pd.DataFrame(columns=list(types), index=first._meta.index).astype(types)
        is_known = len(self._frames) == 1 and first.known_divisions
        return dd.from_delayed(
            indexed, meta, first.divisions if is_known else None, verify_meta=False
        )
