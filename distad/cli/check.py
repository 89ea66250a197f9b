"""`distad check`."""

from typing import Any

import click

import distad
from distad.cli import options
from distad.errors import InputError, make_printable


@click.command()
@options.data
@options.derive_options(distad.check, excluded=["local", "max_listed"])
def check(data: tuple[str, ...], **settings: Any) -> None:
    """Before a job: workers, versions, files, columns, and what would cross."""
    from rich import filesize

    from distad.cli import display
    from distad.io.columns import abridge

    result = distad.check(list(data), **options.drop_unset(settings))
    workers = result.workers
    if len(workers):
        workers = workers.assign(memory=workers["memory"].map(filesize.decimal))
        workers = workers[["worker", "sites", "threads", "memory", "python", "distad", "dask"]]
    for table in filter(len, (workers, result.sites)):
        display.show_table(list(table.columns), table.astype(object).fillna("").to_numpy().tolist())
    notes = {
        "Missing sites": result.missing_sites and [", ".join(result.missing_sites)],
        "Features": result.features and [abridge(result.features)],
        "Left out": result.left_out and [abridge(result.left_out)],
        "Note": result.notes,
        "Strategy": [result.strategy] if result.strategy else [],
        "Would cross": result.crosses,
        "Warning": result.warnings,
        "Problem": result.problems,
    }
    for name, lines in notes.items():
        for line in lines:
            click.echo(make_printable(f"{name}: {line}"))
    if not result.ok:
        raise InputError(f"the job would fail: {result.problems[0]}")
    click.echo("Ready.")
