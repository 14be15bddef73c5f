"""A grid of cells, and the share of δ that each may spend."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._numerics.checks import OPEN_UNIT, is_key, is_traced, require, scalar
from pbjax.certificates._ledger import BOUND, MONTE_CARLO, Ledger
from pbjax.sweeps._axes import CHARGED, MINIMISED, Axis, make_axis, weighted

Box = tuple[range, ...]  # a block of cells: for each axis, the positions that it covers


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The axes of a sweep, in the order written, and what its cells have in common."""

    axes: tuple[Axis, ...]
    delta: Any
    delta_mc: float | None = None
    key: Any = None

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def free(self) -> list[int]:
        """The dimensions among which the best cell is chosen."""
        return [k for k, axis in enumerate(self.axes) if axis.kind in MINIMISED]

    @property
    def kept(self) -> list[int]:
        """The others, which cut the grid into slices with a best cell each."""
        return [k for k, axis in enumerate(self.axes) if axis.kind not in MINIMISED]

    def lengths(self, *kinds: str) -> dict[str, int]:
        return {axis.name: len(axis) for axis in self.axes if axis.kind in kinds}

    def account(self, position: Sequence[int]) -> dict[str, Any]:
        """The arguments of `certify` that say how one cell's δ came about."""
        at = dict(zip(self.axes, position, strict=True))
        return {
            "delta": next((a.values[k] for a, k in at.items() if a.kind == "delta"), self.delta),
            "choices": self.lengths(*CHARGED),
            "weights": {a.name: a.weights[k] for a, k in at.items() if a.weights is not None},
            "delta_mc": self.delta_mc,
            "compared": self.lengths("posteriors") if self.delta_mc else {},
        }

    def entries(self, dimension: int, positions: np.ndarray, stop: int) -> dict[str, Any]:
        """What cells take from one axis. Positions from `stop` on are padding: copies."""
        axis, index = self.axes[dimension], np.minimum(positions, stop - 1)
        values = self._divided() if axis.kind == "delta" else axis.values
        return {
            "value": jax.tree.map(lambda leaf: leaf[index], values),
            "weight": None if axis.weights is None else _narrowed(axis.weights[index]),
            "index": np.asarray(index, np.int32),
            "real": np.asarray(positions < stop),
        }

    def shared(self) -> dict[str, Any]:
        """What all cells take alike."""
        shared = {"key": self.key, "delta": None if np.ndim(self.delta) else self._divided()}
        if self.delta_mc is not None:
            lists = self.lengths(*MINIMISED)
            share = Ledger({MONTE_CARLO: self.delta_mc}, lists).delta(MONTE_CARLO)
            shared["surprise"] = -_narrowed(np.log(share))
        return shared

    def arguments(self, entries: Sequence[Any], shared: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of `fn` for one cell, from one entry of each axis."""
        named = {axis.name: entry["value"] for axis, entry in zip(self.axes, entries, strict=True)}
        delta = named.get("delta", shared["delta"])
        for weight in (entry["weight"] for entry in entries if entry["weight"] is not None):
            delta *= weight * (1 - 2 * jnp.finfo(weight.dtype).eps)
        if (key := shared["key"]) is not None:
            named["key"] = functools.reduce(jax.random.fold_in, (e["index"] for e in entries), key)
        return named | {"delta": delta}

    @functools.cached_property
    def _shares(self) -> np.ndarray:
        """Each δ divided among the lists of equal weights."""
        equal = {a.name: len(a) for a in self.axes if a.kind in CHARGED and a.weights is None}
        shares = [Ledger({BOUND: delta}, equal).delta() for delta in np.ravel(self.delta)]
        return np.reshape(shares, np.shape(self.delta))

    def _divided(self) -> np.ndarray:
        """Those shares in the working precision."""
        weights = [axis.weights.min() for axis in self.axes if axis.weights is not None]
        least = self._shares.min() * np.prod(weights)
        if least < 2 * np.finfo(dtype := jnp.result_type(float)).tiny:
            remedy = ": work inside `with jax.enable_x64(True):`" if dtype == np.float32 else ""
            raise ValueError(f"a cell's share of delta underflows {dtype}{remedy}")
        return _narrowed(self._shares)


def _narrowed(exact: np.ndarray) -> np.ndarray:
    """Rounded down to the working precision."""
    narrow = np.asarray(exact, jnp.result_type(float))
    return np.where(narrow > exact, np.nextafter(narrow, np.full_like(narrow, -np.inf)), narrow)


def make_grid(lists: Mapping[str, Any], weights: Any, delta_mc: Any, key: Any) -> Grid:
    """Check the axes, which `lists` holds by kind beside `delta`."""
    axes, names = [], {"delta"} if key is None else {"delta", "key"}
    for kind, given in lists.items():
        if kind == "delta":
            require("delta", given, OPEN_UNIT)
            if is_traced(given) or np.ndim(given) > 1:
                raise ValueError("delta must be one concrete number or a list of them")
            axes += [make_axis(kind, kind, np.asarray(given, float))] if np.ndim(given) else []
        elif given is not None:
            if repeated := names & set(_by_name(kind, given)):
                raise ValueError(f"the name {min(repeated)!r} is taken by another axis or option")
            names |= set(given)
            axes += [make_axis(name, kind, values) for name, values in given.items()]
    weights = {} if weights is None else _by_name("weights", weights)
    if unknown := set(weights) - {axis.name for axis in axes if axis.kind in CHARGED}:
        raise ValueError(f"weights names {min(unknown)!r}, which is not among priors or choices")
    axes = [weighted(axis, weights[axis.name]) if axis.name in weights else axis for axis in axes]
    delta = np.array(lists["delta"], np.float64)
    if delta_mc is not None:
        delta_mc = scalar("delta_mc", delta_mc, OPEN_UNIT)
        Ledger({BOUND: delta.max(), MONTE_CARLO: delta_mc})
    return Grid(tuple(axes), delta if delta.ndim else float(delta), delta_mc, _one_key(key))


def _by_name(kind: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{kind} must map names to axes, as in {kind}={{'eta': values}}")
    return given


def _one_key(key: Any) -> Any:
    if getattr(key, "dtype", None) == np.uint32 and np.shape(key) == (2,):
        key = jax.random.wrap_key_data(key)
    if key is not None and (not is_key(key) or key.shape or is_traced(key)):
        raise TypeError(f"key must be one concrete key, as from jax.random.key(0), got {key!r:.60}")
    return key
