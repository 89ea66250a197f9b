"""The handshake, and the rounds in which masked terms become totals."""

from collections.abc import Sequence
from typing import Any, Self

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from distad.aggregation.terms import Operation, Term, Vector, describe_layout
from distad.errors import InputError, SiteError, require, shorten_text
from distad.federation.channel import Channel
from distad.federation.encryption import decrypt_payload, encrypt_payload
from distad.federation.keys import PairKeys, compute_digest
from distad.federation.messages import (
    MAX_BODY_SIZE,
    InvalidMessage,
    Kind,
    join_fields,
    split_fields,
)
from distad.version import VERSION


class SecureSums:
    def __init__(self, channel: Channel, keys: PairKeys) -> None:
        self._channel = channel
        self._keys = keys

    @classmethod
    def from_handshake(cls, channel: Channel, roster_digest: str) -> Self:
        """Round 0. The X25519 key is never stored, so a stolen identity opens no earlier run."""
        key = X25519PrivateKey.generate()
        channel.session_keys[channel.site] = key.public_key().public_bytes_raw()
        hello = [VERSION.encode(), roster_digest.encode()]

        def check_hello(sender: str, body: bytes) -> None:
            version, *rest = split_fields(body) or [b""]
            if version != hello[0]:
                shown = shorten_text(version.decode(errors="replace"))
                raise InputError(
                    f"site {sender!r} runs distad {shown}, "
                    f"and this site {VERSION}; all sites need the same version"
                )
            require(
                rest == hello[1:],
                f"site {sender!r} has another federation file: its sites, their order, their keys "
                "or `min-sites` differ from this site's",
            )

        channel.exchange(Kind.HELLO, join_fields(hello), check_hello)
        public_keys = [channel.session_keys[name] for name in channel.names]
        transcript = compute_digest(channel.run.encode(), *hello, *public_keys)
        index = channel.names.index(channel.site)
        peers = {peer: raw for peer, raw in enumerate(public_keys) if peer != index}
        try:
            return cls(channel, PairKeys.from_public_keys(index, key, peers, transcript))
        except ValueError:
            raise SiteError("a site sent an invalid key for this run") from None

    def exchange(self, terms: Sequence[Term]) -> list[Any]:
        """One round. The payload is the layout's digest, the masked vector and any disclosures."""
        channel, keys, round_number = self._channel, self._keys, self._channel.round_number
        layout = compute_digest(describe_layout(terms))
        masked = keys.apply_masks(Vector.from_terms(terms), b"%d" % round_number, layout)
        disclosed = [term for term in terms if term.operation is Operation.DISCLOSE]
        own_fields = [layout, masked.to_bytes(), *(term.data for term in disclosed)]
        require(
            sum(map(len, own_fields)) <= MAX_BODY_SIZE,
            f"a message of {terms[0].label} would exceed {MAX_BODY_SIZE >> 20:,} MiB; "
            "use fewer columns or segments",
        )

        def parse_payload(sender: str, body: bytes) -> list[bytes]:
            payload = decrypt_payload(body, keys, channel.names.index(sender), round_number)
            fields = split_fields(payload)
            if fields[:1] != [layout]:
                raise InvalidMessage(
                    f"is for other sums than this site's ({terms[0].label}), so the sites' "
                    "computations have diverged; check that their libraries' versions match"
                )
            if len(fields) != len(own_fields) or len(fields[1]) != len(own_fields[1]):
                raise InvalidMessage("has a malformed body")
            return fields

        body = encrypt_payload(join_fields(own_fields), keys, round_number)
        payloads = channel.exchange(Kind.ROUND, body, parse_payload)
        others = (Vector.from_bytes(fields[1], len(masked.added)) for fields in payloads.values())
        replies: dict[Term, Any] = dict(masked.combine(others).split(terms))
        payloads[channel.site] = own_fields
        for index, term in enumerate(disclosed, 2):
            replies[term] = [payloads[name][index] for name in channel.names]
        return [replies[term] for term in terms]
