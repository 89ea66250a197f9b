"""Asking the sites which columns are identifiers, and which are bands."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distad.coroutines import gather
from distad.io.bands import has_bands, profile_bands
from distad.io.columns import match_key
from distad.io.identifiers import is_nearly_unique, profile_identifiers, profile_residues
from distad.io.profiles import TableProfile
from distad.io.table import Table
from distad.sites.driver import Partition, Request, merge
from distad.sites.placement import MIN_PINNED_ROWS
from distad.sites.roles import ColumnRoles
from distad.sites.sites import Sites


async def collect_profile(tables: Sites, roles: ColumnRoles) -> TableProfile:
    """The profile that shows identifiers. It shares the round of the survey."""
    if not roles.finds_identifiers or roles.columns is not None:
        return TableProfile()
    with_text = roles.categories != "never"
    return await _reduce_chunks(tables, profile_identifiers, with_text, roles.takes_dates)


async def find_counters(tables: Sites, profile: TableProfile, names: Sequence[str]) -> list[str]:
    """The counters among these columns. Any that `profile` leaves unsettled take one more round."""
    verdicts = {
        name: sums.classify_column(name)
        for name in names
        if (sums := profile.numbers.get(match_key(name))) and sums.cell_count == profile.row_count
    }
    if unsettled := [name for name, verdict in verdicts.items() if verdict is None]:
        residues = (await _reduce_chunks(tables, profile_residues, unsettled)).numbers
        verdicts |= {name: residues[match_key(name)].is_counter(name) for name in unsettled}
    return [name for name, verdict in verdicts.items() if verdict]


def find_unique_texts(profile: TableProfile, names: Iterable[str]) -> list[str]:
    return [
        name
        for name in names
        if (distinct := profile.texts.get(match_key(name))) and is_nearly_unique(distinct)
    ]


async def find_bands(tables: Sites, names: Sequence[str]) -> list[str]:
    """Those of the columns, which have both numbers and words, that are categories."""
    if not names:
        return []
    profile = await _reduce_chunks(tables, profile_bands, names)
    return [
        name
        for name, key in zip(names, map(match_key, names), strict=True)
        if key in profile.texts and has_bands(profile.numbers[key], profile.texts[key])
    ]


async def _reduce_chunks(
    tables: Sites, function: Callable[..., TableProfile], *arguments: Any
) -> TableProfile:
    """The sites' sizes are not checked yet, so one that is too small to take part sends nothing."""
    if tables.session.federation is not None:
        return await tables.reduce(_profile_table, function, *arguments)
    session, partitions = (
        tables.session,
        tables.view(_profile_table, function, *arguments).partitions,
    )
    guarded, others = list[Partition](), list[Partition]()
    for partition in partitions:
        is_guarded = session.runner.pinned_sites and (
            not session.allow_rows or session.runner.refuses_rows(partition.task.host)
        )
        (guarded if is_guarded else others).append(partition)
    replies = await gather(
        Request(session, guarded, merged=True, finish=_withhold_tiny),
        Request(session, others, merged=True),
    )
    return merge([profile for profiles in replies for profile in profiles])


def _profile_table(
    table: Table, function: Callable[..., TableProfile], *arguments: Any
) -> TableProfile:
    return merge([TableProfile(), *(function(c, *arguments) for c in table.chunks if len(c))])


def _withhold_tiny(profile: TableProfile) -> TableProfile:
    return profile if profile.row_count >= MIN_PINNED_ROWS else TableProfile()
