"""The manual stays true. Run this module to write its table of detectors again."""

import dataclasses
import re
from pathlib import Path

import pytest

from distad.detectors.registry import DETECTORS
from tests.helpers import POINT_DETECTORS

PROJECT = Path(__file__).parents[1]
PAGE = PROJECT / "docs" / "detectors.md"
TABLE = re.compile(r"(?<=tests\.test_docs -->\n).*(?=<!-- end of table)", re.DOTALL)


def format_detector_table():
    lines = [
        "| Name | Class | Finds | Assumes | Strategy | Rounds | What crosses | Exact |",
        "|---" * 8 + "|",
    ]
    for name, detector in POINT_DETECTORS.items():
        t = detector.traits
        cells = [t.finds, t.assumes, t.strategy, t.rounds, t.sends, "yes" if t.exact else "no"]
        lines.append("| " + " | ".join([f"`{name}`", f"`{detector.__name__}`", *cells]) + " |")
    return "\n".join(lines) + "\n"


def test_the_table_of_detectors_is_current():
    assert TABLE.search(PAGE.read_text()).group() == format_detector_table()


@pytest.mark.parametrize(
    "page", [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


@pytest.mark.parametrize("detector", DETECTORS.values(), ids=DETECTORS)
def test_a_docstring_lists_each_parameter_with_its_default(detector):
    section = detector.__doc__.partition("Parameters\n")[2].partition("\n\n")[0]
    documented = dict(re.findall(r"^(\w+) : .*, (optional|default=.*)$", section, re.MULTILINE))
    assert documented == {
        field.name: "optional"
        if field.default is None
        else f"default={field.default!r}".replace("'", '"')
        for field in dataclasses.fields(detector)
    }


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(format_detector_table(), PAGE.read_text()))
