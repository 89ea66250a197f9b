"""Formats, reading options, directories, limits, and files that change."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import distad
from distad.cli.program import cli
from distad.config.parsing import PLAIN
from distad.detectors.model import count_gaps
from distad.io import streams
from distad.io.files import plan_partitions
from distad.io.table import Table
from distad.sites import run
from tests.helpers import as_frame, assert_same_scores, open_dataset, with_outliers

FRAME = as_frame(np.round(with_outliers(120, 3) * 3000, 2)).assign(note="Zoë")
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
LINES = FRAME.to_json(orient="records", lines=True, force_ascii=False)
EXPECTED = distad.ZScore().fit(FRAME).anomaly_score(FRAME)


def assert_clean_result(data, **options):
    result = distad.detect(data, "zscore", **options)
    assert result.summary["features"] == ["c0", "c1", "c2"]
    assert_same_scores(result.scores()["score"], EXPECTED)


def write_file(directory, name, content):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def read_all(path, target_bytes=1 << 27):
    listing = plan_partitions(str(path), None, PLAIN, target_bytes)
    return Table.open(part for parts in listing.partitions for part in parts)


def zip_bytes(data, *others):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("table.csv", *others):
            archive.writestr(name, data)
    return buffer.getvalue()


def with_marks(thousands, decimal):
    def spelled(value):
        return f"{value:,.2f}".translate({ord(","): thousands, ord("."): decimal})

    return FRAME.to_csv(index=False, sep=";", float_format=spelled)


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": zip_bytes,
}


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize(
    ("ending", "text"), [("csv", CLEAN), ("jsonl", LINES)], ids=["csv", "json"]
)
def test_compressed_files_are_read_whole_or_refused(packing, ending, text, tmp_path):
    packed = PACKERS[packing](text.encode())
    path = write_file(tmp_path, f"t.{ending}.{packing}", packed)
    assert_clean_result(tmp_path, partition_bytes=2000)
    path.write_bytes(packed[:-30])
    with pytest.raises(distad.InputError, match="damaged, cut short"):
        distad.detect(path)


@pytest.mark.parametrize("packing", ["gz", "bz2", "xz", "zst"])
def test_every_member_of_a_concatenated_file_is_read(packing, tmp_path):
    members = [PACKERS[packing](part.encode()) for part in (HEADER + "\n", BODY)]
    assert_clean_result(write_file(tmp_path, f"t.csv.{packing}", b"".join(members)))


def test_a_compressed_file_is_not_unpacked_again_for_each_partition(tmp_path, monkeypatch):
    content = (CLEAN + BODY * 60).encode()
    path, counts = write_file(tmp_path, "t.csv.gz", gzip.compress(content)), []
    read = streams.Stream.read

    def counted(stream, count):
        data = read(stream, count)
        counts.append(len(data))
        return data

    monkeypatch.setattr(streams.Stream, "read", counted)
    table = read_all(path, 8000)
    assert (len(table), len(table.chunks) > 50) == (61 * 120, True)
    assert sum(counts) == 2 * len(content)


# The content, and the options that say what the reader would otherwise infer.
INFERRED = {
    "title": ("Report\n\n" + CLEAN, {"skip_rows": 2}),
    "padded title": ("Report,,,\nRows,120,,\n" + CLEAN, {"skip_rows": 2}),
    "title with a comma": ("May, 2024\n" + CLEAN.replace(",", ";"), {"skip_rows": 1}),
    "units": (f"{HEADER}\nkg,m,s,\n{BODY}", {"skip_rows": "2-2"}),
    "no units": (f"{HEADER}\n-,-,-,text\n{BODY}", {"skip_rows": "2-2"}),
    "both": (f"Report\n{HEADER}\nkg,m,s,\n{BODY}", {"skip_rows": "1-1,3-3"}),
    "decimal": (with_marks("", ","), {"decimal": ","}),
    "commas": (with_marks(",", "."), {"thousands": ","}),
    "points": (with_marks(".", ","), {"thousands": "."}),
    "apostrophes": (with_marks("\u2019", "."), {"thousands": "'"}),
    "spaces": (with_marks("\xa0", ","), {"thousands": " ", "decimal": ","}),
}


@pytest.mark.parametrize("name", INFERRED)
def test_options_agree_with_what_the_reader_infers(name, tmp_path):
    content, options = INFERRED[name]
    path = write_file(tmp_path, "t.csv", content)
    assert_clean_result(path, partition_bytes=2500)
    assert_clean_result(path, **options, partition_bytes=2500)


# The content, the option that the error must name, and the options that settle it.
AMBIGUOUS = {
    "latin": (CLEAN.encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
    "wide": (CLEAN.encode("utf-16"), "--encoding utf-16", {"encoding": "utf-16"}),
    "colons": (CLEAN.replace(",", ":"), "--separator", {"separator": ":"}),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_file_names_the_option_that_settles_it(name, tmp_path):
    content, advice, options = AMBIGUOUS[name]
    path = write_file(tmp_path, "t.csv", content)
    with pytest.raises(distad.InputError) as failure:
        distad.detect(path)
    assert advice in failure.value.flag_message
    assert_clean_result(path, **options, partition_bytes=2500)


def test_reading_options_reach_the_command_line_and_the_workers(tmp_path, client):
    path = write_file(tmp_path, "t.dat", ("Título\n" + with_marks(".", ",")).encode("cp1252"))
    options = {"separator": ";", "decimal": ",", "thousands": ".", "encoding": "cp1252"}
    assert_clean_result(path, **options, skip_rows=1, client=client, partition_bytes=2500)
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--skip-rows=1", "--date-order=dmy", f"--out={tmp_path / 'out'}"]
    assert CliRunner().invoke(cli, ["detect", str(path), *flags]).exit_code == 0
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["rows"], summary["features"]) == (120, ["c0", "c1", "c2", "note"])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,5 kg\n2,6 kg\n", {}, "line 2: column 'b' has a unit"),
        ("a,b\n1,<5\n2,(6)\n3,7-\n", {}, "line 2: column 'b' has a unit"),
        ("a,b\n1,1\n2,2\n" + "3,offline\n" * 9, {}, "line 4: column 'b' has text"),
        ("a;b\n1;987\n2;1.234\n", {}, "thousands='.' or decimal='.'"),
        ("a;b\n1;2,5\n2;1.5\n", {"decimal": ","}, "line 3: column 'b' has decimal points"),
        ("a;b\n1;2,500\n2;1,5\n", {"thousands": ","}, "line 3: column 'b' has decimal commas"),
        ("a\n1,5\n2,5\n", {}, "`decimal`"),
        ('a,b\n1,"x\n2,y\n3,"z\n4,w\n', {}, "line 2: a quote that never closes"),
        ('a,b\r\n1,"x\r\ny"\r\n\r\n2,z\r\nq,z\r\n', {"partition_bytes": 20}, "line 6: column 'a'"),
        ("a,b\n1,2\n3,4\n5,6\n", {"skip_rows": "3-3"}, "only lines above the header and just"),
        (b"a,b\n1,\x81\n", {"encoding": "cp1252"}, "not text in the given `encoding`"),
        (gzip.compress(b"a\n1\n", mtime=0), {}, "is a compressed file"),
        ("a\n1\n", {"skip_rows": -1}, "`skip_rows` takes"),
        ("a\n1\n", {"separator": "::"}, "`separator` must be"),
        ("a\n1\n", {"decimal": ",", "thousands": ","}, "must differ"),
        ("a\n1\n", {"encoding": "base64"}, "no encoding"),
        ("a\n1\n", {"date_order": "day"}, "`date_order` must be"),
    ],
)
def test_what_could_be_misread_stops_the_run(content, options, message, tmp_path):
    with pytest.raises(distad.InputError, match=message):
        distad.detect(write_file(tmp_path, "t.csv", content), **options)


def test_text_that_holds_digits_is_not_taken_for_numbers(tmp_path):
    texts = {"ip": "192.168.100.5", "deck": "2nd", "day": "31.01.2024", "home": "12 Elm Road"}
    FRAME.assign(**texts, at="10:30", age="20-29").to_csv(tmp_path / "t.csv", index=False)
    assert_clean_result(tmp_path)


def test_codes_keep_their_spelling(tmp_path):
    codes = {"zip_id": "007", "long_id": "12345678901234567891", "region": "NA"}
    FRAME.assign(**codes).to_csv(tmp_path / "t.csv", index=False)
    found = distad.detect(tmp_path, top=1, site_column="region").anomalies
    assert found.loc[0, list(codes)].to_dict() == codes


def test_numbers_stored_as_text_are_features(tmp_path):
    pq.write_table(pa.table(FRAME.astype(str)), tmp_path / "t.parquet")
    views = pa.table({name: pa.array(FRAME[name].astype(str), pa.string_view()) for name in FRAME})
    for data in (tmp_path, views, FRAME.astype(str)):
        assert_clean_result(data)
    assert_clean_result(pd.read_csv(io.StringIO(with_marks("", ",")), sep=";"), decimal=",")


@pytest.mark.parametrize("late", ["n/a,NULL,x", ",,", " n/A , 2.5 ,x", "?,?,"])
def test_a_surprise_late_in_a_large_file_is_read_as_it_is_in_a_small_one(late, tmp_path):
    rows = "1.25,-2.5,word\n"
    large = read_all(write_file(tmp_path, "large.csv", f"a,b,c\n{rows * 40_000}{late}\n{rows}"))
    small = read_all(write_file(tmp_path, "small.csv", f"a,b,c\n{rows}{late}\n{rows}"))
    assert large.survey().columns == small.survey().columns
    np.testing.assert_array_equal(
        large.read_matrix(["a", "b"])[39_999:], small.read_matrix(["a", "b"])
    )


@settings(max_examples=60)
@given(
    st.lists(st.text(' ,;"\n\r\tx', max_size=6), min_size=1, max_size=12),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 120),
)
def test_any_cut_gives_the_rows_that_python_wrote(
    tmp_path_factory, notes, separator, quoting, target_bytes
):
    path = tmp_path_factory.mktemp("cuts") / "t.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerows([("n", "note"), *enumerate(notes)])
    table = read_all(path, target_bytes)
    assert table.read_matrix(["n"]).ravel().tolist() == list(range(len(notes)))
    assert table.text("note").fill_null("").to_pylist() == [note.strip() for note in notes]


@pytest.mark.parametrize("target_bytes", [60, 1 << 20])
@pytest.mark.parametrize("odd", [None, "n/a"])
def test_json_lines_may_nest_mix_types_and_leave_keys_out(odd, target_bytes, tmp_path):
    when = "2024-01-01T10:00:00+01:00"
    records = [{"a": 1, "m": {"b": 2}, "at": when}] * 250 + [{"a": 1.5}, {"a": odd, "m": {"b": 3}}]
    path = write_file(tmp_path, "t.jsonl", "\n\n".join(map(json.dumps, records)))
    table = read_all(path, target_bytes)
    expected = [[1, 2], [1.5, np.nan], [np.nan, 3]]
    np.testing.assert_array_equal(table.read_matrix(["a", "m.b"])[-3:], expected)
    assert table.text("at")[0].as_py() == when
    assert [column.name for column in table.survey().columns if column.numeric] == ["a", "m.b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", '{"a":1}\n\n{"a":2}\n{"a":"MARKER"}\n', "line 4: column 'a' has text"),
        ("t.jsonl", '{"a":1}\n' * 300 + '{"a":MARKER', "line 301: not one whole JSON object"),
        ("t.jsonl", '{"a":1}\n' * 300 + "null\n", "line 301: not one whole JSON object"),
        ("t.jsonl", b'{"a":"x"}\n' * 300 + b'{"a":"MARKER\xe9"}', "line 301 is not UTF-8"),
        ("t.jsonl", '{"a":' * 50_000 + "1" + "}" * 50_000, "line 1: not one whole JSON object"),
        ("t.jsonl", "".join(f'{{"k{i}":1}}\n' for i in range(9000)), "keys change from line"),
        ("t.json", '[{"a":1},\n{"a":MARKER}]', "line 2: not valid JSON"),
        ("t.json", '{"a":[{"x":1}],"b":[{"x":2}]}', "2 arrays of objects"),
        ("t.json", "[" * 500_000, "past Python's limits"),
        ("t.feather", "MARKER,b\n1,2\n", "damaged"),
        ("t.csv", b"a,b\n1,2\nMARKER\xe9\n", "not UTF-8"),
        ("t.csv", "a,b\n1," + "x" * (9 << 20) + "\n2,y\n", "over the limit of 4 MiB"),
        ("t.csv", "x" * (5 << 20), "over the limit of 4 MiB"),
        ("t.csv", ",".join(f"c{i}" for i in range(100_001)), "over 100,000 columns"),
        ("t.parquet", "MARKER,b\n1,2\n", "not a Parquet file"),
        ("t.zip", zip_bytes(CLEAN, "other.csv"), "holds 2 files"),
        ("t.xlsx", "PK MARKER", "damaged"),
        ("t.docx", "PK", "only Parquet, CSV"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_broken_and_oversized_files_are_refused_unquoted(name, content, message, tmp_path, capfd):
    with pytest.raises(distad.InputError, match=message) as failure:
        distad.detect(write_file(tmp_path, name, content))
    assert "MARKER" not in str(failure.value) + "".join(capfd.readouterr())


@pytest.mark.parametrize("pattern", ["", "plant=*/*/*.parquet", "**"])
def test_the_keys_of_hive_directories_are_columns(pattern, tmp_path):
    frame = FRAME.assign(plant=np.repeat(["a/b", "c d"], 60), year=np.repeat([1, 2, 3, 4], 30))
    root = tmp_path / "run=7"
    frame.to_parquet(root, partition_cols=["plant", "year"])
    (root / "_temporary").mkdir()
    for stray in ("_SUCCESS", "_temporary/part.parquet"):
        (root / stray).touch()
    options = {"site_column": "plant", "keep": "plant,year", "top": 4}
    assert distad.detect(root / pattern).summary["features"] == ["c0", "c1", "c2", "note"]
    options["columns"] = "c0,c1,c2,year"
    found, expected = (distad.detect(data, **options) for data in (root / pattern, frame))
    assert found.summary["sites"] == {"a/b": 60, "c d": 60}
    assert found.summary["features"] == ["c0", "c1", "c2", "year"]
    assert_same_scores(found.scores()["score"], expected.scores()["score"])
    assert found.anomalies[["plant", "year"]].equals(expected.anomalies[["plant", "year"]])


def test_a_file_may_lack_a_column_that_is_only_kept(tmp_path):
    FRAME[:60].to_parquet(tmp_path / "a.parquet")
    FRAME[60:].drop(columns="note").to_parquet(tmp_path / "b.parquet")
    found = distad.detect(tmp_path, top=30, keep="note").anomalies
    assert found["note"].isna().equals(found["source"].str.endswith("b.parquet"))
    assert 0 < found["note"].count() < 30


def test_linked_directories_are_read_once(tmp_path):
    for name in ("site", "elsewhere"):
        (tmp_path / name).mkdir()
    write_file(tmp_path / "elsewhere", "t.csv", CLEAN)
    (tmp_path / "site" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "site" / "loop").symlink_to(tmp_path / "site")
    assert_clean_result(tmp_path / "site")


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda directory: write_file(directory, "a.csv", CLEAN + BODY), "a.csv changed"),
        (lambda directory: write_file(directory, "b.csv", CLEAN), "b.csv was added"),
        (lambda directory: (directory / "a.csv").unlink(), "a.csv was removed"),
    ],
)
def test_a_change_after_the_rows_are_cached_is_an_error(
    change, message, on_cluster, tmp_path, request
):
    write_file(tmp_path, "a.csv", CLEAN)
    where = {"client": request.getfixturevalue("client")} if on_cluster else {}
    with open_dataset(tmp_path, **where) as dataset:
        run(dataset.rows.reduce(count_gaps))
        change(tmp_path)
        with pytest.raises(distad.InputError, match=message):
            run(dataset.rows.reduce(count_gaps))


def test_results_may_be_written_inside_the_directory_of_the_data(tmp_path):
    write_file(tmp_path, "a.csv", CLEAN)
    assert_clean_result(tmp_path, out=tmp_path / "out", scores=True)


def test_the_pump_file_is_read_as_pandas_reads_it(public_data):
    path = public_data / "pump" / "valve1_0.csv"
    frame = pd.read_csv(path, sep=";")
    found, expected = (distad.detect(data, label="anomaly") for data in (path, frame))
    assert found.summary["features"] == list(frame.columns[1:-2])
    assert_same_scores(found.scores()["score"], expected.scores()["score"])


@pytest.mark.parametrize("partition_bytes", [None, 1000])
def test_text_that_some_files_lack_is_left_out_with_a_note(tmp_path, partition_bytes):
    FRAME[:60].to_parquet(tmp_path / "a.parquet")
    FRAME[60:].drop(columns="note").to_parquet(tmp_path / "b.parquet")
    summary = distad.detect(tmp_path, partition_bytes=partition_bytes).summary
    assert summary["features"] == ["c0", "c1", "c2"]
    assert summary["notes"] == ["note: left out, because some files lack it"]
