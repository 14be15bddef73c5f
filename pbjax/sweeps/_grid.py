"""The axes of a sweep, what each cell is given, and the share of δ that it may spend."""

import collections
import dataclasses
import functools
import itertools
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics import trees
from pbjax._numerics.arrays import is_key, one_key
from pbjax._numerics.checks import (
    OPEN_UNIT,
    POSITIVE,
    array_without_mask,
    is_traced,
    require,
    scalar,
)
from pbjax._numerics.rounding import float_below
from pbjax.certificates._record import BOUND, MONTE_CARLO, Ledger

CHARGED = ("priors", "choices")  # the kinds of axes among which δ is divided
COMPETING = ("posteriors", *CHARGED)  # the kinds along which the best cell is chosen

Box = tuple[range, ...]  # a chunk of a subgrid: for each axis, the positions that it covers
Entry = dict[str, Any]  # what a cell takes from one axis: see `Subgrid.entries`


@dataclasses.dataclass(frozen=True)
class Static:
    """A sweep axis whose entries stay Python values, with optional names. `static` builds it."""

    entries: tuple[Any, ...]
    names: tuple[str, ...] | None = None


def static(values: Iterable[Any] | Mapping[str, Any]) -> Static:
    """An axis of `sweep` whose entries reach `fn` as plain Python values, and may fix a shape.

    `fn` is traced, and perhaps compiled, once for each entry. A list of strings or of functions is
    static as it stands.

    Args:
        values: The entries, or a dictionary that also names them for tables, figures and files.

    Example:
        >>> import pbjax as pb
        >>> losses = np.tile([0.0, 0.0, 0.0, 1.0], 250)
        >>> def cell(n, delta):
        ...     return pb.bounds.seeger(losses[:n].mean(), 0.0, n, delta)
        >>> print(pb.sweep(cell, over={"n": static([100, 1000])}, delta=0.05).values.round(2))
        [0.41 0.3 ]
    """
    if isinstance(values, Mapping):
        if not all(isinstance(name, str) for name in values):
            raise TypeError(f"the keys given to static must be names, got {[*values]!r:.60}")
        return Static(static([*values.values()]).entries, tuple(values))
    if is_traced(values):
        raise TypeError("static needs concrete values: call sweep outside jit, vmap and grad")
    if isinstance(values, str | bytes | set | frozenset) or not np.iterable(values):
        raise TypeError(f"static needs a list of entries in a fixed order, got {values!r:.60}")
    if np.ma.is_masked(values):
        array_without_mask("an entry given to static", values)
    return Static(tuple(map(_as_python, values)))


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """One axis of a sweep's grid: a named list of the values to try.

    Attributes:
        kind: The keyword of `sweep` that it came from.
        values: An array or a pytree of arrays, with the entries along the first dimension. Static
            entries that are not numbers are in an array of objects.
        weights: Each entry's share of δ, unless the shares are equal.
        names: A name for each entry, if they are static and not plain numbers.
        static: The entries as `fn` gets them, if they are static.
    """

    name: str
    kind: str
    values: Any
    weights: Any = None
    names: tuple[str, ...] | None = None
    static: tuple[Any, ...] | None = dataclasses.field(default=None, metadata={"stored": False})

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.values)[0])

    @property
    def is_numeric(self) -> bool:
        """Whether each entry is a single number, which also serves as its label."""
        return self.names is None and isinstance(self.values, np.ndarray) and self.values.ndim == 1

    @property
    def labels(self) -> np.ndarray:
        """What tables and figures call the entries: their names, numbers, or else positions."""
        if self.names is not None:
            return objects(self.names)
        return self.values if self.is_numeric else np.arange(len(self))


class Charges(NamedTuple):
    """How the `Problem` used in a sweep's cell divides δ further, after the sweep's own division.

    Attributes:
        ledger: The problem's record of its union bound over priors and choices, with weights.
        mc_fraction: The part of δ for Monte Carlo error, unless the sweep has a `delta_mc`.
    """

    ledger: Ledger | None = None
    mc_fraction: float | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A sweep's grid: its axes in the order written, its failure probabilities and its key."""

    axes: tuple[Axis, ...]
    delta: Any
    delta_mc: float | None = None
    key: Any = None

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def competing(self) -> list[int]:
        """The positions of the posterior, prior and choice axes, over which the best is chosen."""
        return [k for k, axis in enumerate(self.axes) if axis.kind in COMPETING]

    @property
    def slicing(self) -> list[int]:
        """The dimensions of δ and `over`, which cut the grid into slices with a best cell each."""
        return [k for k, axis in enumerate(self.axes) if axis.kind not in COMPETING]

    @property
    def static(self) -> list[int]:
        """The dimensions whose entries are Python values."""
        return [k for k, axis in enumerate(self.axes) if axis.static is not None]

    def lengths(self, *kinds: str) -> dict[str, int]:
        """Map name to length for each axis of the given `kinds`, such as "priors" or "over"."""
        return {axis.name: len(axis) for axis in self.axes if axis.kind in kinds}

    def subgrids(self) -> list["Subgrid"]:
        """A subgrid for each combination of static entries. The last axis changes fastest."""
        combinations = itertools.product(*(range(self.shape[k]) for k in self.static))
        return [Subgrid(self, dict(zip(self.static, at, strict=True))) for at in combinations]

    def ledger(self, position: Sequence[int], own: Charges) -> Ledger:
        """Build the `Ledger`, which records how δ is divided, for the cell at `position`."""
        at = dict(zip(self.axes, position, strict=True))
        delta = next((a.values[k] for a, k in at.items() if a.kind == "delta"), self.delta)
        weights = {a.name: a.weights[k] for a, k in at.items() if a.weights is not None}
        return self._ledger(delta, weights, own)

    def share(self, entries: Sequence[Entry], own: Charges, purpose: str = BOUND) -> Array:
        """Return a cell's share of δ for its bound or its Monte Carlo error, rounded down.

        It is read from tables that are program inputs, so a new δ or weight needs no recompilation.
        """
        indices = dict(zip(self.axes, (entry["index"] for entry in entries), strict=True))
        weights = {a: a.weights for a in self.axes if a.weights is not None and purpose == BOUND}
        shares, dtype = self._unweighted_shares(own, purpose), jnp.result_type(float)
        if shares.min() * np.prod([*map(np.min, weights.values())]) < 2 * np.finfo(dtype).tiny:
            remedy = ": work inside `with jax.enable_x64(True):`" if dtype == np.float32 else ""
            raise ValueError(f"a cell's share of delta underflows {dtype}{remedy}")
        index = next((k for axis, k in indices.items() if axis.kind == "delta"), 0)
        share = _look_up(_rounded_down(shares), index)
        for axis, table in weights.items():
            share *= _look_up(_rounded_down(table), indices[axis]) * (1 - 2 * np.finfo(dtype).eps)
        return share

    @functools.cached_property
    def _unweighted_shares(self) -> Any:
        """A cached function from (charges, purpose) to a cell's share of each δ, at weights 1."""
        ones = {axis.name: 1.0 for axis in self.axes if axis.weights is not None}
        return functools.cache(
            lambda own, purpose: np.array(
                [self._ledger(delta, ones, own).delta(purpose) for delta in np.ravel(self.delta)]
            )
        )

    def _ledger(self, delta: float, weights: Mapping[str, float], own: Charges) -> Ledger:
        def apart(name: str) -> str:
            """Rename a problem's own hyperparameter if an optimised sweep axis has that name."""
            return f"{name} (within a cell)" if name in self.lengths(*COMPETING) else name

        shares, compared = {BOUND: delta}, self.lengths("posteriors")
        ledger = Ledger(shares, self.lengths(*CHARGED), weights=weights)
        if own.ledger is not None:
            compared |= {apart(name): length for name, length in own.ledger.compared.items()}
            for name, length in own.ledger.choices.items():
                if name in own.ledger.weights:
                    ledger = ledger.weighted(apart(name), own.ledger.weights[name], length=length)
                else:
                    ledger = ledger.charging({apart(name): length})
        if self.delta_mc is not None:
            shares[MONTE_CARLO] = self.delta_mc
            return dataclasses.replace(ledger, shares=shares, compared=compared)
        return ledger.sampling(own.mc_fraction, compared=compared) if own.mc_fraction else ledger


@dataclasses.dataclass(frozen=True, eq=False)
class Subgrid:
    """The cells of a sweep that agree on all static (untraced) axes, and so compile only once.

    It has all dimensions of the grid, and the length 1 along the static ones.

    Attributes:
        fixed: For each static dimension, the position of that entry.
    """

    grid: Grid
    fixed: Mapping[int, int]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if k in self.fixed else n for k, n in enumerate(self.grid.shape))

    def __str__(self) -> str:
        axes = ((self.grid.axes[k], position) for k, position in self.fixed.items())
        return ", ".join(f"{axis.name} = {axis.labels[position]}" for axis, position in axes)

    def entries(self, dimension: int, positions: np.ndarray, stop: int) -> Entry:
        """Return the values, indices and padding mask of one axis at `positions`.

        Positions from `stop` on are padding, and repeat the last entry.
        """
        axis = self.grid.axes[dimension]
        index = np.minimum(positions, stop - 1) + self.fixed.get(dimension, 0)
        traced = None if dimension in self.fixed or axis.kind == "delta" else axis.values
        return {
            "value": jax.tree.map(lambda leaf: leaf[index], traced),
            "index": np.asarray(index, np.int32),
            "is_real": np.asarray(positions < stop),
        }

    def inputs(self, position: Sequence[int] | None = None) -> tuple[list[Entry], Any]:
        """The arguments of a cell's program, which are its entries and the sweep's key.

        Args:
            position: The cell's place in the whole grid. By default it is this subgrid's first.
        """
        places = [0] * len(self.shape) if position is None else self.own_position(position)
        return [self.entries(k, np.array(p), p + 1) for k, p in enumerate(places)], self.grid.key

    def own_position(self, position: Sequence[int]) -> list[int]:
        """Convert a cell's position in the whole grid to its position in this subgrid."""
        return [0 if k in self.fixed else place for k, place in enumerate(position)]

    def keywords(self, entries: Sequence[Entry], key: Any) -> dict[str, Any]:
        """Build the keyword arguments of the user's `fn` for one cell: entries, δ and any key."""
        named = {
            axis.name: entry["value"] if axis.static is None else axis.static[self.fixed[k]]
            for k, (axis, entry) in enumerate(zip(self.grid.axes, entries, strict=True))
        }
        if key is not None:
            named["key"] = functools.reduce(jax.random.fold_in, (e["index"] for e in entries), key)
        return named | {"delta": self.grid.share(entries, Charges())}


def make_grid(lists: Mapping[str, Any], weights: Any, delta_mc: Any, key: Any) -> Grid:
    """Check the arguments of `sweep`, and build its grid. `lists` holds δ and the axes by kind."""
    axes, names = [], {"delta"} if key is None else {"delta", "key"}
    for kind, given in lists.items():
        if kind == "delta":
            require("delta", given, OPEN_UNIT)
            if is_traced(given) or np.ndim(given) > 1:
                raise ValueError("delta must be one concrete number or a list of them")
            axes += [_axis(kind, kind, np.asarray(given, float))] if np.ndim(given) else []
        elif given is not None:
            if repeated := names & set(_by_name(kind, given)):
                raise ValueError(f"the name {min(repeated)!r} is taken by another axis or option")
            names |= set(given)
            axes += [_axis(name, kind, values) for name, values in given.items()]
    weights = {} if weights is None else _by_name("weights", weights)
    if unknown := set(weights) - {axis.name for axis in axes if axis.kind in CHARGED}:
        raise ValueError(f"weights names {min(unknown)!r}, which is not among priors or choices")
    axes = [_with_weights(a, weights[a.name]) if a.name in weights else a for a in axes]
    delta = np.array(lists["delta"], np.float64)
    if delta_mc is not None:
        delta_mc = scalar("delta_mc", delta_mc, OPEN_UNIT)
        Ledger({BOUND: delta.max(), MONTE_CARLO: delta_mc})  # It refuses a total of 1 or more.
    if is_traced(key):
        raise TypeError("the key is traced: call sweep outside jit, vmap and grad")
    key = None if key is None else one_key(key)
    return Grid(tuple(axes), delta if delta.ndim else float(delta), delta_mc, key)


def objects(entries: Sequence[Any]) -> np.ndarray:
    """Build a 1-D object array of `entries`, without unpacking those that are sequences."""
    return np.fromiter(entries, object, len(entries))


def _axis(name: str, kind: str, given: Any) -> Axis:
    """Check one axis and copy it to the host."""
    if is_traced(given):
        raise TypeError(f"the axis {name!r} is traced: call sweep outside jit, vmap and grad")
    if isinstance(given, Static) or _lists_names_or_functions(given):
        return _static_axis(name, kind, given if isinstance(given, Static) else static(given))
    if _loses_sharing(given[:1] if isinstance(given, list) else given):
        warnings.warn(
            f"an entry of the axis {name!r} shares an NNX weight, which fn will get as two. Put "
            "nnx.state of each model on the axis, and merge it inside fn.",
            stacklevel=4,
        )
    if isinstance(given, range) or (isinstance(given, tuple) and all(map(np.isscalar, given))):
        given = list(given)
    if isinstance(given, list) and given:
        try:
            given = jax.tree.map(_stack, *given)
        except ValueError as error:
            raise ValueError(
                f"the entries of the axis {name!r} differ in shape, so they need pbjax.static: "
                f"{error}"
            ) from None
    values = jax.tree.map(lambda leaf: _numbers(name, leaf), given)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(values)}
    if not lengths or (0,) in lengths:
        raise ValueError(f"the axis {name!r} is empty")
    if len(lengths) > 1 or () in lengths:
        shapes = [leaf.shape for leaf in jax.tree.leaves(values)]
        raise ValueError(
            f"the axis {name!r} must be a list of entries, or arrays of one length, got {shapes}"
        )
    return Axis(name, kind, values)


def _with_weights(axis: Axis, given: Any) -> Axis:
    """Check the shares of δ in `given`, and return a copy of the axis with them as its weights.

    A total that rounding took past 1 is scaled back.
    """
    name = f"weights[{axis.name!r}]"
    require(name, given, POSITIVE)
    if np.shape(given) != (len(axis),):
        raise ValueError(f"{name} needs one for each of {len(axis)} entries, got {np.shape(given)}")
    exact = [Fraction(weight) for weight in np.asarray(given, np.float64).tolist()]
    if (total := sum(exact)) > 1 + 1e-6:
        raise ValueError(f"{name} must total at most 1, got {float(total):.7g}")
    return dataclasses.replace(
        axis, weights=np.array([float_below(w / max(1, total)) for w in exact])
    )


def _lists_names_or_functions(given: Any) -> bool:
    """Whether some entry holds only strings or functions, as an optimiser does, and no array."""

    def has_only_names_or_functions(entry: Any) -> bool:
        leaves = jax.tree.leaves(entry)
        return bool(leaves) and all(isinstance(leaf, str) or callable(leaf) for leaf in leaves)

    is_column = getattr(given, "ndim", None) == 1 and getattr(given.dtype, "kind", "f") in "OUT"
    is_list = is_column or type(given) in (list, tuple)
    return is_list and any(map(has_only_names_or_functions, given))


def _static_axis(name: str, kind: str, given: Static) -> Axis:
    entries, names = given.entries, given.names
    if not entries:
        raise ValueError(f"the axis {name!r} is empty")
    is_real = all(isinstance(entry, numbers.Real) for entry in entries)
    values = np.array(entries) if is_real else objects(entries)
    if names is None and values.dtype == object:
        found = [*map(_name_of, entries)]
        uses = collections.Counter(found)
        names = tuple(x if uses[x] == 1 else f"{x} #{k}" for k, x in enumerate(found))
    return Axis(name, kind, values, names=names, static=entries)


def _name_of(entry: Any) -> str:
    """A name for a static entry that is the same in every process, unlike its `repr`."""
    if entry is None or isinstance(entry, str | numbers.Number):
        return str(entry)
    if type(entry) in (tuple, list):
        return f"({', '.join(map(_name_of, entry))})"
    if isinstance(entry, functools.partial):
        options = (f"{key}={_name_of(value)}" for key, value in entry.keywords.items())
        return f"{_name_of(entry.func)}({', '.join([*map(_name_of, entry.args), *options])})"
    return str(getattr(entry, "__name__", type(entry).__name__))


def _as_python(x: Any) -> Any:
    """Turn a NumPy or JAX scalar into a Python number, and leave anything else as it is."""
    is_scalar = isinstance(x, np.generic | np.ndarray | jax.Array) and not x.shape
    return x.item() if is_scalar and not is_key(x) else x


def _loses_sharing(entry: Any) -> bool:
    """Whether `jax.tree.map` would turn a shared weight into two."""
    leaves, layout = trees.flatten(entry)
    return layout.shares and len(trees.flatten(jax.tree.map(lambda x: x, entry))[0]) > len(leaves)


def _stack(*entries: Any) -> Any:
    """Stack arrays along a new first dimension, on the host unless they are random keys."""
    return (jnp if is_key(entries[0]) else np).stack(entries)


def _numbers(name: str, leaf: Any) -> Any:
    if is_key(leaf):
        return leaf
    array = np.array(array_without_mask(f"the axis {name!r}", leaf))
    if array.dtype.kind in "OSTUMm":
        raise TypeError(
            f"the axis {name!r} must hold numbers, or be a list of names or of functions, got "
            f"{leaf!r:.60}. Anything else needs pbjax.static"
        )
    if array.dtype.kind in "iu":
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if not np.array_equal(narrow, array):
            raise ValueError(f"the axis {name!r} overflows {narrow.dtype}: give it as floats")
    return array


def _by_name(kind: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{kind} must map names to axes, as in {kind}={{'eta': values}}")
    return given


@jax.jit  # traced once, where indexing would be traced in every sweep
def _look_up(table: Any, index: Any) -> Array:
    return table[index]


def _rounded_down(exact: np.ndarray) -> np.ndarray:
    """Cast an array to JAX's default float type, rounding every entry down."""
    narrow = np.asarray(exact, jnp.result_type(float))
    return np.where(narrow > exact, np.nextafter(narrow, np.full_like(narrow, -np.inf)), narrow)
