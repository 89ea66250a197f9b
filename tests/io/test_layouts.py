"""CSV files as people save them: one reading gives the clean result, and two give an error."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import distad
from distad.cli.program import cli
from tests.helpers import assert_same_scores

ROW_COUNT, OUTLIER_ROW = 120, 77
_rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "plant": _rng.choice(["north", "south"], ROW_COUNT),
        "flow": _rng.normal(1200, 300, ROW_COUNT).round(2),
        "heat": _rng.normal(-2, 4, ROW_COUNT).round(2),
        "count": _rng.integers(500, 3000, ROW_COUNT),
    }
)
FRAME.loc[OUTLIER_ROW, "flow"] = 9999.5
NUMBERS = FRAME.drop(columns="plant")
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
TOTALS = ",".join(f"{total:.2f}" for total in NUMBERS.sum())


def compute_zscores(numbers):
    """The largest absolute z-score of each row, by pandas alone."""
    return ((numbers - numbers.mean()) / numbers.std(ddof=0)).abs().max(axis=1)


def format_csv(separator=",", **formatters):
    columns = {name: FRAME[name].map(formatter) for name, formatter in formatters.items()}
    return FRAME.assign(**columns).to_csv(index=False, sep=separator)


def format_german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def write_file(directory, content, name="t.csv"):
    (directory / name).write_text(content)
    return directory / name


def detect_scores(data, **options):
    return distad.detect(data, "zscore", **options).scores()["score"]


# The content, and a part of the note that says what was skipped or assumed.
LAYOUTS = {
    "title": ("Pump report\n\n" + CLEAN, "skipped lines 1-2 above"),
    "metadata": ("Pump report\nSource,plc 7\nRows,120\n" + CLEAN, "skipped lines 1-3 above"),
    "group names": ("Where,Readings,,\n" + CLEAN, "skipped line 1 above"),
    "separator line": ("sep=;\n" + CLEAN.replace(",", ";"), "declares the separator"),
    "odd separator line": ("sep=:\n" + CLEAN.replace(",", ":"), "declares the separator"),
    "units": (f"{HEADER}\n,m3/h,°C,1/s\n{BODY}", "line 2, a row of units"),
    "units and methods": (f"{HEADER}\n,l,K,-\n,Avg,Avg,Tot\n{BODY}", "line 3, a row of units"),
    "totals": (f"{CLEAN}Total,{TOTALS}\n", "holds totals"),
    "totals after a gap": (f"{CLEAN},,,\nGrand Total,{TOTALS}\n,,,\n", "holds totals"),
    "one total": (f"{CLEAN}Sum:,,,{FRAME['count'].sum()}\n", "holds totals"),
    "unlabelled totals": (f"{CLEAN},{TOTALS}\n", "holds totals"),
    "no header": (BODY, "found no header"),
    "separator after rows only": (HEADER + "\n" + BODY.replace("\n", ",\n"), None),
    "separator after header only": (f"{HEADER},\n{BODY}", None),
    "decimal commas": (FRAME.to_csv(index=False, sep=";", decimal=","), "decimal commas in flow"),
    "quoted decimal commas": (FRAME.to_csv(index=False, decimal=","), "decimal commas in flow"),
    "commas in names": (
        "plant;flow, l;heat, C;count\n"
        + FRAME.to_csv(index=False, header=False, sep=";", decimal=","),
        "decimal commas",
    ),
    "thousands commas": (format_csv(count="{:,}".format), "thousands separators or signs in count"),
    "thousands points": (
        format_csv(";", flow=format_german, heat=format_german, count=format_german),
        "decimal commas in flow, heat, count",
    ),
    "currency": (format_csv(flow="${:,.2f}".format), "ignored the currency of flow"),
    "percent": (format_csv(heat="{}%".format), "percentages as fractions in heat"),
    "brackets": (format_csv(heat=lambda x: f"({-x})" if x < 0 else x), None),
    "trailing minus": (format_csv(heat=lambda x: f"{-x}-" if x < 0 else x), None),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_file_with_one_reading_gives_the_clean_result(name, tmp_path, placement):
    content, note = LAYOUTS[name]
    path = write_file(tmp_path, content)
    for partition_bytes in (None, 1500):
        result = distad.detect(path, "zscore", partition_bytes=partition_bytes, **placement)
        assert_same_scores(result.scores()["score"], compute_zscores(NUMBERS))
        assert result.anomalies["row"][0] == OUTLIER_ROW
        assert note is None or any(note in each for each in result.summary["notes"])


def test_a_clean_file_has_no_notes(tmp_path):
    assert distad.detect(write_file(tmp_path, CLEAN)).summary["notes"] == []


def test_notes_reach_the_terminal_the_summary_and_the_report(tmp_path):
    path, note = write_file(tmp_path, "Report\n" + CLEAN), "skipped line 1 above the header"
    run = CliRunner().invoke(cli, ["detect", str(path), "--out", str(tmp_path / "out")])
    assert f"Note: {path}: {note}" in run.output
    assert json.loads((tmp_path / "out/summary.json").read_text())["notes"] == [f"{path}: {note}"]
    assert note in (tmp_path / "out/report.html").read_text()
    assert note in CliRunner().invoke(cli, ["check", str(path)]).output


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#REF!", "#N/A"])
def test_a_spreadsheet_error_is_a_missing_value(error, tmp_path):
    with_gap = FRAME.assign(flow=FRAME["flow"].mask(FRAME.index == 3))
    path = write_file(tmp_path, with_gap.to_csv(index=False, na_rep=error))
    assert_same_scores(detect_scores(path), detect_scores(with_gap))


@pytest.mark.parametrize(
    ("content", "row_count"),
    [
        ("name,price\n" + "Shell,5\nBP,7\n" * 3 + "Total,6\n", 7),
        ("kind,n\n" + "part,1\npart,2\nTotal,3\n" * 3, 9),
        ("a,b\n" + "1,2\n2,1\n" * 4 + "12,13\n", 9),
        ("state,n\noffline,offline\n" + "on,1\non,2\noffline,n/a\n", None),
        ("day,n\n2024-01-01,-\n2024-01-02,1\n2024-01-03,2\n", 3),
        ("name,n\nalice,5\nbob,4\ncarol,7\n".removeprefix("name,n\n"), 3),
        ("country,2020\nx,1.5\ny,2.5\n", 2),
        ("0,1,2\n0.5,1.5,2.5\n1.5,0.5,2\n", 2),
        ("site,2024-01-01,2024-01-02\nx,1,2\ny,2,3\n", 2),
    ],
)
def test_rows_that_resemble_totals_units_or_names_keep_their_role(content, row_count, tmp_path):
    path = write_file(tmp_path, content)
    if row_count is None:
        with pytest.raises(distad.InputError, match="line 2: column 'n' has text"):
            distad.detect(path, "zscore")
    else:
        assert distad.detect(path, "zscore").summary["rows"] == row_count


def test_the_header_option_settles_a_first_line_with_two_readings(tmp_path):
    path = write_file(tmp_path, "10,50,90\n" + (NUMBERS / 1e4).to_csv(index=False, header=False))
    with pytest.raises(distad.InputError, match="line 1 could be a header or a row"):
        distad.detect(path)
    for flag, features, row_count in [
        ("--header", ["10", "50", "90"], ROW_COUNT),
        ("--no-header", ["x0", "x1", "x2"], ROW_COUNT + 1),
    ]:
        output_directory = tmp_path / flag
        CliRunner().invoke(cli, ["detect", str(path), flag, f"--out={output_directory}"])
        summary = json.loads((output_directory / "summary.json").read_text())
        assert (summary["features"], summary["rows"]) == (features, row_count)


@pytest.mark.parametrize("partition_bytes", [None, 60])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a;b\n" + "1;1.023\n2;987\n" * 9 + "3;1.234,5\n", [1023, 987, 1234.5]),
        ("a;b\n" + "1;1.023\n2;987\n" * 9 + "3;0.5\n", [1.023, 987, 0.5]),
        ("a;b\n" + "1;1.023\n2;987\n" * 9 + "3,5;4\n", [1023, 987, 4]),
        ("a;b\n" + "1;1.023\n2;987\n" * 9 + "3.5;4\n", [1.023, 987, 4]),
        ("a,b\n" + '1,"1,023"\n2,987\n' * 9 + '3,"1,234,567"\n', [1023, 987, 1234567]),
        ("a\tb\n" + "1\t1.023\n2\t2.987\n" * 9 + "3\t4.001\n", [1.023, 2.987, 4.001]),
        ("a;b\n" + "1;1.023\n2;2.987\n" * 9, "thousands='.' or decimal='.'"),
        ("a,b\n" + '1,"1,023"\n2,987\n' * 9, "thousands=',' or decimal=','"),
        ("a,b\n" + "1,5%\n" * 20 + "2,6\n" * 20, "percent sign|other marks"),
        ("a,b\n" + "1,$5\n" * 20 + "2,€6\n" * 20, "a currency"),
    ],
)
def test_a_cell_in_any_partition_settles_the_marks(content, expected, partition_bytes, tmp_path):
    path, options = write_file(tmp_path, content), {"partition_bytes": partition_bytes}
    if isinstance(expected, str):
        with pytest.raises(distad.InputError, match=expected):
            distad.detect(path, "zscore", **options)
        return
    values = pd.DataFrame({"b": expected[:2] * 9 + expected[2:]})
    result = distad.detect(path, "zscore", columns="b", top=1, **options)
    assert_same_scores(result.detector.centre_, values.mean())
    assert result.anomalies["b"][0] in expected


def test_files_of_one_site_may_differ_in_their_marks(tmp_path):
    write_file(tmp_path, FRAME[:60].to_csv(index=False, sep=";", decimal=","), "a.csv")
    write_file(tmp_path, FRAME[60:].to_csv(index=False), "b.csv")
    assert_same_scores(detect_scores(tmp_path), compute_zscores(NUMBERS))


TIMES = pd.date_range("2024-02-01", periods=ROW_COUNT, freq="4h")


@pytest.mark.parametrize("layout", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%m/%d/%y %H:%M"])
def test_any_date_of_a_site_settles_the_order(layout, tmp_path, placement):
    dated = FRAME.assign(time=TIMES.strftime(layout))
    write_file(tmp_path, dated[:30].to_csv(index=False), "ambiguous.csv")
    with pytest.raises(distad.InputError, match="date_order='dmy'"):
        distad.detect(tmp_path, time="time", **placement)
    dated[30:].to_parquet(tmp_path / "settled.parquet", index=False)
    options = {"time": "time", "top": 5, "partition_bytes": 1500, **placement}
    found, expected = (distad.detect(x, **options) for x in (tmp_path, FRAME.assign(time=TIMES)))
    assert found.anomalies["time"].tolist() == expected.anomalies["time"].tolist()
    assert_same_scores(found.scores()["score"], expected.scores()["score"])


def test_one_site_does_not_settle_the_dates_of_another():
    dated = FRAME.assign(time=TIMES.strftime("%d/%m/%Y %H:%M"))
    with pytest.raises(distad.InputError, match="date_order='dmy'"):
        distad.detect({"a": dated[:30], "b": dated[30:]}, time="time")


@pytest.mark.parametrize("partition_bytes", [None, 200])
def test_row_finds_the_record_after_rows_of_empty_cells(partition_bytes, tmp_path, placement):
    lines = CLEAN.splitlines()
    for index in (100, 50, 50, 8, 1):
        lines.insert(index, ",,,")
    path = write_file(tmp_path, "\n".join(lines))
    result = distad.detect(path, "zscore", partition_bytes=partition_bytes, **placement)
    records = pd.read_csv(path)
    assert records["flow"][result.scores()["row"]].tolist() == FRAME["flow"].tolist()
    assert records["flow"][result.anomalies["row"][0]] == FRAME["flow"][OUTLIER_ROW]


@pytest.mark.parametrize("partition_bytes", [None, 1500])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("first", "second"), [('"', '"'), ('"5 inch', '12"')])
def test_two_stray_quotes_swallow_no_rows(first, second, order, partition_bytes, tmp_path):
    rows = [line.split(",") for line in CLEAN.splitlines()]
    rows[10][0], rows[40][0] = first, second
    path = write_file(tmp_path, "\n".join(",".join(row[::order]) for row in rows))
    with pytest.raises(distad.InputError, match="line 11: a quote closes only on line 41"):
        distad.detect(path, partition_bytes=partition_bytes)


def test_a_quoted_cell_may_hold_lines_with_separators(tmp_path):
    content = FRAME[["flow"]].assign(address="Flat 3\nElm Road, Leeds").to_csv(index=False)
    assert len(pd.read_csv(io.StringIO(content))) == ROW_COUNT
    assert_same_scores(
        detect_scores(write_file(tmp_path, content)), compute_zscores(FRAME[["flow"]])
    )


@pytest.mark.parametrize("name", ["business/taxis.csv", "pump"])
def test_public_files_need_no_option(name, public_data, placement):
    path = public_data / name
    frame = pd.read_csv(next(path.glob("*.csv")), sep=";") if path.is_dir() else pd.read_csv(path)
    found, expected = distad.detect(path, **placement), distad.detect(frame)
    assert_same_scores(found.scores()["score"], expected.scores()["score"])
