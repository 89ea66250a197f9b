"""`distad keygen`."""

import click

import distad


@click.command()
@click.option("--out", required=True, metavar="KEY", help="The new file for the private key.")
def keygen(out: str) -> None:
    """Create a site's key for a federation, and print its public half."""
    click.echo(distad.keygen(out))
