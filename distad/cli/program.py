"""The command group, and how failures end the program."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

import click

import distad
from distad import interrupts
from distad.cli import check, correlate, demo, detection, keygen, models, watch
from distad.errors import make_printable
from distad.startup import load_for_command

COMMANDS = [
    check.check,
    correlate.correlate,
    demo.demo,
    detection.compare,
    detection.detect,
    detection.list_detectors,
    keygen.keygen,
    models.fit,
    models.merge,
    models.score,
    watch.watch,
]


def _defer_imports(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Help and usage errors come before the libraries load."""

    def run(**settings: Any) -> Any:
        load_for_command()
        interrupts.enable_cleanup()
        return callback(**settings)

    return run


for _command in COMMANDS:
    assert _command.callback is not None
    _command.callback = _defer_imports(_command.callback)


@click.group(
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="distad")
def cli() -> None:
    """Anomaly detection for data that lives in many places.

    Each DATA is one site: a Parquet or CSV file, a directory of them, or NAME=GLOB.
    """


def run_program() -> None:
    """Exit with 0 when done, 2 for bad usage or input, and 1 for anything else."""
    atexit.register(gc.freeze)  # The process ends sooner without a last collection.
    try:
        cli.main(prog_name="distad", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        _exit_with_error(f"{error.format_message()} See --help.", 2)
    except distad.InputError as error:
        _exit_with_error(error.flag_message, 2)
    except Exception as error:
        if isinstance(error, click.Abort) or interrupts.is_caused_by_interrupt(error):
            raise KeyboardInterrupt from None
        if os.environ.get("DISTAD_TRACEBACK"):
            raise
        is_plain = isinstance(error, distad.SiteError | OSError)
        _exit_with_error(str(error) if is_plain else f"{type(error).__name__}: {error}", 1)


def _exit_with_error(message: str, status: int) -> None:
    click.echo(f"distad: error: {make_printable(message)}", err=True)
    sys.exit(status)
