"""Signed messages in numbered rounds: each site writes one, and waits for all the others'."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from distad.backends.ledger import Ledger
from distad.errors import SiteError
from distad.federation.messages import IncompleteMessage, InvalidMessage, Kind, Message
from distad.federation.roster import Roster
from distad.federation.store import Store
from distad.io.columns import abridge
from distad.serialization.codec import Size

EXCHANGE = "exchange"
# A peer's message may exceed this site's by this much, which bounds what a bad store can cost.
_MAX_EXCESS_SIZE = 16 << 20
# After a poll that found nothing, the next one reads only this many sites, in rotation.
_MAX_IDLE_READS = 4
# The pause between polls is this fraction of the time waited, within these bounds in seconds.
_POLL_FRACTION, _MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.2, 0.01, 5.0


class Channel:
    """`session_keys` has each site's public X25519 key, which ties its messages to this run."""

    def __init__(
        self,
        roster: Roster,
        identity: Ed25519PrivateKey,
        site: str,
        run: str,
        store: Store,
        timeout: float,
    ) -> None:
        self.names, self.site, self.run = tuple(roster.keys), site, run
        self.ledger = Ledger()
        self.session_keys: dict[str, bytes] = {}
        self._roster, self._identity, self._store, self._timeout = roster, identity, store, timeout
        self._suspects: Sequence[str] = ()

    @property
    def round_number(self) -> int:
        """That of the next message to write. The handshake is round 0."""
        return self.ledger.rounds

    def exchange[Content](
        self, kind: Kind, body: bytes, parse: Callable[[str, bytes], Content]
    ) -> dict[str, Content]:
        """Send `body`, and return `parse(sender, its body)` for each other site."""
        round_number = self.round_number
        max_size = self._send(kind, body) + _MAX_EXCESS_SIZE
        pending, contents = [name for name in self.names if name != self.site], {}
        started, is_idle = time.monotonic(), False
        while True:
            waited, incomplete = time.monotonic() - started, []
            polled = pending[:_MAX_IDLE_READS] if is_idle and waited < self._timeout else pending
            files = self._store.read(round_number, polled, max_size)
            for sender, data in zip(polled, files, strict=True):
                try:
                    if data is not None:
                        body = self._open_message(data, sender, kind, round_number)
                        contents[sender] = parse(sender, body)
                except IncompleteMessage:
                    incomplete.append(sender)
                except InvalidMessage as error:
                    self._suspects = [sender]
                    raise SiteError(
                        f"the message of site {sender!r} in round {round_number} {error}"
                    ) from None
            is_idle = contents.keys().isdisjoint(polled)
            rotated = pending[len(polled) :] + polled
            if not (pending := [name for name in rotated if name not in contents]):
                return contents
            if waited >= self._timeout:
                self._suspects = [name for name in self.names if name in pending]
                raise self._create_timeout_error(round_number, self._suspects, incomplete)
            interval = min(max(_POLL_FRACTION * waited, _MIN_POLL_INTERVAL), _MAX_POLL_INTERVAL)
            time.sleep(max(0, min(interval, started + self._timeout - time.monotonic())))

    def abort(self) -> None:
        """Tell the others, in place of the next message. The cause stays at this site."""
        if self.round_number:
            with suppress(SiteError):
                self._send(Kind.ABORT, bytes(name in self._suspects for name in self.names))

    def _send(self, kind: Kind, body: bytes) -> int:
        message = Message(kind, self.round_number, self.session_keys[self.site], body)
        data = message.sign(self._identity, self.run, self.site)
        self.ledger.record(self.site, EXCHANGE, Size(len(data), "summary", 0))
        self.ledger.rounds += 1  # Even if the write fails, the round is never used again.
        self._store.write(message.round_number, self.site, data)
        return len(data)

    def _open_message(self, data: bytes, sender: str, kind: Kind, round_number: int) -> bytes:
        message = Message.verify(data, self._roster.keys[sender], self.run, sender)
        if message.round_number != round_number:
            raise InvalidMessage(f"is replayed from round {message.round_number}")
        if self.session_keys.setdefault(sender, message.session_key) != message.session_key:
            raise InvalidMessage("is replayed from another run of the same name")
        if message.kind is Kind.ABORT:
            self._suspects = list(compress(self.names, message.body))
            cause = "its own error message says why"
            if self._suspects:
                cause = f"it got no valid message from {_list_sites(self._suspects)}"
            self._suspects = self._suspects or [sender]
            raise SiteError(f"site {sender!r} ended the run in round {round_number}: {cause}")
        if message.kind is not kind:
            raise InvalidMessage("is of the wrong kind")
        return message.body

    def _create_timeout_error(
        self, round_number: int, pending: Sequence[str], incomplete: Sequence[str]
    ) -> SiteError:
        problems = []
        if absent := [name for name in pending if name not in incomplete]:
            verb = f"sent nothing in round {round_number}" if round_number else "did not start"
            problems.append(f"{_list_sites(absent)} {verb}")
        if incomplete:
            problems.append(
                f"the message of {_list_sites(incomplete)} in round {round_number} is truncated "
                "or half-written"
            )
        return SiteError(
            f"{', and '.join(problems)} (the site timeout is {self._timeout:g} s). A run never "
            "continues without a site: start all of them again, with a new run name"
        )


def _list_sites(names: Sequence[str]) -> str:
    return f"site{'s' * (len(names) > 1)} {abridge([repr(name) for name in names])}"
