"""What a federation adds to a job's summary, and to the result of `check`."""

from typing import Any

from distad.federation.member import Member
from distad.pipeline.job import Job


def summarise_run(member: Member) -> dict[str, Any]:
    """The summary's other counts are of this site's rows."""
    return {
        "site": member.site,
        "run": member.run,
        "rows": sum(member.row_counts.values()),
        **member.totals,
        "log": str(member.log_path),
    }


def list_notes(member: Member) -> list[str]:
    return [
        f"not the centralised result: {omission}; --allow-rows at every site would give that"
        for omission in sorted(member.aggregator.omissions)
    ]


def list_crossings(member: Member, job: Job) -> list[str]:
    """What this site would contribute and learn."""
    others = ", ".join(name for name in member.names if name != member.site)
    crossings = [
        f"to the operator of {member.exchange_location}: the sizes and times of encrypted messages",
        f"to and from {others}: options, column names and types, and row counts",
    ]
    if job.traits.family == "cross-site":
        return [
            *crossings,
            "to and from them: the sampling step and the time zone",
            "only as totals of all sites: the first and last time, each time bucket's sum of "
            "standardised deviations, and for each event the number of sites that deviate",
        ]
    if job.roles.context_columns:
        crossings.append("to and from them, if segments are fitted one by one: their row counts")
    if job.roles.label is not None:
        crossings.append(
            "to and from them, in `fit`: the count of normal rows, and the other label"
        )
    crossings.append(f"only as totals of all sites: {job.traits.sends}; the number of flags")
    if job.traits.reveals_values or job.config.has_count:
        crossings.append("some single values, such as a maximum or a median, without their site")
    if member.aggregator.allows_rows:
        return [*crossings, "ROWS: with --allow-rows, totals may reveal single rows"]
    return crossings
