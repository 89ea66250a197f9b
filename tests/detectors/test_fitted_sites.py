"""A model with `--context site` refuses sites that it was not fitted on."""

import numpy as np
import pytest

import distad
from tests.helpers import as_frame, detect, make_correlated, write_sites

SITES = {
    "eu": make_correlated(300, 2),
    "us": make_correlated(300, 2, 1) + 9,
    "tiny": make_correlated(8, 2, 2),
}


@pytest.mark.parametrize("name", ["zscore", "conditional", "knn"])
def test_renamed_files_are_refused_until_they_are_named(name, tmp_path):
    model, options = tmp_path / "model", {"strategy": "distributed-knn"} if name == "knn" else {}
    distad.fit(write_sites(tmp_path, SITES), name, context="site", model=model, **options)
    dated = write_sites(tmp_path, {f"{site}-2027-01": rows for site, rows in SITES.items()})
    with pytest.raises(distad.InputError, match=r"eu-2027-01, us-2027-01.*eu, us, tiny.*NAME=PATH"):
        distad.score(model, list(dated.values()), **options)
    named = [f"{site}={path}" for site, path in zip(SITES, dated.values(), strict=True)]
    assert distad.score(model, named[1:], **options).summary["rows"] == 308


@pytest.mark.parametrize("strategy", ["model-exchange", "centralised"])
def test_a_site_too_small_for_a_model_uses_the_pooled_one(strategy):
    frames = {name: as_frame(rows) for name, rows in SITES.items()}
    model = detect(frames, "zscore", context="site", strategy=strategy).detector
    pooled = distad.fit(frames, "zscore").anomaly_score(frames["tiny"])
    np.testing.assert_allclose(model.anomaly_score({"tiny": frames["tiny"]}), pooled)
    for unknown in ({"asia": frames["tiny"]}, frames["tiny"]):
        with pytest.raises(distad.InputError, match="was not fitted on"):
            model.anomaly_score(unknown)


def test_one_unnamed_table_and_a_column_named_site_still_score():
    frame = as_frame(SITES["eu"])
    assert len(distad.fit(frame, "zscore", context="site").anomaly_score(frame)) == 300
    model = distad.fit({"old": frame.assign(site="a")}, "zscore", context="site")
    assert len(model.anomaly_score({"new": frame.assign(site="b")})) == 300


def test_a_model_that_records_no_sites_still_scores(tmp_path):
    model = distad.fit(SITES, "zscore", context="site")
    del model.fitted_sites_
    model.save(tmp_path / "model")
    assert distad.score(tmp_path / "model", {"new": SITES["eu"]}).summary["rows"] == 300
