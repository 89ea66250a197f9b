"""The signed envelope of every file in the exchange.

Layout, little-endian: `distadfd`, a 1-byte kind, a 4-byte round, the sender's 32-byte X25519 key
for this run, a 4-byte body length, the body, and an Ed25519 signature. The signature also covers
the names of the run and the sender. Only the length is used before the signature is verified.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from distad.federation.keys import compute_digest

MAX_BODY_SIZE = 1 << 30
_MAGIC = b"distadfd"
_HEADER = struct.Struct("<8sBI32sI")
_LENGTH = struct.Struct("<I")
_SIGNATURE_SIZE = 64


class InvalidMessage(ValueError):
    """Its text completes the phrase "the message ..."."""


class IncompleteMessage(InvalidMessage):
    """The bytes may be the start of a valid message, which is still being written."""


class Kind(IntEnum):
    HELLO = 1  # The body is the version and a digest of the roster, in clear.
    ROUND = 2  # The body is encrypted for the roster.
    ABORT = 3  # The body has a byte for each site, in clear: 1 if its message failed.


@dataclass(frozen=True)
class Message:
    kind: Kind
    round_number: int
    session_key: bytes
    body: bytes

    def sign(self, key: Ed25519PrivateKey, run: str, sender: str) -> bytes:
        fields = self.kind, self.round_number, self.session_key, len(self.body)
        content = _HEADER.pack(_MAGIC, *fields) + self.body
        return content + key.sign(_compute_signed_digest(content, run, sender))

    @classmethod
    def verify(cls, data: bytes, key: Ed25519PublicKey, run: str, sender: str) -> Self:
        """Raises `InvalidMessage` unless `sender` signed `data` with `key`, for this `run`."""
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise InvalidMessage("is not in distad's format")
        if len(data) < _HEADER.size:
            raise IncompleteMessage("is truncated or half-written")
        _, kind, round_number, session_key, body_size = _HEADER.unpack_from(data)
        end = _HEADER.size + body_size
        if len(data) < end + _SIGNATURE_SIZE:
            raise IncompleteMessage("is truncated or half-written")
        try:
            key.verify(data[end:], _compute_signed_digest(data[:end], run, sender))
        except InvalidSignature:
            raise InvalidMessage(
                "has an invalid signature: it is forged, damaged or from another run, "
                "or the federation file lists the wrong key for that site"
            ) from None
        if kind not in Kind:
            raise InvalidMessage("is of an unknown kind")
        return cls(Kind(kind), round_number, session_key, data[_HEADER.size : end])


def join_fields(fields: Sequence[bytes]) -> bytes:
    return b"".join(part for field in fields for part in (_LENGTH.pack(len(field)), field))


def split_fields(data: bytes) -> list[bytes]:
    """The inverse of `join_fields`."""
    fields, position = [], 0
    while position < len(data):
        start = position + _LENGTH.size
        position = start + int.from_bytes(data[position:start], "little")
        if position > len(data):
            raise InvalidMessage("has a malformed body")
        fields.append(data[start:position])
    return fields


def _compute_signed_digest(content: bytes, run: str, sender: str) -> bytes:
    return compute_digest(b"distad federation message", run.encode(), sender.encode(), content)
