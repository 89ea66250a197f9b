"""A site's refusal to send rows, which its own workers enforce on whatever leaves them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from distad.backends.tasks import list_parts
from distad.errors import InputError

NO_ROWS_RESOURCE = "no-rows"


_guarded_site: ContextVar[str | None] = ContextVar("guarded_site", default=None)


@contextmanager
def guard_site(site: str | None) -> Iterator[None]:
    token = _guarded_site.set(site)
    try:
        yield
    finally:
        _guarded_site.reset(token)


def check_egress[Value](message: Value) -> Value:
    """Every message passes through here before it leaves its site, on the ledger or off it."""
    site = _guarded_site.get()
    if site is not None and contains_rows(message):
        raise create_refusal(site)
    return message


def contains_rows(value: Any) -> bool:
    if getattr(type(value), "payload_kind", None) == "rows":
        return len(value) > 0
    return any(map(contains_rows, list_parts(value)))


def create_refusal(site: str) -> InputError:
    return InputError(
        f"site {site!r} refuses to send rows (its workers declare {NO_ROWS_RESOURCE}); "
        "use --strategy model-exchange or local, without --keep"
    )
