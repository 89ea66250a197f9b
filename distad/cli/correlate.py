"""`distad correlate`."""

from typing import Any

import click

import distad
from distad.cli import options
from distad.config.correlate import CorrelateConfig


@click.command()
@options.data
@options.derive_options(distad.correlate, CorrelateConfig, required=["out", "method"])
def correlate(data: tuple[str, ...], **settings: Any) -> None:
    """Find events, keys and sites that are anomalous only across sites."""
    from distad.cli import display

    with display.show_progress() as progress:
        result = distad.correlate(list(data), progress=progress, **options.drop_unset(settings))
    display.show_result(result, settings["out"])
