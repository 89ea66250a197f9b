"""Delta tables are read at their current snapshot."""

import json
import struct
import zlib

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import distad
from tests.helpers import assert_same_scores
from tests.io.test_layouts import FRAME, NUMBERS, compute_zscores

TABLE = FRAME.assign(row_id=FRAME.index, plant=FRAME["plant"] + " a/b", month=FRAME.index // 40)


def assert_holds_rows(data, expected, **options):
    result = distad.detect(data, "zscore", top=len(expected) // 2, keep="all", **options)
    found = result.anomalies.set_index("row_id")
    assert result.summary["rows"] == len(expected)
    assert_same_scores(found["score"], compute_zscores(expected[list(NUMBERS)])[found.index])
    assert found["plant"].tolist() == expected["plant"][found.index].tolist()
    return result


@pytest.mark.parametrize(
    "mapping", [{}, {"delta.columnMapping.mode": "name"}], ids=["plain", "mapped"]
)
def test_a_table_after_a_delete_is_its_current_snapshot(mapping, tmp_path, placement):
    write_deltalake(tmp_path, TABLE, partition_by=["plant", "month"], configuration=mapping)
    DeltaTable(tmp_path).delete("flow > 1400")
    result = assert_holds_rows(tmp_path, TABLE[TABLE["flow"] <= 1400], **placement)
    assert result.summary["features"] == list(NUMBERS)
    assert result.summary["notes"][0].endswith("read version 1 of the Delta table")


@pytest.mark.parametrize(("tail", "month"), [("", None), ("t/*/*.parquet", None), ("t/month=1", 1)])
def test_paths_above_and_within_a_table_respect_its_log(tail, month, tmp_path):
    write_deltalake(tmp_path / "t", TABLE, partition_by=["month"])
    write_deltalake(tmp_path / "t", TABLE[10:], partition_by=["month"], mode="overwrite")
    expected = TABLE[10:] if month is None else TABLE[TABLE["month"] == month]
    assert_holds_rows(tmp_path / tail, expected)


def test_a_column_added_later_is_empty_in_earlier_files(tmp_path):
    write_deltalake(tmp_path, NUMBERS[:3].drop(columns="heat"))
    write_deltalake(tmp_path, NUMBERS[3:], mode="append", schema_mode="merge")
    expected = NUMBERS.assign(heat=NUMBERS["heat"].mask(NUMBERS.index < 3))
    found, expected = (distad.detect(x, "zscore").scores()["score"] for x in (tmp_path, expected))
    assert_same_scores(sorted(found), sorted(expected))


def add_deletion_vector(root, deleted_rows):
    """Commit a deletion vector for the table's only file, as the Delta protocol lays it out."""
    count = len(deleted_rows)
    roaring = struct.pack(f"<IIHHI{count}H", 12346, 1, 0, count - 1, 16, *deleted_rows)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + roaring
    path = root / "deletion_vector.bin"
    path.write_bytes(
        struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    lines = (root / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    (add,) = [action["add"] for action in map(json.loads, lines) if "add" in action]
    vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": count}
    actions = [
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": vector}},
    ]
    (root / "_delta_log" / f"{1:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_rows_removed_by_a_deletion_vector_are_not_read(tmp_path, placement):
    frame, deleted_rows = TABLE.drop(columns="month"), [0, 5, 6, 77, 119]
    write_deltalake(tmp_path, frame, configuration={"delta.enableDeletionVectors": "true"})
    add_deletion_vector(tmp_path, deleted_rows)
    assert pa.table(DeltaTable(tmp_path).scan()).num_rows == len(frame) - len(deleted_rows)
    result = assert_holds_rows(
        tmp_path, frame.drop(deleted_rows), partition_bytes=1000, **placement
    )
    assert pd.Series.equals(result.anomalies["row"], result.anomalies["row_id"])


def test_a_missing_data_file_is_an_error(tmp_path):
    write_deltalake(tmp_path, TABLE, partition_by=["month"])
    next(tmp_path.glob("month=1/*.parquet")).unlink()
    with pytest.raises(distad.InputError, match="a file that its log lists is not in"):
        distad.detect(tmp_path)


def test_a_table_is_refused_without_the_extra(tmp_path, monkeypatch):
    write_deltalake(tmp_path, TABLE)
    monkeypatch.setattr("distad.io.delta.find_spec", lambda name: None)
    with pytest.raises(distad.InputError, match=r"install distad\[delta\]"):
        distad.detect(tmp_path)
