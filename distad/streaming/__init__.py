"""Streams: rows are scored as they arrive, and learned afterwards.

`Stream` and `watch` repeat `StreamCoordinator.run_round`. In a round, each site's `SiteScorer`
receives the current model and scores the rows of a `BatchReader`, up to the end of its period.
The coordinator then updates the model. `Stream` calls its scorers directly, with the caller's
batches. `watch` reaches them through `SiteWorker`s, which read files or standard input.
"""
