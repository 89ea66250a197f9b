"""What the store's operator and a curious site can learn. Each audit has a positive control."""

import itertools
import struct
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distad
from distad.aggregation.terms import Vector
from distad.federation.encryption import decrypt_payload
from distad.federation.identity import parse_public_key
from distad.federation.member import Member
from distad.federation.messages import Message, split_fields
from distad.federation.secure_sums import SecureSums
from distad.federation.store import Store
from tests.helpers import as_frame, make_correlated

SIZE = 200


def create_sites(**columns):
    frame = as_frame(make_correlated(3 * SIZE, 3)).add_prefix("pressure_").assign(**columns)
    return {f"s{i}": frame[i * SIZE :][:SIZE].reset_index(drop=True) for i in range(3)}


def mark_rows(*positions):
    return np.isin(np.arange(3 * SIZE), positions)


@pytest.fixture
def learned(monkeypatch):
    """Every result that site s0 learns, as (label, value), by run."""
    entries, record = defaultdict(list), Member._record

    def record_result(member, verb, label, value):
        if member.site == "s0" and verb.startswith("learned"):
            entries[member.run].append((label, value))
        record(member, verb, label, value)

    monkeypatch.setattr(Member, "_record", record_result)
    return entries


@pytest.fixture
def secrets(monkeypatch):
    """Each site's keys and, by round, its unmasked vector."""
    keys, vectors, exchange = {}, defaultdict(dict), SecureSums.exchange

    def record_terms(sums, terms):
        channel = sums._channel
        keys[channel.site] = sums._keys
        vectors[channel.round_number][channel.site] = Vector.from_terms(terms)
        return exchange(sums, terms)

    monkeypatch.setattr(SecureSums, "exchange", record_terms)
    return keys, vectors


def read_payload(consortium, keys, sender, round_number):
    path = Store(str(consortium.exchange), consortium.run).get_path(round_number, sender)
    public_key = parse_public_key(consortium.keys[sender])
    message = Message.verify(Path(path).read_bytes(), public_key, consortium.run, sender)
    return decrypt_payload(message.body, keys, consortium.names.index(sender), round_number)


def test_the_store_holds_no_name_category_or_value(consortium, secrets):
    sites = create_sites(diagnosis=["influenza", "fracture", "migraine"] * SIZE)
    consortium.complete(sites, columns="pressure_c0,pressure_c1,diagnosis", top=3)
    files = sorted(consortium.exchange.iterdir())
    stored = b"".join(path.name.encode() + path.read_bytes() for path in files)
    for word in ("pressure", "diagnosis", "influenza", "fracture", "migraine", "columns"):
        assert word.encode() not in stored
    cells = pd.concat(sites.values())["pressure_c0"]
    for value in (cells.min(), cells.max(), *cells[:20]):
        assert struct.pack("<d", value)[2:] not in stored
        assert repr(abs(float(value)))[:9].encode() not in stored
    frequencies = np.bincount(np.frombuffer(stored, np.uint8)) * 256 / len(stored)
    assert np.abs(frequencies - 1).max() < 0.1
    assert b"pressure_c0" in read_payload(consortium, secrets[0]["s0"], "s1", 1)


def test_one_sites_keys_open_the_total_and_no_other_summary(consortium, secrets):
    consortium.complete(create_sites(), local=False)
    keys, vectors = secrets[0]["s0"], secrets[1]
    rounds = [number for number in vectors if len(vectors[number]["s1"].to_bytes()) > 1000]
    assert len(rounds) > 10
    masks = set()
    for number in rounds:
        plain, unmasked = vectors[number], {}
        zero = Vector(bytes(len(plain["s0"].added)), bytes(len(plain["s0"].xored)))
        for index, site in ((1, "s1"), (2, "s2")):
            layout, data = split_fields(read_payload(consortium, keys, site, number))[:2]
            pair = type(keys)(0, {index: keys.secrets[index]}, keys.transcript)
            known_mask = pair.apply_masks(zero, b"%d" % number, layout)
            unmasked[site] = Vector.from_bytes(data, len(zero.added)).combine([known_mask])
            mask = unmasked[site].combine([], [plain[site]]).to_bytes()
            assert abs(np.unpackbits(np.frombuffer(mask, np.uint8)).mean() - 0.5) < 0.04
        masks.add(mask[:16])
        assert unmasked["s1"].combine([unmasked["s2"]]) == plain["s1"].combine([plain["s2"]])
    assert len(masks) == len(rounds)


# In each case, row 300 is the only one of its kind outside site s0, and is not an anomaly.
IS_RARE = mark_rows(*range(80), 300)
EXPOSURES = {
    "sparse column": ("mahalanobis", {"bonus": 1.0 * IS_RARE}, {}),
    "sparse column in auto": ("auto", {"bonus": 1.0 * IS_RARE}, {}),
    "rare category": ("auto", {"ward": np.where(IS_RARE, "burns", "general")}, {}),
    "rare segment": ("zscore", {"ward": np.where(IS_RARE, "a", "b")}, {"context": "ward"}),
    "lone empty cell": ("pca", {"dose": np.where(IS_RARE, np.nan, np.cos(np.arange(600)))}, {}),
    "lone empty cell in a segment": (
        "ecod",
        {
            "ward": ["a", "b", "b", "b"] * 150,
            "dose": np.where(mark_rows(*range(0, 60, 4), 300), np.nan, np.cos(np.arange(600))),
        },
        {"context": "ward"},
    ),
    "sparse in a segment": (
        "mahalanobis",
        {"ward": ["a", "b"] * 300, "bonus": 1.0 * (IS_RARE | (np.arange(600) % 4 == 1))},
        {"context": "ward"},
    ),
}


@pytest.mark.parametrize("case", EXPOSURES)
def test_no_total_depends_on_an_unflagged_row_that_is_alone_in_a_subset(consortium, learned, case):
    name, columns, options = EXPOSURES[case]

    def observe_run(cells, **more_options):
        sites = create_sites(**columns)
        sites["s1"].iloc[100, :3] = cells
        results = consortium.complete(sites, name, local=False, **options, **more_options)
        assert not results["s1"].scores()["flagged"][100]
        view = [(label, np.array(value).tolist()) for label, value in learned[consortium.run]]
        return view, results["s1"].summary

    view, summary = observe_run([0.1, 0.2, 0.3])
    assert view == observe_run([-0.4, 0.1, -0.2])[0]
    assert not summary["exact"]
    assert summary["federation"]["own_rows_left_out"] == 1
    view, summary = observe_run([0.1, 0.2, 0.3], allow_rows=True)
    assert view != observe_run([-0.4, 0.1, -0.2], allow_rows=True)[0]
    assert summary["exact"]


def create_sites_with_one_rare_category(cells):
    wards = [f"ward {index % 30}" for index in range(3 * SIZE)]
    sites = create_sites(ward=np.where(mark_rows(300), "burns", wards))
    sites["s1"].iloc[100, :3] = cells
    return sites


def test_the_only_row_outside_the_frequent_categories_is_left_out(consortium, learned):
    """Its sums would be the total less the sums of all frequent categories."""

    def observe_products(cells):
        sites = create_sites_with_one_rare_category(cells)
        results = consortium.complete(sites, top=1, local=False)
        assert results["s1"].summary["federation"]["own_rows_left_out"] == 1
        return [v.tolist() for label, v in learned[consortium.run] if "weighted_products" in label]

    products = observe_products([0.1, 0.2, 0.3])
    assert products
    assert products == observe_products([-0.4, 0.1, -0.2])


def test_a_row_that_is_alone_only_in_the_sample_is_left_out(consortium):
    drawn = np.sort(np.random.default_rng(0).choice(600 // 8, 160 // 8, replace=False))
    undrawn = np.setdiff1d(np.arange(25, 75), drawn)
    lone = 8 * drawn[drawn >= 25][0]
    sites = create_sites(bonus=1.0 * mark_rows(*range(0, SIZE, 2), lone, *(8 * undrawn)))
    results = consortium.complete(sites, max_samples=160, local=False)
    counts = [result.summary["federation"]["own_rows_left_out"] for result in results.values()]
    assert sum(counts) == 1


def test_an_exposed_anomaly_is_flagged_but_not_fitted(consortium):
    sites = create_sites(bonus=1.0 * mark_rows(300))
    result = consortium.complete(sites, "mahalanobis")["s1"]
    assert result.scores()["flagged"][100] and not result.summary["exact"]
    assert result.summary["federation"]["own_rows_left_out"] == 1
    assert "at positions [100]" in (consortium.directory / "s1.key.run0.log").read_text()


def test_an_ordinary_row_in_a_category_of_its_own_is_not_fitted(consortium):
    sites = create_sites_with_one_rare_category([0.1, 0.2, 0.3])
    result = consortium.complete(sites, local=False)["s1"]
    assert result.summary["federation"]["own_rows_left_out"] == 1


def test_no_total_depends_on_an_ignored_column(consortium, learned):
    def observe_run(seed):
        numbers = np.random.default_rng(seed).integers(1000, size=3 * SIZE)
        columns = {"salary": numbers, "account": numbers + 2 ** (60 + seed)}
        columns["surname"] = [f"name {number}" for number in numbers]
        consortium.complete(create_sites(**columns), ignore=list(columns), local=False)
        return [(label, np.array(value).tolist()) for label, value in learned[consortium.run]]

    assert observe_run(0) == observe_run(1)


def count_isolated_rows(entries):
    """The differences between two totals that are one row's (weight, sums, squares) or products."""
    totals, count = defaultdict(list), 0
    for label, value in entries:
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            totals[label].append(value)
    for label, values in totals.items():
        for first, second in itertools.combinations(values, 2):
            difference = first - second
            if label.endswith("[3, 3]"):
                count += np.linalg.matrix_rank(difference.reshape(3, 3), rtol=1e-6) == 1
            elif label.endswith(", 7]"):
                weights, sums, squares = np.hsplit(difference.reshape(-1, 7), [1, 4])
                is_row = np.isclose(sums**2, weights * squares, 1e-9, 0).all(axis=1)
                count += np.sum(is_row & (np.abs(weights[:, 0]) > 1e-9))
    return count, sum(len(values) > 1 for values in totals.values())


def test_differencing_finds_no_row_in_auto_and_finds_rows_where_consent_is_needed(
    consortium, learned
):
    sites = create_sites()
    consortium.complete(sites, local=False)
    row_count, compared_count = count_isolated_rows(learned[consortium.run])
    assert row_count == 0 < compared_count
    for error in consortium.attempt(sites, "kmeans").values():
        assert "compute single rows" in str(error)
    consortium.complete(sites, "kmeans", allow_rows=True, local=False)
    assert count_isolated_rows(learned[consortium.run])[0] > 0


def test_correlate_sums_a_bucket_only_where_three_sites_have_readings(consortium, learned):
    times = np.arange(SIZE)
    sites = {site: frame.assign(t=times) for site, frame in create_sites().items()}
    sites["s2"] = sites["s2"][50:]
    consortium.complete(sites, function=distad.correlate, time="t", columns="pressure_c0")
    entries = learned[consortium.run]
    (totals,) = [v for label, v in entries if f"[{SIZE}, 1]" in label and v.dtype.kind == "f"]
    assert not totals[:50].any()
    assert totals[50:].all()


def test_the_log_has_what_a_site_contributed_and_learned(consortium):
    results = consortium.complete(create_sites(), "zscore")
    path = Path(results["s0"].summary["federation"]["log"])
    text, traffic = path.read_text(), results["s0"].summary["traffic"]
    assert "contributed summarise_input: rows [] = [200]" in text
    assert "learned the sum of summarise_input: rows [] = [600]" in text
    assert "learned each site's row count = [200, 200, 200]" in text
    assert text.count(" Round ") == traffic["rounds"]
    assert path.stat().st_mode & 0o777 == 0o600
    written = sum(file.stat().st_size for file in consortium.exchange.iterdir())
    assert written == sum(result.traffic["bytes"].sum() for result in results.values())


def test_an_existing_log_becomes_private(consortium, tmp_path):
    path = tmp_path / "existing.log"
    path.write_text("earlier line\n")
    path.chmod(0o644)
    consortium.complete(create_sites(), "zscore", by_site={"s0": {"federation_log": path}})
    assert path.read_text().startswith("earlier line\n")
    assert path.stat().st_mode & 0o777 == 0o600
