"""Masks for pinned sites whose coordinator is to learn only totals.

The coordinator has no summary of its own to subtract, so each site needs masks with just its two
neighbours in a ring. A site keeps nothing between rounds but its private key.
"""

import secrets
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from distad.aggregation.terms import Vector
from distad.federation.keys import KEY_SIZE, PairKeys

_NONCE_SIZE = 12


def generate_site_secret() -> bytes:
    """An X25519 private key, and then a key with which the site encrypts its own state."""
    return X25519PrivateKey.generate().private_bytes_raw() + ChaCha20Poly1305.generate_key()


def derive_public_key(secret: bytes) -> bytes:
    return _get_private_key(secret).public_key().public_bytes_raw()


def list_neighbours(index: int, site_count: int) -> set[int]:
    return {(index - 1) % site_count, (index + 1) % site_count}


def mask_vector(
    vector: Vector,
    secret: bytes,
    index: int,
    neighbours: Mapping[int, bytes],
    round_id: bytes,
    layout: bytes,
) -> Vector:
    keys = PairKeys.from_public_keys(index, _get_private_key(secret), neighbours, b"pinned sites")
    return keys.apply_masks(vector, round_id, layout)


def encrypt_state(state: bytes, secret: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_SIZE)
    return nonce + ChaCha20Poly1305(secret[KEY_SIZE:]).encrypt(nonce, state, None)


def decrypt_state(data: bytes, secret: bytes) -> bytes:
    return ChaCha20Poly1305(secret[KEY_SIZE:]).decrypt(data[:_NONCE_SIZE], data[_NONCE_SIZE:], None)


def _get_private_key(secret: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(secret[:KEY_SIZE])
