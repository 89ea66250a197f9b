"""Timestamps as people write them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import distad
from distad.io.times import parse_times

INSTANTS = pd.date_range("1999-12-25 00:07:09", periods=300, freq="173h")


def parse_cells(cells, order=None):
    return parse_times(pa.chunked_array([pa.array(list(cells), pa.string())]), "t", order)


def to_microseconds(instants):
    return pd.DatetimeIndex(instants).as_unit("us").asi8


@pytest.mark.parametrize(
    ("layout", "order"),
    [
        ("%Y-%m-%d %H:%M:%S", None),
        ("%Y-%m-%dT%H:%M:%S.%f", "dmy"),
        ("%Y/%m/%d %H:%M:%S,000", "dmy"),
        ("%d %b %Y %H:%M:%S", None),
        ("%d-%b-%y %H:%M:%S", "mdy"),
        ("%A, %B %d, %Y %I:%M:%S %p", None),
        ("%d/%b/%Y:%H:%M:%S", None),
        ("%d.%m.%Y %H:%M:%S", "dmy"),
        ("%m/%d/%y %I:%M:%S%p", "mdy"),
        ("%y-%m-%d %H:%M:%S", "ymd"),
    ],
)
def test_layouts(layout, order):
    times = parse_cells(["n/a", *INSTANTS.strftime(layout)], order)
    assert (times.is_clock, times.zone) == (True, None)
    np.testing.assert_array_equal(times.values, [np.nan, *to_microseconds(INSTANTS)])


@pytest.mark.parametrize("layout", ["%Y-%m-%dT%H:%M:%S%z", "%a, %d %b %Y %H:%M:%S %z"])
@pytest.mark.parametrize("zone", ["America/St_Johns", "Asia/Kolkata"])
def test_offsets_give_instants_in_utc(layout, zone):
    times = parse_cells(INSTANTS.tz_localize("UTC").tz_convert(zone).strftime(layout))
    assert times.zone == "UTC"
    np.testing.assert_array_equal(times.values, to_microseconds(INSTANTS))


def test_dates_that_settle_their_own_order_need_no_option():
    times = parse_cells(["31/1/2024", "1/31/2024", "2/2/2024 9:05", "2024-03"])
    expected = ["2024-01-31 00:00", "2024-01-31 00:00", "2024-02-02 09:05", "2024-03-01 00:00"]
    np.testing.assert_array_equal(times.values, to_microseconds(expected))


def test_numbers_as_text_are_plain_numbers():
    times = parse_cells(["007", " 8.5", "n/a"])
    assert not times.is_clock
    np.testing.assert_array_equal(times.values, [7, 8.5, np.nan])


@pytest.mark.parametrize(
    ("cells", "order", "message"),
    [
        # In a partition of its own, the second date would have nothing to settle it.
        (["31/01/2024", "01/02/2024"], None, "say which with date_order="),
        (["24-01-31"], None, "say which with date_order="),
        (["01/02/2024", "01/31/2024"], "dmy", "is date_order='dmy' right"),
        (["2023-02-29"], None, "not dates"),
        (["2024-01-01 25:00"], None, "not dates"),
        (["3 Foo 2024"], "dmy", "not dates"),
        (["2024-01-01", "now"], None, "not dates"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], None, "in some rows and not in others"),
    ],
)
def test_doubtful_dates_are_refused(cells, order, message):
    with pytest.raises(distad.InputError, match=message):
        parse_cells(cells, order)
