"""The command line: options in, one library call, a table out.

Nothing here imports a numerical library until a command runs.
"""

from distad.interrupts import handle_interrupts


def main() -> None:
    with handle_interrupts():
        from distad.cli.program import run_program

        run_program()
