"""Bad messages, keys, files and options end in an error that names the cause, and no output."""

import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

import distad
from distad import InputError, SiteError
from distad.cli.program import cli
from distad.federation import channel, secure_sums
from distad.federation.encryption import decrypt_payload, encrypt_payload
from distad.federation.keys import PairKeys
from distad.federation.messages import InvalidMessage, Kind, Message, join_fields, split_fields
from distad.federation.store import Store
from distad.pipeline.federated import fitting
from tests.federation.consortium import Consortium
from tests.helpers import as_frame, split, with_outliers

SITES = {site: as_frame(rows) for site, rows in split(with_outliers(90, 2), [30, 60]).items()}
KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
SIGNED = Message(Kind.ROUND, 3, bytes(32), b"payload").sign(KEY, "run", "s0")


def collect_errors(consortium, sites=SITES, by_site=None, **options):
    """Each site's error message. No site may write its output."""
    outputs = {site: consortium.directory / f"out-{site}" for site in sites}
    by_site = {site: {"out": outputs[site]} | (by_site or {}).get(site, {}) for site in sites}
    errors = consortium.attempt(sites, by_site=by_site, **{"detector": "zscore"} | options)
    assert all(isinstance(error, InputError | SiteError) for error in errors.values()), errors
    assert not any(path.exists() for path in outputs.values())
    return {site: str(error) for site, error in errors.items()}


def alter_message(monkeypatch, round_number, alter):
    """The store holds `alter(data, store)` in place of site s1's message in that round."""
    write = Store.write

    def write_altered(store, number, site, data):
        is_target = (number, site) == (round_number, "s1")
        write(store, number, site, alter(data, store) if is_target else data)

    monkeypatch.setattr(Store, "write", write_altered)


def read_file(store, round_number, site):
    return Path(store.get_path(round_number, site)).read_bytes()


def forge_message(data, store):
    return Message(Kind.ROUND, 3, data[13:45], data[49:-64]).sign(KEY, "run0", "s1")


ALTERATIONS = {
    "forged": (forge_message, "has an invalid signature"),
    "bit flipped": (lambda d, _: d[:80] + bytes([d[80] ^ 1]) + d[81:], "has an invalid signature"),
    "extended": (lambda data, _: data + b"\0", "has an invalid signature"),
    "other round": (lambda _, store: read_file(store, 2, "s1"), "is replayed from round 2"),
    "other site": (lambda _, store: read_file(store, 2, "s0"), "has an invalid signature"),
    "other format": (lambda *_: b"<html>", "is not in distad's format"),
}


@pytest.mark.parametrize("case", ALTERATIONS)
def test_an_altered_message_stops_every_site(consortium, monkeypatch, case):
    alter, cause = ALTERATIONS[case]
    alter_message(monkeypatch, 3, alter)
    errors = collect_errors(consortium)
    assert f"the message of site 's1' in round 3 {cause}" in errors["s0"]
    assert "no valid message from site 's1'" in errors["s1"]


@pytest.mark.parametrize("round_number", [0, 3])
def test_a_message_from_an_earlier_run_of_the_same_name_is_refused(
    consortium, monkeypatch, round_number
):
    consortium.complete(SITES, "zscore", run="again")
    earlier = read_file(Store(str(consortium.exchange), "again"), round_number, "s1")
    consortium.exchange.rename(consortium.directory / "archive")
    alter_message(monkeypatch, round_number, lambda *_: earlier)
    assert "replayed" in collect_errors(consortium, run="again")["s0"]


class Clock:
    """Stands for `time` in the channel: each pause counts as a thousand times its length."""

    def __init__(self):
        self._state = threading.local()

    def monotonic(self):
        return getattr(self._state, "now", 0.0)

    def sleep(self, seconds):
        time.sleep(seconds / 1000 + 0.002)
        self._state.now = self.monotonic() + seconds


@pytest.fixture
def clock(monkeypatch):
    distad.detect(SITES, "zscore")  # Compiling a kernel would count as a wait.
    monkeypatch.setattr(channel, "time", clock := Clock())
    return clock


@pytest.mark.parametrize("size", [0, 20, -1])
def test_a_truncated_message_is_named_at_the_timeout(consortium, monkeypatch, clock, size):
    alter_message(monkeypatch, 2, lambda data, _: data[:size])
    errors = collect_errors(consortium, site_timeout=600, by_site={"s1": {"site_timeout": 1e5}})
    assert "the message of site 's1' in round 2 is truncated or half-written" in errors["s0"]


def test_a_message_that_is_written_slowly_is_awaited(consortium, monkeypatch):
    def write_half_first(data, store):
        Path(store.get_path(2, "s1")).write_bytes(data[:100])
        time.sleep(0.2)
        return data

    alter_message(monkeypatch, 2, write_half_first)
    assert consortium.complete(SITES, "zscore")["s0"].summary["exact"]


def test_a_site_that_never_starts_is_named_within_the_timeout(consortium, clock):
    def detect_and_time(*arguments, **options):
        try:
            return distad.detect(*arguments, **options)
        finally:
            assert clock.monotonic() == pytest.approx(600)

    present = {site: SITES[site] for site in ("s0", "s1")}
    for error in collect_errors(
        consortium, present, function=detect_and_time, site_timeout=600
    ).values():
        assert error.startswith("site 's2' did not start (the site timeout is 600 s)")
    late = collect_errors(consortium, {"s2": SITES["s2"]}, run=consortium.run)
    assert "no valid message from site 's2'" in late["s2"]


def test_a_site_that_is_killed_is_named(consortium, monkeypatch, clock):
    write = Store.write

    def write_until_killed(store, round_number, site, data):
        if site == "s1" and round_number >= 3:
            raise SiteError("killed")
        write(store, round_number, site, data)

    monkeypatch.setattr(Store, "write", write_until_killed)
    errors = collect_errors(consortium, site_timeout=600)
    assert errors["s0"].startswith("site 's1' sent nothing in round 3")


def test_sites_may_start_an_hour_apart(consortium, monkeypatch, clock):
    has_waited, sleep = threading.Event(), clock.sleep

    def sleep_and_signal(seconds):
        sleep(seconds * 10)
        if clock.monotonic() > 3600:
            has_waited.set()

    def detect_late(data, *arguments, **options):
        assert data is not SITES["s2"] or has_waited.wait(60)
        return distad.detect(data, *arguments, **options)

    monkeypatch.setattr(clock, "sleep", sleep_and_signal)
    results = consortium.complete(SITES, "zscore", function=detect_late, site_timeout=86_400)
    assert results["s2"].summary["federation"]["rows"] == 90


def test_a_local_failure_is_reported_without_its_cause(consortium):
    sites = SITES | {"s1": SITES["s1"] - 100}
    sites |= {site: SITES[site] + 100 for site in ("s0", "s2")}
    errors = collect_errors(consortium, sites, detector="chi-square")
    assert "Negative values" in errors["s1"]
    assert "site 's1' ended the run" in errors["s0"]
    assert "Negative" not in errors["s0"]


def test_sites_that_ask_for_different_sums_stop(consortium, monkeypatch):
    count_above = fitting.count_above

    def count_twice_at_one_site(scored, limit):
        count = 1 + (scored.session.federation.site == "s1")
        return fitting.gather(*(count_above(scored, limit) for _ in range(count)))

    monkeypatch.setattr(fitting, "count_above", count_twice_at_one_site)
    assert "site 's1' in round 5 is for other sums" in collect_errors(consortium)["s0"]


def test_a_run_name_is_used_once(consortium):
    consortium.complete(SITES, "zscore", run="once")
    files = {path: path.read_bytes() for path in consortium.exchange.iterdir()}
    for error in collect_errors(consortium, run="once").values():
        assert "already taken part in a run named 'once'" in error
    assert files == {path: path.read_bytes() for path in consortium.exchange.iterdir()}


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({"detector": "mahalanobis"}, "detector"),
        ({"top": 3}, "top"),
        ({"alpha": 0.2}, "alpha"),
        ({"ignore": "c1"}, "ignore"),
        ({"allow_rows": True}, "allow_rows"),
    ],
)
def test_other_options_are_named_before_any_sum(consortium, options, setting):
    errors = collect_errors(consortium, by_site={"s1": options})
    assert f"site 's1' has another `{setting}`" in errors["s0"]
    assert f"site 's0' has another `{setting}`" in errors["s1"]
    assert "contributed" not in (consortium.directory / "s0.key.run0.log").read_text()


def test_other_columns_are_named(consortium):
    errors = collect_errors(consortium, SITES | {"s2": SITES["s2"].rename(columns={"c1": "dose"})})
    assert errors["s0"].endswith(
        "'s2' has other columns than this site: it also has dose, and it lacks c1"
    )


def test_another_version_is_named(consortium, monkeypatch):
    state = threading.local()

    class Version(str):
        def encode(self):
            return b"9.9" if state.is_newer else super().encode()

    def detect(data, *arguments, **options):
        state.is_newer = data is SITES["s1"]
        return distad.detect(data, *arguments, **options)

    monkeypatch.setattr(secure_sums, "VERSION", Version(distad.__version__))
    assert "site 's1' runs distad 9.9" in collect_errors(consortium, function=detect)["s0"]


def test_a_wrong_key_is_named(consortium, tmp_path):
    public_key = distad.keygen(tmp_path / "new.key")
    identity = {"identity": tmp_path / "new.key"}
    errors = collect_errors(consortium, {"s1": SITES["s1"]}, **identity)
    assert f"lists no site with the key in {tmp_path / 'new.key'}" in errors["s1"]
    assert not consortium.exchange.exists()
    other_file = tmp_path / "other.yaml"
    other_file.write_text(consortium.file.read_text().replace(consortium.keys["s1"], public_key))
    errors = collect_errors(consortium, by_site={"s1": identity | {"federation": other_file}})
    assert "site 's1' in round 0 has an invalid signature" in errors["s0"]
    assert "has another federation file" in errors["s1"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"detector": "esd"}, "most extreme cells"),
        ({"detector": "knn"}, "compares rows with rows"),
        ({"detector": "pca", "rank": 1}, "own axes"),
        ({"detector": "ewma", "time": "c0"}, "each site's own results"),
        ({"detector": "network-pca"}, "each site's own results"),
        ({"detector": "mcd"}, "compute single rows"),
        ({"detector": "gmm", "context": "c0"}, "compute single rows"),
        ({"strategy": "centralised"}, "only totals cross"),
        ({"context": "site"}, "one site's summary"),
        ({"site_column": "c0"}, "does not apply"),
        ({"allow_missing": "s1"}, "does not apply"),
        ({"run": "../up"}, "letters, digits"),
        ({"identity": None}, "must be given together"),
    ],
)
def test_what_cannot_be_protected_is_refused_before_anything_is_sent(consortium, options, cause):
    assert cause in collect_errors(consortium, {"s0": SITES["s0"]}, **options)["s0"]
    assert not consortium.exchange.exists()


def test_a_tiny_site_several_sources_and_novelty_are_refused(consortium):
    assert "fewer than 5 rows" in collect_errors(consortium, {"s0": SITES["s0"][:4]})["s0"]
    assert "has one DATA" in collect_errors(consortium, {"s0": SITES})["s0"]
    errors = consortium.attempt({"s0": SITES["s0"]}, function=distad.fit, label="c0")
    assert "compute single rows" in str(errors["s0"])
    assert not consortium.exchange.exists()


def test_two_sites_must_say_so(tmp_path):
    sites = {site: SITES[site] for site in ("s0", "s1")}
    consortium = Consortium(tmp_path, sites)
    assert "`min-sites: 2` accepts that" in collect_errors(consortium, sites)["s0"]
    consortium.file.write_text(consortium.file.read_text() + "min-sites: 2\n")
    assert consortium.complete(sites, "zscore")["s1"].summary["sites"] == {"s0": 30, "s1": 30}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("s1:", "s0:", "repeated key"),
        ("sites:", "site:", "the keys are exchange, sites, min-sites"),
        ("s1: ed25519:", "s1: ed25519:A", "site 's1' needs the public key"),
        ("exchange: exchange", "exchange: [s3://KEY:SECRET@bucket", "invalid YAML"),
        ("exchange: exchange", "exchange: s0.key/x", "cannot be used"),
        ("exchange: exchange", "min-sites: 1\nexchange: e", "2 or more"),
    ],
)
def test_a_bad_federation_file_is_explained(consortium, old, new, cause):
    consortium.file.write_text(consortium.file.read_text().replace(old, new))
    error = collect_errors(consortium, {"s0": SITES["s0"]})["s0"]
    assert cause in error
    assert "SECRET" not in error


def test_keygen_writes_a_private_file_once(tmp_path, consortium):
    path = tmp_path / "eu.key"
    assert CliRunner().invoke(cli, ["keygen", "--out", str(path)]).output.startswith("ed25519:")
    assert path.stat().st_mode & 0o777 == 0o600
    content = path.read_bytes()
    with pytest.raises(InputError, match="never replaced"):
        distad.keygen(path)
    assert path.read_bytes() == content
    sites = {"s0": SITES["s0"]}
    assert "not a private key" in collect_errors(consortium, sites, identity=consortium.file)["s0"]
    (tmp_path / "s0.key").chmod(0o644)
    assert "chmod 600" in collect_errors(consortium, sites)["s0"]


def test_check_says_what_would_cross_and_sends_nothing(consortium):
    result = distad.check(SITES["s1"], **consortium.get_options("s1", "next"))
    assert result.ok
    assert result.sites["site"].tolist() == ["s1"]
    assert "to and from s0, s2: options, column names and types, and row counts" in result.crosses
    assert any(line.startswith("only as totals of all sites") for line in result.crosses)
    assert result.notes[-1].endswith("s1.key.next.log")
    assert not consortium.exchange.exists()


@st.composite
def mutate(draw, data):
    start = draw(st.integers(0, len(data)))
    stop = draw(st.integers(start, min(len(data), start + 8)) | st.just(len(data)))
    return data[:start] + draw(st.binary(max_size=8)) + data[stop:]


@settings(max_examples=400)
@given(st.binary(max_size=200) | mutate(SIGNED))
def test_the_parser_accepts_only_the_signed_bytes(data):
    if data == SIGNED:
        assert Message.verify(data, KEY.public_key(), "run", "s0").body == b"payload"
    else:
        with pytest.raises(InvalidMessage):
            Message.verify(data, KEY.public_key(), "run", "s0")


@settings(max_examples=200)
@given(st.data())
def test_a_signed_body_of_any_bytes_parses_or_is_refused(data):
    sender, receiver = PairKeys(0, {1: bytes(32)}, b""), PairKeys(1, {0: bytes(32)}, b"")
    payload = join_fields([b"layout", b"", b"vector"])
    body = encrypt_payload(payload, sender, 1)
    start, suffix = data.draw(st.integers(0, len(body) - 1)), data.draw(st.binary(max_size=3))
    assert decrypt_payload(body, receiver, 0, 1) == payload
    with pytest.raises(InvalidMessage):
        decrypt_payload(body[:start] + bytes([body[start] ^ 1]) + suffix, receiver, 0, 1)
    altered = data.draw(mutate(payload))
    try:
        fields = split_fields(altered)
    except InvalidMessage:
        return
    assert join_fields(fields) == altered
