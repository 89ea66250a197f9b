"""`distad detect`, `compare` and `list`."""

import json
from typing import Any

import click

import distad
from distad.cli import options


@click.command()
@options.data
@options.derive_options(distad.detect, required=["out"])
def detect(data: tuple[str, ...], **settings: Any) -> None:
    """Find anomalies, and say which of them no site could see alone."""
    from distad.cli import display

    with display.show_progress() as progress:
        result = distad.detect(list(data), progress=progress, **options.drop_unset(settings))
    display.show_result(result, settings["out"])


@click.command()
@options.data
@options.derive_options(distad.compare, repeatable=["detector", "strategy"])
def compare(data: tuple[str, ...], **settings: Any) -> None:
    """Run detectors and strategies side by side."""
    from distad.cli import display

    with display.show_progress() as progress:
        table = distad.compare(list(data), progress=progress, **options.drop_unset(settings))
    display.show_comparison(table)


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def list_detectors(as_json: bool) -> None:
    """List the detectors."""
    from distad.cli import display
    from distad.detectors.registry import describe_detectors

    if as_json:
        click.echo(json.dumps(describe_detectors(), indent=2))
    else:
        display.show_detectors(describe_detectors())
