"""Checks of the probabilities that users pass in."""

from typing import Any

import numpy as np

from pbjax._numerics.checks import UNIT, WHOLE, require


def probabilities(name: str, given: Any) -> np.ndarray:
    """Distributions along the last axis, in float64 and scaled to sum to 1."""
    require(name, given, UNIT)
    rows = np.asarray(given, np.float64)
    require(f"each row of {name}", rows.sum(axis=-1), WHOLE)
    return rows / rows.sum(axis=-1, keepdims=True)


def checked_policy(policy: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """A table of states × actions."""
    found = np.shape(policy)
    if len(found) != 2 or 0 in found or found != (shape or found):
        wanted = "" if shape is None else f", {shape[0]} × {shape[1]}"
        raise ValueError(f"policy must be a table of states × actions{wanted}, got shape {found}")
    return probabilities("policy", policy)
