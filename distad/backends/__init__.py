"""How tasks run: in threads or on Dask, and the launchers of clusters."""
