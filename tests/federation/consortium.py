"""A federation whose sites run in threads of this process, and share a directory."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import yaml

import distad
from tests.helpers import assert_same_scores


class Consortium:
    def __init__(self, directory, names, exchange="exchange", **settings):
        self.directory, self.names = directory, list(names)
        self.exchange, self.file = directory / "exchange", directory / "consortium.yaml"
        self.keys = {name: distad.keygen(directory / f"{name}.key") for name in self.names}
        content = {"exchange": exchange, "sites": self.keys, **settings}
        self.file.write_text(yaml.safe_dump(content, sort_keys=False))
        self._run_names = (f"run{number}" for number in itertools.count())

    def get_options(self, site, run):
        return {"federation": self.file, "identity": self.directory / f"{site}.key", "run": run}

    def attempt(self, sites, *arguments, function=distad.detect, by_site=None, **options):
        """Each site's result or exception. `by_site` has options for single sites."""
        self.run = options.pop("run", None) or next(self._run_names)

        def run_site(site):
            own = {"site_timeout": 120, **self.get_options(site, self.run), **options}
            try:
                return function(sites[site], *arguments, **own | (by_site or {}).get(site, {}))
            except Exception as error:
                return error

        with ThreadPoolExecutor(len(sites)) as pool:
            return dict(zip(sites, pool.map(run_site, sites), strict=True))

    def complete(self, sites, *arguments, **options):
        results = self.attempt(sites, *arguments, **options)
        errors = [result for result in results.values() if isinstance(result, Exception)]
        if errors:
            raise min(errors, key=lambda error: "ended the run" in str(error))
        return results


def join_scores(results):
    return pd.concat([result.scores() for result in results.values()], ignore_index=True)


def assert_centralised(results, reference):
    found, expected = join_scores(results), reference.scores()
    assert_same_scores(found["score"], expected["score"])
    np.testing.assert_array_equal(found["flagged"], expected["flagged"])
    reasons = [reason for result in results.values() for reason in result.anomalies["reason"]]
    assert sorted(reasons) == sorted(reference.anomalies["reason"])
    for result in results.values():
        assert result.summary["exact"] == reference.summary["exact"]
        assert result.summary["features"] == reference.summary["features"]
        assert result.summary["federation"]["flagged"] == reference.summary["flagged"]
