"""`detect` for time series.

Each site sorts its rows by key and time into blocks, and a detector scores the series in each
block. A point's rank in that order is used as its id, so blocks are ordinary partitions and
thresholds apply unchanged. Only `scores()` restores the input order.
"""
