"""A trial fit at one site, which shows whether a user's detector sends only sums."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.terms import Operation, Term
from distad.detectors.base import Detector
from distad.detectors.thresholds import default_limit
from distad.errors import TooFewRows
from distad.sites import Sites, run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.driver import Session
from distad.sites.federated import federate_rows

_OTHER_SITE = ""


@dataclass(frozen=True)
class _Loopback:
    """Stands for a `Member` whose only peer has no rows, so that each total is its own term."""

    site: str
    names: tuple[str, ...]
    aggregator: Aggregator


def rehearse_fit(
    detector: Detector, sources: dict[str, Any], roles: ColumnRoles, session: Session
) -> None:
    """Raises the error that a federated fit would meet. Nothing leaves this site."""
    rows = run(Dataset.open(sources, roles, session)).rows
    (site,) = sources
    member: Any = _Loopback(site, (site, _OTHER_SITE), Aggregator(1, _return_own_terms))
    with suppress(TooFewRows):
        run(
            _fit_with_limit(
                detector, federate_rows(rows, member, {site: rows.n_rows, _OTHER_SITE: 0})
            )
        )


async def _fit_with_limit(detector: Detector, rows: Sites) -> None:
    await default_limit(await detector.clone_unfitted().fit_partitions(rows), rows)


def _return_own_terms(terms: Sequence[Term]) -> list[Any]:
    return [[term.data] if term.operation is Operation.DISCLOSE else term.data for term in terms]
