"""Encrypting a round's payload for every other site of the roster.

Each payload has a random key. That key is wrapped for each peer, under a key that is derived for
this pair, sender and round. Every key thus encrypts one plaintext, and the nonce can be constant.
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from distad.federation.keys import KEY_SIZE, PairKeys
from distad.federation.messages import InvalidMessage

_NONCE = bytes(12)
_WRAPPED_KEY_SIZE = KEY_SIZE + 16


def encrypt_payload(payload: bytes, keys: PairKeys, round_number: int) -> bytes:
    content_key = ChaCha20Poly1305.generate_key()
    wrapped_keys = [
        _create_wrapper(keys, peer, keys.index, round_number).encrypt(_NONCE, content_key, None)
        for peer in sorted(keys.secrets)
    ]
    return b"".join([*wrapped_keys, ChaCha20Poly1305(content_key).encrypt(_NONCE, payload, None)])


def decrypt_payload(body: bytes, keys: PairKeys, sender: int, round_number: int) -> bytes:
    start = _WRAPPED_KEY_SIZE * (keys.index - (keys.index > sender))
    wrapper = _create_wrapper(keys, sender, sender, round_number)
    try:
        content_key = wrapper.decrypt(_NONCE, body[start : start + _WRAPPED_KEY_SIZE], None)
        ciphertext = body[_WRAPPED_KEY_SIZE * len(keys.secrets) :]
        return ChaCha20Poly1305(content_key).decrypt(_NONCE, ciphertext, None)
    except InvalidTag, ValueError:
        raise InvalidMessage(
            "cannot be decrypted: it or a start message is replayed from an earlier run"
        ) from None


def _create_wrapper(keys: PairKeys, peer: int, sender: int, round_number: int) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(keys.derive_key(peer, b"wrap", b"%d" % sender, b"%d" % round_number))
