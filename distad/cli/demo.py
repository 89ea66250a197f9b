"""`distad demo`."""

import tempfile
from pathlib import Path
from typing import Any

import click

import distad
from distad.cli import options
from distad.errors import make_printable, require_count

_DEFAULT_DIRECTORY = "distad-demo"


@click.command()
@options.derive_options(lambda out, overwrite: None)
@click.option("--workers", type=int, default=2, show_default=True, help="Local Dask processes.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed for the sites' rows.")
def demo(out: str | None, overwrite: bool, workers: int, seed: int) -> None:
    """Generate sites with planted anomalies, search them on a local Dask cluster, and report.

    Without --out, the results go to ./distad-demo, where they replace an earlier demo's.
    """
    from distad.backends.clusters import start_local_cluster
    from distad.cli import display
    from distad.pipeline.demo import PLANTED, STORY, TREMOR_COLUMN, write_sites
    from distad.pipeline.text_summary import describe_events
    from distad.report.demo import is_demo_directory, write_demo
    from distad.report.directory import REPORT, OutputDirectory

    require_count("--workers", workers)
    is_rerun = out is None and is_demo_directory(Path(_DEFAULT_DIRECTORY))
    directory = OutputDirectory(out or _DEFAULT_DIRECTORY, overwrite or is_rerun)
    click.echo(STORY)
    with (
        tempfile.TemporaryDirectory() as inputs,
        display.show_progress() as progress,
        start_local_cluster(workers) as client,
    ):
        sites = write_sites(Path(inputs), seed)
        placement: dict[str, Any] = {"client": client, "progress": progress, "shared_pool": True}
        job: dict[str, Any] = {"top": PLANTED, "label": "label", **placement}
        result = distad.detect(sites, "mahalanobis", report=True, **job)
        table = distad.compare(sites, "mahalanobis", **job)
        joint = distad.correlate(
            sites, "simultaneous", time="time", every="1h", columns=TREMOR_COLUMN, **placement
        )
    write_demo(result, joint, table, directory)
    display.show_result(result, None)
    display.show_comparison(table)
    event = describe_events(joint.summary, joint.events)
    click.echo(" ".join([f"{event.headline}.", *event.sentences]))
    click.echo(make_printable(f"Report: {directory.given / REPORT}"))
