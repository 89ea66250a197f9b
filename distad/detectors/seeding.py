"""`random_state`: None, an integer or a `numpy.random.RandomState`.

Only integers are sent to sites or written to files, so a `RandomState` supplies one seed for each
fit. None is the seed 0.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from distad.errors import require

type RandomStateLike = int | np.random.RandomState | None

_SEED_COUNT = 2**32


def check_random_state(random_state: object) -> None:
    is_integer = isinstance(random_state, int | np.integer) and not isinstance(random_state, bool)
    require(
        0 <= random_state < _SEED_COUNT  # type: ignore[operator]
        if is_integer
        else isinstance(random_state, np.random.RandomState | None),
        f"random_state must be None, an integer from 0 to {_SEED_COUNT - 1:,} or a "
        f"numpy.random.RandomState, not {random_state!r}",
    )


def draw_seed(random_state: RandomStateLike) -> int:
    """An integer seed. This advances a `RandomState`."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(_SEED_COUNT, dtype=np.int64))
    return int(random_state or 0)


def draw_seed_parameters(detector: Any) -> dict[str, Any]:
    """Replacements for the parameters that hold a `RandomState`, also in a wrapped detector."""
    if isinstance(random_state := getattr(detector, "random_state", None), np.random.RandomState):
        return {"random_state": draw_seed(random_state)}
    inner = getattr(detector, "detector", None)
    if inner is not None and (parameters := draw_seed_parameters(inner)):
        return {"detector": replace(inner, **parameters)}
    return {}


@contextmanager
def fix_seed(detector: Any) -> Iterator[None]:
    """Give `detector` an integer seed during a fit, then restore its parameters for `get_params`.

    `get_seed_parameters` returns the replacements afterwards.
    """
    state, replacements = vars(detector), draw_seed_parameters(detector)
    state.pop("_seed_parameters", None)
    originals = {name: state[name] for name in replacements}
    state.update(replacements)
    try:
        yield
    finally:
        if replacements:
            vars(detector).update(originals, _seed_parameters=replacements)


def get_seed_parameters(detector: Any) -> dict[str, Any]:
    return getattr(detector, "_seed_parameters", {})
