"""Sites behind URLs, against an S3 server of our own on loopback."""

import gzip
import os
import subprocess
import sys
import traceback

import fsspec
import numpy as np
import pytest
from deltalake import write_deltalake

import distad
from distad.detectors.model import count_gaps
from distad.io.storage import without_credentials
from distad.sites import run
from tests.helpers import (
    as_frame,
    assert_same_scores,
    open_dataset,
    start_pinned_cluster,
    with_outliers,
)

FRAME = as_frame(with_outliers(90, 3))
EXPECTED = distad.detect(FRAME).scores()["score"]
LOGIN = "SECRETKEY:SECRET/part+2@"


def fill(system, root):
    system.pipe(f"{root}/plant=a/0.parquet", FRAME[:30].to_parquet(index=False))
    system.pipe(f"{root}/plant=b/1.csv.gz", gzip.compress(FRAME[30:60].to_csv().encode()))
    system.pipe(f"{root}/plant=b/2.csv", FRAME[60:].to_csv().encode())
    system.pipe(f"{root}/_SUCCESS", b"")


@pytest.fixture(scope="module")
def s3():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        system = fsspec.filesystem("s3", use_listings_cache=False)
        system.mkdir("bucket")
        fill(system, "bucket/data")
        yield system
    server.stop()


def test_any_file_system_of_fsspec_holds_a_site(tmp_path):
    fill(fsspec.filesystem("file", auto_mkdir=True), tmp_path)
    result = distad.detect(tmp_path.as_uri(), site_column="plant", partition_bytes=1500)
    assert result.summary["sites"] == {"a": 30, "b": 60}
    assert_same_scores(result.scores()["score"], EXPECTED)


@pytest.mark.parametrize("tail", ["", "/", "/*/*", "/plant=?"])
def test_directories_and_patterns_on_s3(tail, s3):
    result = distad.detect(f"s3://bucket/data{tail}", partition_bytes=2500)
    assert result.summary["sites"] == {"data": 90}
    assert result.summary["left_out"][0] == "plant"
    assert result.scores()["source"].iloc[-1] == "s3://bucket/data/plant=b/2.csv"
    assert_same_scores(result.scores()["score"], EXPECTED)


def test_only_the_sites_need_to_reach_their_files(s3, monkeypatch):
    sites = {name: f"s3://bucket/data/plant={name}" for name in "ab"}
    with start_pinned_cluster(sites) as client:
        monkeypatch.delattr(fsspec, "url_to_fs")
        assert_same_scores(distad.detect(sites, client=client).scores()["score"], EXPECTED)


def test_an_object_rewritten_at_the_same_size_is_an_error(s3):
    s3.pipe("bucket/live/t.csv", b"a\n1\n2\n")
    with open_dataset("s3://bucket/live/t.csv") as dataset:
        run(dataset.rows.reduce(count_gaps))
        s3.pipe("bucket/live/t.csv", b"a\n1\n3\n")
        with pytest.raises(distad.InputError, match=r"s3://bucket/live/t\.csv changed"):
            run(dataset.rows.reduce(count_gaps))


def test_credentials_reach_no_output(s3, tmp_path):
    result = distad.detect(f"s3://{LOGIN}bucket/data", top=3, out=tmp_path / "out", scores=True)
    assert np.all(result.scores()["source"].str.startswith("s3://bucket/data/plant="))
    for path in tmp_path.rglob("*"):
        assert "SECRET" not in path.name
        assert path.is_dir() or b"SECRET" not in path.read_bytes()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"s3://{LOGIN}bucket/absent.csv", "s3://bucket/absent.csv: no such file"),
        (f"s3://{LOGIN}no-bucket/*.csv", r"s3://no-bucket/\*.csv: no such file"),
        (f"s3://{LOGIN}bucket/data/_SUCCESS", "only Parquet"),
        (f"unheard://{LOGIN}place/t.csv", "unheard://place/t.csv cannot be read"),
    ],
)
def test_credentials_reach_no_error(url, message, s3):
    with pytest.raises(distad.InputError, match=message) as failure:
        distad.detect(url)
    assert "SECRET" not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host:81/t.csv?sig=abc", "https://host:81/t.csv"),
        ("https://token@host/t.csv?abc", "https://host/t.csv"),
        ("https://host:81/a@b/t.csv", "https://host:81/a@b/t.csv"),
        ("abfs://box/t.csv?sv=1&sig=a/b", "abfs://box/t.csv"),
        ("s3://key:/12/x@bucket/a@b.csv", "s3://bucket/a@b.csv"),
        ("s3://bucket/part-?.csv", "s3://bucket/part-?.csv"),
        ("a@b?c=d.csv", "a@b?c=d.csv"),
    ],
)
def test_a_url_is_shown_without_its_login_and_query(url, shown):
    assert without_credentials(url) == shown


def test_local_files_do_not_load_fsspec(tmp_path):
    FRAME.to_csv(tmp_path / "t.csv")
    code = "import sys, distad; distad.detect('t.csv'); sys.exit('fsspec' in sys.modules)"
    root = os.path.dirname(distad.__path__[0])  # noqa: PTH120
    environment = {**os.environ, "PYTHONPATH": root}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


def test_a_delta_table_on_s3_is_its_current_snapshot(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    write_deltalake(tmp_path, FRAME[:30])
    write_deltalake(tmp_path, FRAME, mode="overwrite")
    s3.put(str(tmp_path), "bucket/delta", recursive=True)
    for url in ("s3://bucket/delta", f"s3://{LOGIN}bucket/delta/"):
        assert_same_scores(distad.detect(url).scores()["score"], EXPECTED)


def test_an_archive_on_s3_keeps_its_credentials_out_of_the_result(s3, tmp_path):
    FRAME.to_csv(tmp_path / "t.csv.zip", index=False)
    s3.put(str(tmp_path / "t.csv.zip"), "bucket/archive/t.zip")
    scores = distad.detect(f"zip://t.csv::s3://{LOGIN}bucket/archive/t.zip").scores()
    assert_same_scores(scores["score"], EXPECTED)
    assert set(scores["source"]) == {"zip://t.csv::s3://bucket/archive/t.zip"}
