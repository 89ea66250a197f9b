"""A federation's first rounds: the sites compare options and columns, and pool their surveys."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.search import find_maxima
from distad.coroutines import gather
from distad.errors import require
from distad.io.column_formats import resolve_offsets
from distad.io.columns import Column, abridge, find_mixed_keys, match_key, union_columns
from distad.io.dates import MIXED_ZONES, explain_unreadable
from distad.io.profiles import DistinctCount, TableProfile
from distad.sites.federated import require_enough_rows
from distad.sites.roles import ColumnRoles, resolve_columns
from distad.sites.surveys import ColumnFacts, Surveys
lazy from distad.federation.member import Member

type _Schema = dict[str, Any]


@dataclass(frozen=True)
class SharedColumns:
    """What the surveys and profiles of all sites' rows together would show."""

    facts: ColumnFacts
    profile: TableProfile
    offsets: dict[str, int]

    @classmethod
    async def from_surveys(
        cls,
        member: Member,
        surveys: Surveys,
        profile: TableProfile,
        row_count: int,
        roles: ColumnRoles,
    ) -> Self:
        """Also sets `member.row_counts`. No sum is sent unless options and columns agree."""
        require_enough_rows(member, row_count)
        aggregator = member.aggregator
        settings, row_counts, schemas = await gather(
            aggregator.disclose("options", member.settings),
            aggregator.disclose("row count", row_count),
            aggregator.disclose("column names and types", _describe_schema(surveys, profile)),
        )
        member.require_agreement(settings)
        member.row_counts = dict(zip(member.names, row_counts, strict=True))
        groups = [[Column(*fields) for fields in schema["columns"]] for schema in schemas]
        _require_same_columns(member, groups)
        columns = union_columns(groups)
        mixed = find_mixed_keys(columns, groups) | set(_list_keys(schemas, "mixed"))
        ignored = set(map(match_key, resolve_columns(roles.ignore, columns, "--ignore")))
        for schema in schemas:  # No total describes the cells of an ignored column.
            for field in ("integers", "texts", "large integers"):
                schema[field] = [key for key in schema[field] if key not in ignored]
        dates, profile, offsets = await gather(
            _find_dates(aggregator, surveys, schemas),
            _merge_profiles(aggregator, profile, schemas),
            _find_offsets(aggregator, surveys, _list_keys(schemas, "large integers")),
        )
        partial = set(_list_keys(schemas, "partial"))
        facts = ColumnFacts(
            columns,
            [c.name for c in columns if match_key(c.name) in mixed],
            [c.name for c in columns if match_key(c.name) in partial and not c.numeric],
            dates,
        )
        return cls(facts, profile, offsets)


def _describe_schema(surveys: Surveys, profile: TableProfile) -> _Schema:
    """Types and formats only. Nothing here is a cell or a count of cells."""
    evidence, facts = surveys.list_date_evidence(), surveys.collect_facts()
    return {
        "columns": [astuple(column) for column in surveys.columns],
        "mixed": list(map(match_key, facts.mixed)),
        "partial": list(map(match_key, facts.partial)),
        "integers": sorted(profile.numbers),
        "texts": sorted(profile.texts),
        "large integers": sorted(surveys.list_magnitudes()),
        "dates": [key for key in evidence if any(each.date_count for each in evidence[key][0])],
        "date formats": {
            key: [explain_unreadable(chunks, orders), chunks[0].is_zoned]
            for key, (chunks, orders) in evidence.items()
        },
    }


def _list_keys(schemas: Sequence[_Schema], field: str) -> list[str]:
    return sorted({key for schema in schemas for key in schema[field]})


def _require_same_columns(member: Member, groups: Sequence[Sequence[Column]]) -> None:
    """Their order and case may differ, and so may partition keys and saved indexes."""
    names = [{match_key(c.name): c.name for c in group if not c.is_metadata} for group in groups]
    own = names[member.names.index(member.site)]
    for site, other in zip(member.names, names, strict=True):
        extra = [other[key] for key in other if key not in own]
        absent = [own[key] for key in own if key not in other]
        differences = [f"it also has {abridge(extra)}"] * bool(extra)
        differences += [f"it lacks {abridge(absent)}"] * bool(absent)
        require(
            not differences,
            f"site {site!r} has other columns than this site: {', and '.join(differences)}",
        )


async def _find_dates(
    aggregator: Aggregator, surveys: Surveys, schemas: Sequence[_Schema]
) -> dict[str, str | None]:
    keys, evidence = _list_keys(schemas, "dates"), surveys.list_date_evidence()
    if not keys:
        return {}
    own = (evidence[key][0] if key in evidence else [] for key in keys)
    margins = [sum(each.date_count - each.other_count for each in chunks) for chunks in own]
    dates = {}
    for key, margin in zip(keys, await aggregator.add("dates less others", margins), strict=True):
        if margin > 0:
            formats = [s["date formats"][key] for s in schemas if key in s["date formats"]]
            reasons, zones = zip(*formats, strict=True)
            dates[key] = next(filter(None, reasons), MIXED_ZONES if len(set(zones)) > 1 else None)
    return dates


async def _merge_profiles(
    aggregator: Aggregator, own: TableProfile, schemas: Sequence[_Schema]
) -> TableProfile:
    """A column that lacks integers at some site is no counter, so its sums are not sent."""
    integers = set.intersection(*(set(schema["integers"]) for schema in schemas))
    empty = DistinctCount.from_hashes(np.zeros(0))
    texts = {key: own.texts.get(key, empty) for key in _list_keys(schemas, "texts")}
    if not (integers or texts):
        return TableProfile()
    aligned = TableProfile(own.row_count, {key: own.numbers[key] for key in integers}, texts)
    return await aligned.aggregate(aggregator.enter_scope("search for identifiers"))


async def _find_offsets(
    aggregator: Aggregator, surveys: Surveys, keys: list[str]
) -> dict[str, int]:
    if not keys:
        return {}
    magnitudes = surveys.list_magnitudes()
    own = [np.array(list(magnitudes.get(key, ())), float) for key in keys]
    ends = np.array([[np.max(sign * each, initial=-np.inf) for sign in (-1, 1)] for each in own])
    ends = await find_maxima(aggregator, "range of large integers, in units of 2**32", ends)
    pairs = zip(keys, ends.tolist(), strict=True)
    return resolve_offsets({key: {-int(low), int(high)} for key, (low, high) in pairs})
