"""Print a Markdown table for each suite named, or for all. `--write` puts them in the manual."""

import importlib
import sys

from benchmarks import manual
from benchmarks.harness import describe_machine


def main() -> None:
    suites = list(manual.read_tables())
    names = [word for word in sys.argv[1:] if word != "--write"] or suites
    if unknown := set(names) - set(suites):
        sys.exit(f"unknown suite {', '.join(unknown)}; choose from {', '.join(suites)}")
    print(describe_machine())
    for name in names:
        suite = importlib.import_module(f"benchmarks.{name}")
        header = getattr(suite, "HEADER", ("Case", "distad", "Against", "Result", "Target"))
        lines = ["| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
        print(f"\n## {name}\n\n{suite.__doc__}\n", *lines, sep="\n")
        for cells in suite.run():
            lines.append("| " + " | ".join(cells) + " |")
            print(lines[-1], flush=True)
        if "--write" in sys.argv:
            manual.replace_table(name, lines)
    if "--write" in sys.argv:
        manual.draw()


if __name__ == "__main__":
    main()
