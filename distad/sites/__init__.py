"""Where rows live, and what crosses between those places.

A fit is a coroutine that awaits requests to `Sites`. `run` drives it: each time the coroutine
waits, its pending requests become one round of `Task`s, which a runner executes in threads or on
Dask. Everything that a round sends is measured by the codec and written in the ledger.
"""

from distad.coroutines import gather
from distad.sites.driver import run
from distad.sites.sites import Sites

__all__ = ["Sites", "gather", "run"]
