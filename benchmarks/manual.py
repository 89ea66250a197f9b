"""The tables in docs/benchmarks.md, each under a comment that names its suite, and their plots."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_TABLE = r"<!-- suite: ({}) -->\n((?:\|.*\n)*)"
_RACES = ("estimators", "parquet", "neighbours", "top_n", "series", "collective", "online")


def read_tables() -> dict[str, list[list[str]]]:
    """Each suite's cells, without the header."""
    found = re.findall(_TABLE.format(r"\w+"), PAGE.read_text())
    return {
        name: [[cell.strip() for cell in line[1:-1].split("|")] for line in text.splitlines()[2:]]
        for name, text in found
    }


def replace_table(name: str, lines: list[str]) -> None:
    table = "\n".join([f"<!-- suite: {name} -->", *lines, ""])
    PAGE.write_text(re.sub(_TABLE.format(name), lambda _: table, PAGE.read_text()))


def draw() -> None:
    from matplotlib.figure import Figure

    cells = read_tables()
    figure = Figure(figsize=(12, 10), layout="constrained")
    ratios, growth = figure.subplots(1, 2, width_ratios=(1, 1.2))
    races = [
        (f"{case.replace('`', '')} ({peer.rsplit(' ', 2)[0]})", float(result[:-1]))
        for suite in _RACES
        for case, _, peer, result, target in cells[suite]
        if re.fullmatch(r"[\d.]+x", result) and re.match(r"[\d.]+x", target)
    ]
    ratios.barh(range(len(races)), [ratio for _, ratio in races], log=True)
    ratios.set_yticks(range(len(races)), [case[:70] for case, _ in races], fontsize=7)
    ratios.axvline(1, color="black")
    ratios.set(xlabel="times as fast as the peer", ylim=(len(races), -1), xlim=(0.5, None))
    narrow: dict[str, dict[int, float]] = {}
    for name, shape, _, _, seconds, *_ in cells["interfaces"]:
        rows, width = (int(part.replace(",", "")) for part in shape.split(" x "))
        if width == 8 and len(narrow) < 30:
            narrow.setdefault(name.strip("`"), {})[rows] = float(seconds)
    for index, (name, times) in enumerate(narrow.items()):
        growth.loglog(list(times), list(times.values()), ("-", "--", ":")[index // 10], label=name)
    growth.set(xlabel="rows of 8 columns, at four sites", ylabel="seconds for detect")
    if narrow:
        growth.legend(fontsize=8, ncols=2)
    figure.savefig(PAGE.with_name("speed.png"), dpi=90)
