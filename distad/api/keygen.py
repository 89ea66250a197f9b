"""`keygen`."""

from distad.config.base import FilePath
lazy from distad.federation.identity import create_identity


def keygen(out: FilePath) -> str:
    """Create this site's identity for a federation.

    Parameters
    ----------
    out : path
        The new file for the private key. Only its owner can read it, and it is never replaced.

    Returns
    -------
    str
        The public key, for the federation file.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     keygen(f"{directory}/eu.key").startswith("ed25519:")
    True
    """
    return create_identity(out)
