"""`distad fit`, `merge` and `score`."""

from typing import Any

import click

import distad
from distad.cli import options
from distad.errors import make_printable


@click.command()
@options.data
@options.derive_options(distad.fit, required=["model"])
def fit(data: tuple[str, ...], **settings: Any) -> None:
    """Fit a model and save it."""
    from distad.cli import display
    from distad.detectors.registry import DEFAULT_DETECTOR
    from distad.pipeline.kinds import create_job

    obstacle = create_job(
        settings["detector"] or DEFAULT_DETECTOR, settings, {}
    ).explain_unmergeable()
    if obstacle:
        click.echo(f"This file cannot be merged: {obstacle}.")
    with display.log_to_stderr(), display.show_progress() as progress:
        fitted = distad.fit(list(data), progress=progress, **options.drop_unset(settings))
    if not obstacle:
        obstacle = fitted.get_merge_obstacle()
        click.echo(
            f"This file cannot be merged: {obstacle}." if obstacle else "This file can be merged."
        )
    _report_saved_model(fitted, settings["model"])


@click.command()
@click.argument("models", nargs=-1, required=True)
@options.derive_options(distad.merge, required=["model"])
def merge(models: tuple[str, ...], model: str, **settings: Any) -> None:
    """Merge the model files of sites that each fitted alone."""
    _report_saved_model(distad.merge(models, model=model, **settings), model)


@click.command()
@click.argument("model")
@options.data
@options.derive_options(distad.score, required=["out"], excluded=["model"])
def score(model: str, data: tuple[str, ...], **settings: Any) -> None:
    """Score rows with a saved model."""
    from distad.cli import display

    with display.show_progress() as progress:
        result = distad.score(model, list(data), progress=progress, **options.drop_unset(settings))
    display.show_result(result, settings["out"])


def _report_saved_model(detector: Any, path: str) -> None:
    from distad.io.columns import abridge

    rows, features = detector.n_samples_seen_, abridge(detector.features_)
    counted = f"{rows:,} {getattr(detector.traits, 'unit', 'row')}s"
    click.echo(make_printable(f"Wrote {path}: {detector.traits.name} of {counted} of {features}."))
    if detector.missing_sites_:
        click.echo(
            make_printable(f"Fitted without missing sites: {', '.join(detector.missing_sites_)}")
        )
