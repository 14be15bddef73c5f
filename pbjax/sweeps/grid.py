"""Evaluate a function on every cell of a grid."""

from collections.abc import Callable, Mapping
from typing import Any, Required, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pbjax._numerics.checks import OPEN_UNIT, is_traced, require
from pbjax._numerics.compilation import compiled
from pbjax.certificates.ledger import BOUND, Ledger
from pbjax.sweeps.axes import CHARGED, Axis, make_axis
from pbjax.sweeps.result import Sweep


class Axes(TypedDict, total=False):
    """The keywords of `sweep`. They are collected, so that the result can keep their order."""

    posteriors: Mapping[str, Any] | None
    priors: Mapping[str, Any] | None
    choices: Mapping[str, Any] | None
    over: Mapping[str, Any] | None
    delta: Required[ArrayLike]


def sweep(fn: Callable[..., Any], **axes: Unpack[Axes]) -> Sweep:
    """Evaluate a bound on a grid, in one compiled call.

    `fn` takes one entry of each axis by name, and `delta`, and returns one number. The `delta` that
    it gets is already divided among all priors and choices, so the smallest cell is a valid bound.
    Work that depends on one axis alone is done once for each entry of that axis.

    An axis is an array, a list of entries, or any other pytree whose arrays are stacked along their
    first dimension. The result's axes are in the order written in the call.

    Args:
        fn: A JAX function.
        **axes: `delta`, and any of the other four as dictionaries from names to axes.

            - `posteriors`: what changes the posterior alone. Choosing among these is free.
            - `priors`: what changes the prior. The list must be fixed without the bound's data.
            - `choices`: whatever else is charged like priors, such as Catoni's C or a kernel width.
            - `over`: for figures, such as a curve over n. `best` never chooses among these.
            - `delta`: one probability of failure, or several, which form an axis like `over`.

    Example:
        >>> from pbjax.bounds import seeger
        >>> def bound(mu, eta, delta):
        ...     return seeger(0.5 * jnp.exp(-mu), (mu - eta) ** 2 / 2, 1000, delta)
        >>> grid = sweep(bound, posteriors={"mu": range(9)}, priors={"eta": [0, 2]}, delta=0.05)
        >>> best = grid.best()
        >>> print(grid.values.shape, f"{best.value:.4f}", best.at["mu"], best.at["eta"])
        (9, 2) 0.0199 6 2
    """
    named = _checked(axes)
    charged = {axis.name: len(axis) for axis in named if axis.kind in CHARGED}
    delta = np.array(axes["delta"], np.float64)
    inputs = {axis.name: axis.values for axis in named} | {"delta": _divided(delta, charged)}

    def grid(entries: dict[str, Any]) -> Any:
        value = fn(**entries)
        if isinstance(value, tuple | list | dict) or jnp.shape(value) != ():
            raise ValueError(f"fn must return one number, got {jax.tree.map(jnp.shape, value)}")
        return value

    # Vector instructions run along the last axis, so the longest goes there.
    layout = sorted(range(len(named)), key=lambda position: len(named[position]))
    for axis in (named[position] for position in reversed(layout)):
        in_axes = {name: 0 if name == axis.name else None for name in inputs}
        grid = jax.vmap(grid, in_axes=(in_axes,))
    values = compiled(grid, inputs)(inputs)
    if is_traced(values):
        raise TypeError("sweep returns NumPy arrays: call it outside jit, vmap and grad")
    values = np.asarray(values).transpose([layout.index(k) for k in range(len(named))])
    return Sweep(values, tuple(named), delta if delta.ndim else float(delta))


def _checked(arguments: Mapping[str, Any]) -> list[Axis]:
    if unknown := set(arguments) - set(Axes.__annotations__):
        raise TypeError(f"sweep takes {', '.join(Axes.__annotations__)}, not {min(unknown)}")
    if "delta" not in arguments:
        raise TypeError("sweep needs delta")
    axes, names = [], {"delta"}
    for kind, given in arguments.items():
        if kind == "delta":
            require("delta", given, OPEN_UNIT)
            if is_traced(given) or np.ndim(given) > 1:
                raise ValueError("delta must be one concrete number or a list of them")
            axes += [make_axis("delta", "delta", np.asarray(given))] if np.ndim(given) else []
        elif given is not None:
            if not isinstance(given, Mapping) or not all(isinstance(k, str) for k in given):
                raise TypeError(f"{kind} must map names to axes, as in {kind}={{'mu': values}}")
            if repeated := names & set(given):
                raise ValueError(f"the name {min(repeated)!r} is taken by another axis")
            names |= set(given)
            axes += [make_axis(name, kind, values) for name, values in given.items()]
    return axes


def _divided(delta: np.ndarray, charged: Mapping[str, int]) -> np.ndarray:
    """What one candidate may spend of each δ, rounded down to the working precision."""
    exact = np.reshape([Ledger({BOUND: d}, charged).delta() for d in delta.flat], delta.shape)
    narrow = exact.astype(jnp.result_type(float))
    narrow = np.where(narrow > exact, np.nextafter(narrow, np.zeros_like(narrow)), narrow)
    if (narrow < np.finfo(narrow.dtype).tiny).any():
        raise ValueError("delta underflows float32: work inside `with jax.enable_x64(True):`")
    return narrow
