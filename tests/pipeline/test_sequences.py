"""Sequence detectors."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import distad
from benchmarks.collective_scenes import make_markov_sequences, split_round_robin
from distad.cli.program import cli
from distad.detectors.collective.similarity import MAX_DISSIMILARITY
from tests.helpers import COLLECTIVE_DETECTORS, assert_same_scores

NAMES = ["sequence-window", "sequence-knn", "sequence-medoids"]
each_detector = pytest.mark.parametrize("name", NAMES)
FIXTURES = Path(__file__).parents[1] / "collective_models"
ANOMALOUS_SEQUENCE = [f"x{i}" for i in range(20)]
symbol_lists = st.lists(st.sampled_from(["a", "b", "7", "é", "a b", "[c]"]), max_size=7)


def get_default_strategy(name):
    return COLLECTIVE_DETECTORS[name].traits.strategy


def to_text_table(lists):
    return pd.DataFrame({"sequence": list(map(" ".join, lists))})


def to_event_table(lists, seed=0):
    events = [(f"k{i}", t, s) for i, symbols in enumerate(lists) for t, s in enumerate(symbols)]
    return pd.DataFrame(events, columns=["user", "at", "action"]).sample(frac=1, random_state=seed)


def create_sites(count=150):
    lists = make_markov_sequences(count)
    return {
        "a": lists[:90],
        "empty": [],
        "b": [*lists[90:-1], ANOMALOUS_SEQUENCE],
        "tiny": lists[-1:],
    }


def score_windows_naively(training, sequence, width):
    def list_windows(s):
        return [tuple(s[i : i + width]) for i in range(max(1, len(s) - width + 1))]

    counts = Counter(window for s in training for window in list_windows(s))
    return np.mean([1 / (1 + counts[window]) for window in list_windows(sequence)])


def compute_dissimilarity(a, b, metric):
    if metric == "manhattan":
        return 1 + sum(abs(a.count(symbol) - b.count(symbol)) for symbol in {*a, *b})
    table = np.zeros((len(a) + 1, len(b) + 1))
    for i, j in np.ndindex(len(a), len(b)):
        table[i + 1, j + 1] = max(table[i, j] + (a[i] == b[j]), table[i, j + 1], table[i + 1, j])
    if not table[-1, -1]:
        return 1 if a == b else MAX_DISSIMILARITY
    return math.sqrt(len(a) * len(b)) / table[-1, -1]


@settings(max_examples=25)
@given(st.lists(symbol_lists, max_size=8), st.lists(symbol_lists, max_size=4), st.integers(1, 5))
def test_window_scores_equal_a_counter(training, new, width):
    sites = {"a": [["a", "b"]], "b": training}
    model = distad.make_detector("sequence-window", window=width).fit(sites)
    expected = [score_windows_naively([["a", "b"], *training], sequence, width) for sequence in new]
    assert_same_scores(model.anomaly_score(new), expected)


@settings(max_examples=20)
@given(st.lists(symbol_lists, min_size=3, max_size=9), symbol_lists, st.integers(1, 3))
@pytest.mark.parametrize("metric", ["lcs", "manhattan"])
def test_knn_scores_equal_a_full_comparison(metric, lists, new, k):
    lists = [["a", "b"], *lists]
    sites, options = {"a": lists[:2], "b": lists[2:]}, {"n_neighbors": k, "metric": metric}
    result = distad.detect(sites, "sequence-knn", strategy="distributed-knn", **options)
    ranked = [sorted(compute_dissimilarity(a, b, metric) for b in lists) for a in [*lists, new]]
    assert_same_scores(result.scores()["score"], [line[k] for line in ranked[:-1]])
    distances = ranked[-1]
    expected = math.sqrt(distances[k - 1] * distances[k]) if distances[0] == 1 else distances[k - 1]
    assert_same_scores(result.detector.anomaly_score([new]), [expected])


def test_medoids_are_the_templates_and_never_the_outliers():
    templates = [list("abcdefgh"), list("stuvwxyz"), list("12345678")]
    lists = [t[:i] + t[i + 1 :] for t in templates for i in range(8)] * 3 + templates * 9
    model = distad.SequenceMedoids(n_clusters=4).fit(
        [*lists, ANOMALOUS_SEQUENCE, ANOMALOUS_SEQUENCE]
    )
    new = [list("abxdh"), list("z1234"), ANOMALOUS_SEQUENCE]
    expected = [min(compute_dissimilarity(s, t, "lcs") for t in templates) for s in new]
    assert_same_scores(model.anomaly_score(new), expected)


@each_detector
def test_every_strategy_and_split_gives_the_centralised_answer(name):
    sites = create_sites()
    central = distad.detect([s for lists in sites.values() for s in lists], name, top=3).scores()
    for strategy in set(COLLECTIVE_DETECTORS[name].traits.strategies) - {"local"}:
        result = distad.detect(sites, name, strategy=strategy, top=3, partition_bytes=4000)
        assert_same_scores(result.scores()["score"], central["score"])
        assert result.scores()["flagged"].equals(central["flagged"])
        assert result.anomalies.loc[0, ["site", "row", "verdict"]].tolist() == ["b", 59, "both"]
        assert result.summary["too_small_sites"] == ["empty", "tiny"]
        assert (result.summary["traffic"]["rows"] == 0) == (strategy == "model-exchange")


@each_detector
def test_local_models_are_each_sites_own_and_send_no_sequence(name):
    sites = create_sites()
    result = distad.detect(sites, name, strategy="local", partition_bytes=4000)
    scores = result.scores().groupby("site")["score"]
    assert_same_scores(scores.get_group("b"), distad.detect(sites["b"], name).scores()["score"])
    assert scores.get_group("tiny").isna().all()
    assert result.traffic["rows"].sum() == 0


def test_samples_do_not_depend_on_the_split():
    lists = make_markov_sequences(2500, length=8)
    sites = {"a": lists[:700], "b": lists[700:]}
    result = distad.detect(sites, "sequence-medoids", strategy="data-exchange", local=False)
    central = distad.detect(lists, "sequence-medoids")
    assert_same_scores(result.scores()["score"], central.scores()["score"])
    sampled = distad.detect(sites, "sequence-window", strategy="data-exchange", sample=100)
    assert (sampled.summary["traffic"]["rows"], sampled.summary["exact"]) == (100, False)


def test_only_locally_rare_sequences_are_sent_as_queries():
    sites = {"a": [list("abc")] * 50 + [list("cab")], "b": [list("abc")] * 50}
    result = distad.detect(sites, "sequence-knn", strategy="distributed-knn")
    assert result.summary["traffic"]["rows"] == 1


@each_detector
def test_events_on_worker_processes_equal_their_sequences(name, client, tmp_path):
    lists = {
        "a": make_markov_sequences(40),
        "b": [*make_markov_sequences(40, seed=1), ANOMALOUS_SEQUENCE],
    }
    for site, sequences in lists.items():
        (tmp_path / site).mkdir()
        for part, events in split_round_robin(to_event_table(sequences), 2).items():
            events.to_parquet(tmp_path / site / f"{part}.parquet")
    options = {"strategy": get_default_strategy(name), "top": 1}
    result = distad.detect(
        {site: tmp_path / site for site in lists},
        name,
        key="user",
        time="at",
        client=client,
        shared_pool=True,
        partition_bytes=10_000,
        **options,
    )
    expected = distad.detect(lists, name, **options).scores().set_index(["site", "row"])["score"]
    for (site, source), scores in result.scores().groupby(["site", "source"]):
        numbers = pd.read_parquet(source)["user"].str[1:].astype(int)
        assert_same_scores(scores["score"], expected[site][numbers])
    assert result.anomalies[["site", "key", "length"]].to_numpy().tolist() == [["b", "k40", 20]]


def test_events_with_gaps_are_counted_and_ties_keep_their_order():
    events = pd.DataFrame(
        {
            "user": [1, 2, 1, 2, None, 1, 2, 1],
            "at": [5, 1, 5, 0, 1, None, 3, 4],
            "action": ["b", "b", "c", "a", "x", "x", None, "a"],
        }
    )
    result = distad.detect(events, "sequence-window", key="user", time="at")
    assert result.summary["incomplete_rows"] == result.scores()["score"].isna().sum() == 3
    same = result.detector.anomaly_score([list("abc"), list("ab"), list("acb")])
    assert same.tolist() == [0.5, 0.5, 1]


def test_kept_symbols_are_listed_in_order_and_count_as_rows():
    sites = {
        "a": to_event_table(make_markov_sequences(50)),
        "b": to_event_table([*make_markov_sequences(50, seed=1), ANOMALOUS_SEQUENCE]),
    }
    options = {"key": "user", "time": "at", "top": 1}
    assert "action" not in distad.detect(sites, "sequence-window", **options).anomalies
    result = distad.detect(sites, "sequence-window", keep="action", **options)
    assert result.anomalies["action"].tolist() == [" ".join(ANOMALOUS_SEQUENCE)]
    assert result.summary["traffic"]["rows"] == 1 + len(result.local_only)
    assert distad.score(result.detector, [ANOMALOUS_SEQUENCE, ["a"]]).scores()[
        "score"
    ].tolist() == [0.5, 1]


def test_a_site_column_splits_either_kind_of_table():
    lists = make_markov_sequences(60)
    expected = distad.detect(lists, "sequence-window").scores()["score"]
    text = to_text_table(lists).assign(plant=["p", "q", "q"] * 20)
    result = distad.detect(text, "sequence-window", site_column="plant")
    assert_same_scores(result.scores()["score"], expected)
    events = to_event_table(lists)
    numbers = events["user"].str[1:].astype(int)
    options = {"site_column": "plant", "key": "user", "time": "at", "partition_bytes": 9000}
    result = distad.detect(events.assign(plant=numbers % 3), "sequence-window", **options)
    assert_same_scores(result.scores()["score"], expected[numbers])


def test_every_form_of_a_sequence_gives_the_same_scores(tmp_path):
    numbers = np.random.default_rng(0).integers(4, size=(30, 6))
    words = numbers.astype(str).tolist()
    model = distad.make_detector("sequence-window").fit(words)
    frame = pd.DataFrame({"id": range(30), "sequence": words})
    frame.to_json(tmp_path / "s.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "lists.csv", index=False)
    frame.to_parquet(tmp_path / "s.parquet")
    to_text_table(words).to_csv(tmp_path / "text.csv")
    forms = [
        numbers,
        numbers.tolist(),
        (1.0 * numbers).tolist(),
        to_text_table(words),
        *tmp_path.iterdir(),
    ]
    forms += [pa.table({"x": numbers.tolist()}), {"a": words[:9], "b": numbers[9:].tolist()}]
    for form in forms:
        assert_same_scores(
            model.anomaly_score(form), [score_windows_naively(words, s, 4) for s in words]
        )


@pytest.mark.parametrize("name", ["sequence-window", "sequence-medoids"])
def test_a_sequence_common_only_at_a_small_site_is_global_only(name):
    sites = {"a": [list("abcdef")] * 3000, "b": [list("abcdef")] * 5 + [list("uvwxyz")] * 15}
    result = distad.detect(sites, name, strategy=get_default_strategy(name))
    assert result.anomalies["verdict"].tolist() == ["global-only"] * 15
    assert result.anomalies["row"].tolist() == list(range(5, 20))


def test_a_locally_rare_sequence_is_local_only():
    sites = {"a": [list("abcdef")] * 99 + [list("uvwxyz")], "b": [list("uvwxyz")] * 100}
    result = distad.detect(sites, "sequence-window")
    assert result.anomalies.empty
    line = result.local_only.loc[0, ["site", "row", "reason"]].tolist()
    assert line == ["a", 99, "symbols 1-4 seen once; 3 of 3 windows as rare"]


@each_detector
def test_null_sequences_stay_within_twice_alpha(name):
    lists = make_markov_sequences(1500)
    model = distad.make_detector(name, alpha=0.02).fit({"a": lists[:500], "b": lists[500:]})
    assert 0.005 < np.mean(model.predict(make_markov_sequences(1500, seed=1)) == -1) <= 0.04
    assert 0 < distad.detect(lists, name, alpha=0.02).summary["flagged"] <= 30
    assert distad.detect(lists, name).summary["flagged"] <= 7


@pytest.mark.parametrize(("name", "min_auroc"), [("sequence-window", 0.98), ("sequence-knn", 0.97)])
def test_accuracy_on_hdfs(name, min_auroc, public_data):
    table = pd.read_parquet(public_data / "sequences" / "hdfs.parquet")
    normal, held_out = (
        table.query("split == 'train' and label == 0"),
        table.query("split != 'train'"),
    )
    model = distad.fit(split_round_robin(normal, 4), name, strategy=get_default_strategy(name))
    scores = distad.make_detector(name).fit(normal).anomaly_score(held_out)
    result = distad.score(model, split_round_robin(held_out, 1), label="label")
    assert_same_scores(result.scores()["score"], scores)
    assert result.summary["metrics"]["auroc"] == pytest.approx(
        roc_auc_score(held_out["label"], scores)
    )
    assert result.summary["metrics"]["auroc"] >= min_auroc


@each_detector
def test_models_save_and_those_of_the_first_format_still_load(name, tmp_path):
    model = distad.make_detector(name).fit(create_sites())
    model.save(tmp_path / "m")
    new = [*make_markov_sequences(5, seed=1), ANOMALOUS_SEQUENCE]
    assert_same_scores(distad.load(tmp_path / "m").anomaly_score(new), model.anomaly_score(new))
    stored = json.loads((FIXTURES / "expected.json").read_text())
    old = distad.load(FIXTURES / f"{name}.distad")
    assert_same_scores(old.anomaly_score(stored["sequences"]), stored[name])


def test_a_model_with_out_of_range_offsets_is_rejected(tmp_path):
    model = distad.SequenceMedoids().fit(make_markov_sequences(30))
    model.medoids_.sequences.starts[-1] += 10**6
    model.save(tmp_path / "m")
    with pytest.raises(distad.InputError, match="damaged"):
        distad.load(tmp_path / "m")


def test_the_commands_fit_score_and_detect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    to_event_table(make_markov_sequences(80)).to_csv("a.csv", index=False)
    to_event_table([*make_markov_sequences(80, seed=1), ANOMALOUS_SEQUENCE]).replace(
        "k80", "<i>k</i>"
    ).to_csv("b.csv", index=False)
    roles = "--detector sequence-window --key user --time at"
    for command in (
        f"fit a.csv {roles} --model m",
        "score m b.csv --top 1 --out scored",
        f"detect a.csv b.csv {roles} --top 1 --scores --out found",
    ):
        done = CliRunner().invoke(cli, command.split())
        assert done.exit_code == 0, done.output
    assert "flagged 1 of 161 sequences" in done.output
    for directory in ("scored", "found"):
        assert pd.read_csv(f"{directory}/anomalies.csv")["key"].tolist() == ["<i>k</i>"]
        page = Path(directory, "report.html").read_text()
        assert "Flagged sequences" in page and "<i>k" not in page
        # Symbols show unasked only where there is one site.
        assert ("x1 x2" in page) == (directory == "scored")
    assert pd.read_parquet("found/scores")["flagged"].sum() == len(ANOMALOUS_SEQUENCE)


@pytest.mark.parametrize(
    ("data", "name", "options", "message"),
    [
        (create_sites(), "sequence-knn", {}, "name a `strategy`: distributed-knn, data-exchange"),
        (create_sites(), "sequence-medoids", {}, "name a `strategy`: data-exchange, centralised"),
        (to_event_table([ANOMALOUS_SEQUENCE]), "sequence-window", {}, "name it with `columns`"),
        (
            to_event_table([ANOMALOUS_SEQUENCE]),
            "sequence-window",
            {"columns": "action"},
            "name its `key`",
        ),
        (
            to_event_table([ANOMALOUS_SEQUENCE]),
            "sequence-window",
            {"columns": "action", "time": "at"},
            "needs `key`",
        ),
        (
            to_text_table([ANOMALOUS_SEQUENCE]).assign(k=1),
            "sequence-window",
            {"key": "k"},
            "drop `key`",
        ),
        (
            pa.table({"s": [ANOMALOUS_SEQUENCE], "k": [1]}),
            "sequence-window",
            {"key": "k"},
            "a single value a row",
        ),
        ([ANOMALOUS_SEQUENCE, "a b"], "sequence-window", {}, "must be a list"),
        ([ANOMALOUS_SEQUENCE], "sequence-window", {"window": 0}, "window must be"),
        ([ANOMALOUS_SEQUENCE], "sequence-window", {"period": 3}, "`period` does not apply"),
        ([ANOMALOUS_SEQUENCE], "sequence-knn", {}, "at least 2 sequences"),
        ([ANOMALOUS_SEQUENCE], "sequence-knn", {"metric": "euclidean"}, "lcs, manhattan"),
    ],
)
def test_bad_input_names_its_cause(data, name, options, message):
    with pytest.raises(distad.InputError, match=message):
        distad.detect(data, name, **options)


@pytest.mark.parametrize("name", ["sequence-window", "sequence-knn", "sequence-medoids"])
@pytest.mark.parametrize("has_events", [False, True])
def test_fit_learns_from_the_sequences_labelled_normal(name, has_events):
    rng = np.random.default_rng(0)
    symbols = [[*rng.choice(list("xyz" if i % 3 else "abc"), 6)] for i in range(90)]
    table = pd.DataFrame({"sequence": symbols, "session": range(90)})
    table["fault"] = (table["session"] % 3 == 0).astype(int)
    normal, options = table[table["fault"] == 0], {"columns": "sequence"}
    if has_events:
        table, normal = table.explode("sequence"), normal.explode("sequence")
        table["fault"] *= ~table["session"].duplicated()  # Only the first event is marked.
        options["key"] = "session"
    sites = {"eu": table[table["session"] < 40], "us": table[table["session"] >= 40]}
    model = distad.fit(sites, name, label="fault", strategy="data-exchange", **options)
    expected = distad.fit(normal, name, **options)
    assert model.limit_ == pytest.approx(expected.limit_)
    np.testing.assert_allclose(model.anomaly_score(table), expected.anomaly_score(table))
