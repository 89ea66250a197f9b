"""The keys that each pair of sites shares for one run, and the masks that come from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from distad.aggregation.terms import Vector

KEY_SIZE = 32


def compute_digest(*parts: bytes) -> bytes:
    """SHA-256. Each part is preceded by its length, so no two lists have the same encoding."""
    digest = hashes.Hash(hashes.SHA256())
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.finalize()


@dataclass(frozen=True, repr=False)
class PairKeys:
    """The X25519 secret of the site `index` with each of its peers, by the peer's index.

    `transcript` is a digest of what the sites agreed on at the start. Every key depends on it.
    """

    index: int
    secrets: dict[int, bytes]
    transcript: bytes

    @classmethod
    def from_public_keys(
        cls, index: int, key: X25519PrivateKey, peers: Mapping[int, bytes], transcript: bytes
    ) -> Self:
        """Raises `ValueError` for a public key of low order."""
        public_keys = {peer: X25519PublicKey.from_public_bytes(raw) for peer, raw in peers.items()}
        secrets = {peer: key.exchange(public_key) for peer, public_key in public_keys.items()}
        return cls(index, secrets, transcript)

    def derive_key(self, peer: int, purpose: bytes, *context: bytes) -> bytes:
        info = compute_digest(purpose, *context)
        return HKDF(hashes.SHA256(), KEY_SIZE, self.transcript, info).derive(self.secrets[peer])

    def apply_masks(self, vector: Vector, round_id: bytes, layout: bytes) -> Vector:
        """Add the mask shared with each later peer, and subtract that of each earlier one.

        A `round_id` must be used for one value only. The masks depend on `layout`, so they do not
        cancel between sites that contribute to different sums.
        """
        zeros = bytes(len(vector.added) + len(vector.xored))

        def expand_mask(peer: int) -> Vector:
            key = self.derive_key(peer, b"mask", round_id, layout)
            stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(zeros)
            return Vector.from_bytes(stream, len(vector.added))

        later = (expand_mask(peer) for peer in self.secrets if peer > self.index)
        earlier = (expand_mask(peer) for peer in self.secrets if peer < self.index)
        return vector.combine(later, earlier)
