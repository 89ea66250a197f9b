"""A site's long-term Ed25519 key, and its public half as text."""

import base64
import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from distad.config.base import FilePath
from distad.errors import InputError, require

_PREFIX = "ed25519:"


def create_identity(path: FilePath) -> str:
    """Write a new private key that only its owner can read, and return the public key."""
    key, target = Ed25519PrivateKey.generate(), Path(path).expanduser()
    content = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    try:
        descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise InputError(f"{path} exists, and a key is never replaced") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
    except BaseException:
        target.unlink()
        raise
    return format_public_key(key.public_key())


def read_identity(path: FilePath) -> Ed25519PrivateKey:
    source = Path(path).expanduser()
    try:
        key = serialization.load_pem_private_key(source.read_bytes(), None)
    except OSError as error:
        raise InputError(f"--identity: {path} cannot be read: {error.strerror}") from None
    except ValueError, TypeError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"--identity: {path} is not a private key from `distad keygen`")
    require(
        os.name != "posix" or not source.stat().st_mode & 0o077,
        f"--identity: other users have access to {path}; restrict it with `chmod 600`",
    )
    return key


def format_public_key(key: Ed25519PublicKey) -> str:
    return _PREFIX + base64.urlsafe_b64encode(key.public_bytes_raw()).decode().rstrip("=")


def parse_public_key(text: object) -> Ed25519PublicKey | None:
    """None unless `text` is exactly what `format_public_key` gives."""
    try:
        raw = base64.urlsafe_b64decode(str(text).removeprefix(_PREFIX) + "=")
        key = Ed25519PublicKey.from_public_bytes(raw)
    except ValueError:
        return None
    return key if format_public_key(key) == text else None
