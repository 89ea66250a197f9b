"""Connecting to the sites and opening their data, for the duration of a job."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

from distad.backends.ledger import Ledger
from distad.config.federation import FederationOptions
from distad.errors import SiteLost, make_printable, require
from distad.pipeline.job import Job
from distad.sites import run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.driver import Session
from distad.sites.placement import Placement
from distad.sites.sources import name_sites, read_streams
lazy from distad.federation.member import Member
lazy from distad.pipeline.federated.admission import create_member, is_user_defined
lazy from distad.pipeline.federated.rehearsal import rehearse_fit


@dataclass(frozen=True)
class Connection:
    """Where a job runs, and the callback that receives the fraction done of each round."""

    placement: Placement
    progress: Callable[[float], None] | None = None
    federation: Member | None = None
    # A user's detector, whose summaries are not known to be sums until a trial fit.
    untried_detector: Any = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(Placement.from_arguments(arguments), arguments.get("progress"))

    @classmethod
    def from_job(cls, job: Job, arguments: Mapping[str, Any], command: str) -> Self:
        """With the federation that `arguments` name, if any. Raises if `job` cannot run in it."""
        connection = cls.from_arguments(arguments)
        if FederationOptions.from_arguments(arguments).federation is None:
            return connection
        member = create_member(job, arguments, command)
        untried = job.detector if is_user_defined(job.detector) else None
        return replace(connection, federation=member, untried_detector=untried)

    def try_detector(self, sources: dict[str, Any], roles: ColumnRoles, session: Session) -> None:
        if self.untried_detector is not None:
            rehearse_fit(self.untried_detector, sources, roles, session)

    def name_sources(self, data: Any) -> dict[str, Any]:
        sources = name_sites(data)
        if self.federation is None:
            return sources
        require(
            len(sources) == 1,
            "a federation's site has one DATA; for several files, give a directory or a pattern",
        )
        return {self.federation.site: next(iter(sources.values()))}

    @contextmanager
    def open_dataset(self, data: Any, roles: ColumnRoles) -> Iterator[Dataset]:
        sources, member = self.name_sources(data), self.federation
        with (
            self.placement.session(sources) as session,
            member.take_part() if member else nullcontext(),
        ):
            self.try_detector(sources, roles, session)
            silent = session.report
            # A federation has its own ledger, since what happens inside one site is not traffic.
            session.ledger, session.report = None if member else Ledger(), self.progress or silent
            try:
                dataset = run(Dataset.open(sources, roles, session, member))
                for note in dataset.notes:
                    logging.getLogger("distad").info("%s", make_printable(note))
                self.placement.check_sizes(dataset.rows)
                with dataset.freeze_sources():
                    yield dataset
            finally:
                session.report = silent

    def run_job[Output](
        self, data: Any, roles: ColumnRoles, job: Callable[[Dataset], Output]
    ) -> Output:
        """`job(dataset)`. If a site in `allow_missing` is lost, it starts again without that."""
        placement, data = self.placement, read_streams(data)
        while True:
            try:
                with replace(self, placement=placement).open_dataset(data, roles) as dataset:
                    return job(dataset)
            except SiteLost as error:
                if not set(error.sites) <= set(placement.dispensable) - set(placement.lost):
                    raise
                placement = replace(placement, lost=(*placement.lost, *error.sites))
