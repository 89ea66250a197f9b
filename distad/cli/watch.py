"""`distad watch`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import distad
from distad.cli import options
from distad.config.stream import Schedule, WatchOptions


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@options.derive_options(distad.watch, WatchOptions, Schedule)
def watch(sources: tuple[str, ...], **settings: Any) -> None:
    """Score a stream, and write alerts as JSON Lines.

    Each SOURCE is one site: a growing file, a directory of arriving files, or - for standard input.
    """
    from distad.cli import display

    with display.log_to_stderr(), _handle_interrupts() as stop:
        keywords = {"out": "-", **options.drop_unset(settings)}
        summary = distad.watch(list(sources), stop=stop, **keywords).summary
    counts = ", ".join(
        f"{name} {summary[name]:,}" for name in ("rows", "flagged", "alerts", "skipped")
    )
    traffic = summary["traffic"]
    traffic_text = f"; crossed: {traffic['bytes']:,} bytes, {traffic['rows']:,} rows"
    click.echo(f"Done: {counts}{traffic_text * bool(traffic['bytes'])}", err=True)


@contextmanager
def _handle_interrupts() -> Iterator[threading.Event]:
    """The first interrupt sets the event, so the round is saved. The second raises at once."""
    stop = threading.Event()

    def request_stop(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    signals = [s for s in signal.Signals if signal.getsignal(s) is signal.default_int_handler]
    for number in signals:
        signal.signal(number, request_stop)
    try:
        yield stop
    finally:
        for number in signals:
            signal.signal(number, signal.default_int_handler)
