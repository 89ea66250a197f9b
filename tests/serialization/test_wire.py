"""Replies are decoded against a list of types."""

import sys
from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest

from distad.backends.ledger import Ledger
from distad.io.rows import Rows
from distad.serialization.codec import EncodedMessage, decode
from distad.serialization.wire_types import WireTypes
from distad.sites import Sites, run
from distad.sites.driver import Session
from distad.summaries.counts import ArraySum


@dataclass
class RowCount:
    value: int


def count_rows(rows):
    return RowCount(len(rows))


def return_foreign_type(rows):
    return make_dataclass("Foreign", ["value"], module="distad.pipeline.demo")(1)


def collect_replies(function):
    return run(
        Sites.holding(Rows.from_values(np.eye(3)), Session(ledger=Ledger())).collect(function)
    )


def test_a_type_is_accepted_only_from_the_code_of_its_round():
    assert collect_replies(count_rows) == [RowCount(3)]
    with pytest.raises(ValueError, match="neither defines nor imports"):
        decode(EncodedMessage(RowCount(3)).to_bytes())


def test_a_reply_cannot_cause_an_import(monkeypatch):
    monkeypatch.delitem(sys.modules, "distad.pipeline.demo", raising=False)
    with pytest.raises(ValueError, match="neither defines nor imports"):
        collect_replies(return_foreign_type)
    assert "distad.pipeline.demo" not in sys.modules


def test_a_type_with_other_fields_is_refused():
    first, second = (make_dataclass("Pair", names, module=__name__) for names in ("ab", "ba"))
    message = EncodedMessage(first(1, 2)).to_bytes()
    assert decode(message, WireTypes(lambda: [first])) == first(1, 2)
    with pytest.raises(ValueError, match="fields differ"):
        decode(message, WireTypes(lambda: [second]))


def test_the_header_has_no_module_or_field_name():
    assert EncodedMessage(ArraySum(np.zeros(0))).size.bytes < 45
