"""Workbooks, Arrow files, JSON documents, Parquet structs, archives and SFTP."""

import asyncio
import json
import threading
import zipfile

import asyncssh
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distad
from tests.helpers import assert_same_scores
from tests.io.test_layouts import FRAME, NUMBERS, OUTLIER_ROW, compute_zscores


def assert_clean_result(data, **options):
    result = distad.detect(data, "zscore", **options)
    assert_same_scores(result.scores()["score"], compute_zscores(NUMBERS))
    assert result.anomalies["row"][0] == OUTLIER_ROW
    return result


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


SHEET_ROWS = [list(FRAME), *map(list, FRAME.itertuples(index=False))]


def test_a_workbook_is_read_from_its_only_table(tmp_path, placement):
    decorated = [["Pump report"], [], SHEET_ROWS[0], [None, "l", "K", "-"], *SHEET_ROWS[1:]]
    decorated.append(["Total", *NUMBERS.sum()])
    path = write_workbook(tmp_path / "t.xlsx", notes=[["Exported in", 2024]], data=decorated)
    (tmp_path / "~$t.xlsx").write_bytes(b"lock")
    for data in (path, tmp_path):
        assert (
            f"{path}: read the sheet 'data'"
            in assert_clean_result(data, **placement).summary["notes"]
        )


def test_a_workbook_with_two_tables_needs_a_sheet(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", May=SHEET_ROWS[:9], June=SHEET_ROWS)
    with pytest.raises(distad.InputError, match=r"\(May, June\); name one with `sheet`"):
        distad.detect(path)
    with pytest.raises(distad.InputError, match="no sheet 'July', only May, June"):
        distad.detect(path, sheet="July")
    assert_clean_result(path, sheet="june")


def test_a_workbook_keeps_its_times_and_typed_numbers(tmp_path):
    frame = pd.DataFrame({"time": pd.date_range("2024-02-01", periods=60, freq="6h")})
    frame = frame.assign(typed=[1.023, 2.125, 987] * 20, text=[f"{x},5" for x in range(60)])
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    found, expected = (distad.detect(x, time="time", top=3) for x in (tmp_path / "t.xlsx", frame))
    assert_same_scores(found.scores()["score"], expected.scores()["score"])
    assert found.anomalies["time"].tolist() == expected.anomalies["time"].tolist()
    assert_same_scores(distad.fit(tmp_path, "zscore").centre_, [frame["typed"].mean(), 30])


def test_an_error_in_a_workbook_names_the_row_of_the_sheet(tmp_path):
    rows = [[], ["note", "n"], ["two\nlines", 1], ["x", 2], ["y", "MARKER"], ["z", 3]]
    with pytest.raises(distad.InputError, match="line 5: column 'n' has text"):
        distad.detect(write_workbook(tmp_path / "t.xlsx", data=rows))


def test_a_sheet_with_a_far_stray_cell_is_refused(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(distad.InputError, match="spans over 100,000,000 cells"):
        distad.detect(tmp_path / "t.xlsx")


def test_a_directory_names_the_workbooks_that_it_skips(tmp_path):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    path = write_workbook(tmp_path / "copy.xlsx", data=SHEET_ROWS)
    assert assert_clean_result(tmp_path).summary["notes"][0].startswith(f"{path}: skipped")


@pytest.mark.parametrize("open_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files(open_writer, tmp_path, placement):
    table = pa.Table.from_pandas(FRAME.rename_axis("serial"), preserve_index=True)
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with open_writer(tmp_path / "t.arrow", table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=25)
    assert_clean_result(tmp_path / "t.arrow", partition_bytes=2500, **placement)


JSON_DOCUMENTS = {
    **{
        orient: FRAME.to_json(orient=orient)
        for orient in ("columns", "index", "records", "split", "table", "values")
    },
    "indented": FRAME.to_json(orient="records", indent=2),
    "text index": FRAME.set_axis([f"r{i}" for i in FRAME.index]).to_json(),
    "date index": FRAME.set_axis(pd.date_range("2024", periods=len(FRAME))).to_json(
        date_format="iso"
    ),
    "arrays": json.dumps(FRAME.to_dict("list")),
    "wrapped": json.dumps({"count": len(FRAME), "items": FRAME.to_dict("records")}),
    "lines": FRAME.to_json(orient="records", lines=True),
}


@pytest.mark.parametrize("name", JSON_DOCUMENTS)
def test_json_documents(name, tmp_path, placement):
    (tmp_path / "t.json").write_text(JSON_DOCUMENTS[name])
    assert_clean_result(tmp_path / "t.json", **placement)


@pytest.mark.parametrize("name", ["columns", "records"])
def test_a_json_document_may_have_the_ending_of_json_lines(name, tmp_path):
    (tmp_path / "t.jsonl").write_text(JSON_DOCUMENTS[name])
    assert_clean_result(tmp_path)


def test_a_single_nested_line_of_json_lines_is_one_row(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"a": {"x": 1, "y": 2}, "b": {"x": 3, "y": 4}}\n')
    assert distad.detect(tmp_path, "zscore").summary["features"] == ["a.x", "a.y", "b.x", "b.y"]


def test_structs_are_flattened_as_in_json_lines(tmp_path, placement):
    rows = FRAME.itertuples(index=False)
    table = pa.Table.from_pylist(
        [{"m": {"plant": p, "flow": f, "inner": {"heat": h}}, "count": c} for p, f, h, c in rows]
    )
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=50)
    for data in (tmp_path, table):
        result = assert_clean_result(data, partition_bytes=600, **placement)
        assert result.summary["features"] == ["m.flow", "m.inner.heat", "count"]
        assert result.anomalies["m.plant"][0] == FRAME["plant"][OUTLIER_ROW]


@pytest.mark.parametrize("member", ["a/t.csv", "b/t.parquet", "a", "*/*.parquet"])
def test_members_of_a_zip_archive(member, tmp_path, placement):
    with zipfile.ZipFile(tmp_path / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/t.csv", FRAME.to_csv(index=False))
        archive.writestr("b/t.parquet", FRAME.to_parquet())
    result = assert_clean_result(
        f"zip://{member}::{tmp_path}/t.zip", partition_bytes=2500, **placement
    )
    source = result.anomalies["source"][0]
    assert source in [f"zip://{name}::{tmp_path}/t.zip" for name in ("a/t.csv", "b/t.parquet")]


class PasswordServer(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == ("user", "SECRET")


@pytest.fixture
def sftp_url(tmp_path, monkeypatch):
    """An SFTP server on loopback that serves `tmp_path / "root"`."""
    monkeypatch.setenv("HOME", str(tmp_path))  # The client remembers host keys there.
    (root := tmp_path / "root").mkdir()
    loop = asyncio.new_event_loop()

    async def start_server():
        return await asyncssh.create_server(
            PasswordServer,
            "127.0.0.1",
            0,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(root)),
        )

    server = loop.run_until_complete(start_server())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield f"sftp://user:SECRET@127.0.0.1:{server.get_port()}"
    loop.call_soon_threadsafe(server.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


@pytest.mark.filterwarnings("ignore:.*host key")
def test_files_over_sftp(sftp_url, tmp_path):
    (directory := tmp_path / "root" / "plant").mkdir()
    FRAME[:100].to_csv(directory / "a.csv", index=False)
    FRAME[100:].to_parquet(directory / "b.parquet")
    for tail in ("/plant", "/plant/*"):
        result = assert_clean_result(sftp_url + tail, partition_bytes=2500)
        assert (
            result.anomalies["source"][0] == sftp_url.replace("user:SECRET@", "") + "/plant/a.csv"
        )
