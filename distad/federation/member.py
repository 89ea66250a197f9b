"""This site's part in one run of a federation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.terms import Term
from distad.config.federation import FederationOptions
from distad.errors import InputError, SiteError, require, shorten_text
from distad.federation.channel import Channel
from distad.federation.identity import format_public_key, read_identity
from distad.federation.log import ContributionLog
from distad.federation.roster import Roster
from distad.federation.secure_sums import SecureSums
from distad.federation.store import Store

DEFAULT_TIMEOUT = 60.0


class Member:
    """Creating one checks the files and sends nothing. The first term starts the handshake.

    `settings` are the options that all sites must share, as JSON. `row_counts` has each site's
    rows, once the data is open. `totals` are figures of the whole run, for the summary.
    """

    def __init__(
        self, options: FederationOptions, settings: dict[str, Any], timeout: float | None
    ) -> None:
        assert options.federation and options.identity and options.run
        self._roster, identity = Roster.read(options.federation), read_identity(options.identity)
        if (site := self._roster.find_site(identity.public_key())) is None:
            raise InputError(
                f"{options.federation} lists no site with the key in {options.identity}, "
                f"which is {format_public_key(identity.public_key())}"
            )
        self.site, self.names, self.run = site, tuple(self._roster.keys), options.run
        default_log = f"{options.identity}.{options.run}.log"
        self.log_path = Path(options.federation_log or default_log).expanduser()
        self.settings, self.min_sites = settings, self._roster.min_sites
        self.row_counts: dict[str, int] = {}
        self.totals: dict[str, Any] = {}
        self._store = Store(self._roster.exchange, self.run)
        self._store.require_unused_run(site)
        self.exchange_location = self._store.location
        timeout = timeout or DEFAULT_TIMEOUT
        self._channel = Channel(self._roster, identity, site, self.run, self._store, timeout)
        self.ledger = self._channel.ledger
        self._log: ContributionLog | None = None
        self._sums: SecureSums | None = None
        self.aggregator = Aggregator(
            len(self.names), self._exchange, self._record, bool(settings.get("allow_rows"))
        )

    @contextmanager
    def take_part(self) -> Iterator[None]:
        """Terms can be exchanged inside this block. If it fails, the other sites are told."""
        with closing(self._store), closing(ContributionLog(self.log_path)) as log:
            self._log = log
            log.write_line(
                f"Run {self.run} of {', '.join(self.names)}, as {self.site}, "
                f"through {self.exchange_location}"
            )
            try:
                yield
            except BaseException as error:
                self._channel.abort()
                log.write_line(f"Failed: {type(error).__name__}: {error}")
                raise
            finally:
                self._log = self._sums = None
            totals = self.ledger.totals()
            log.write_line(f"Finished: {totals['bytes']:,} bytes in {totals['rounds']} rounds")

    def write_log(self, text: str) -> None:
        self._get_log().write_line(text)

    def require_agreement(self, settings: Sequence[Mapping[str, Any]]) -> None:
        """Raise unless the disclosed `settings` of every site equal this site's."""
        own = settings[self.names.index(self.site)]
        for site, other in zip(self.names, settings, strict=True):
            for name in {**own, **other}:
                ours, theirs = (shorten_text(each.get(name), 200) for each in (own, other))
                require(
                    own.get(name) == other.get(name),
                    f"site {site!r} has another `{name}`: {theirs}, where this site has {ours}",
                )

    def _get_log(self) -> ContributionLog:
        if self._log is None:
            raise SiteError(f"the federation's run {self.run!r} has ended")
        return self._log

    def _record(self, verb: str, label: str, value: Any) -> None:
        self._get_log().write_value(verb, label, value)

    def _exchange(self, terms: Sequence[Term]) -> list[Any]:
        if self._sums is None:
            self.write_log("Round 0: sending a key for this run, the version and a roster digest")
            self._store.require_unused_run(self.site)
            self._store.create_directory()
            self._sums = SecureSums.from_handshake(self._channel, self._roster.compute_digest())
        size = sum(len(term.data) for term in terms)
        self.write_log(f"Round {self._channel.round_number}: sending the above, in {size:,} bytes")
        return self._sums.exchange(terms)
