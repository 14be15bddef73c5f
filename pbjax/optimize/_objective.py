"""The user's objective as a function of plain lists of arrays, and each step's batch and key."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics import trees
from pbjax._numerics.arrays import is_key, key_for, nth_key
from pbjax._numerics.checks import count, is_traced
from pbjax._numerics.precision import is_widening
from pbjax._numerics.reduction import count_rows, padded
from pbjax._numerics.sharing import by_rows, placed

_ROUNDS = 12
Leaves = list[Any]
# An objective for one step, and a point at which it may have failed.
Suspect = tuple[Callable[[Leaves], Array], Leaves]

# What the objective returns, by whether it has a state and whether it has an aux.
_RETURNS = {
    (False, True): "With has_aux=True the objective must return (value, aux)",
    (True, False): "With state= the objective must return (value, new_state)",
    (True, True): "With state= and has_aux the objective must return (value, (new_state, aux))",
}


@dataclasses.dataclass(frozen=True)
class Numbers:
    """A stand-in for training data, so that the objective gets batches of row indices 0 to n − 1.

    With `repeat`, a batch may exceed n. `source` holds the real rows and the caller's random key,
    by which a checkpoint recognises the run.
    """

    n: int
    repeat: bool
    source: tuple[Any, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Stream:
    """The random keys and minibatches of stochastic training. Without batches, `size` is 0.

    Batches are cut from an endless sequence of shuffled passes through the rows, and one may
    straddle two passes. No batch is short, so every row weighs the same.

    A *cursor* is the array (key number, pass, position in the pass, n). Since it holds n, data of
    another length reuse the compiled code.
    """

    key: Array
    n: int = 1
    size: int = 0

    @classmethod
    def of(cls, key: Any, data: Any, batch_size: int | None) -> Self:
        """The stream that these arguments of `minimize` ask for. The default key is 0."""
        key = key_for("steps", jax.random.key(0) if key is None else key)
        if batch_size is None:
            return cls(key)
        rows = data if isinstance(data, Numbers) else Numbers(count_rows(data), False)
        size = count("batch_size", batch_size)
        return cls(key, rows.n, size if rows.repeat else min(rows.n, size))

    def cursor(self, draw: int, step: int | None = None) -> np.ndarray:
        """The stream position of random key number `draw` and batch `step` (by default `draw`)."""
        passes, place = divmod((draw if step is None else step) * self.size, self.n)
        return np.array([draw, passes, place, self.n]).astype(np.int32)

    def read(self, cursor: Any) -> tuple[Array | None, Array, Array]:
        """Return the batch indices and random key at position `cursor`, and the next position."""
        draw, passes, place, n = cursor
        whole, rest = divmod(self.size, self.n)
        turns = place + rest >= n
        after = jnp.stack([draw + 1, passes + whole + turns, place + rest - turns * n, n])
        return self.rows(passes, place, n) if self.size else None, nth_key(self.key, draw), after

    def rows(self, passes: Array, place: Array, n: Array) -> Array:
        """The row indices of the batch that begins at position `place` of pass number `passes`.

        The shuffle is swap-or-not (Hoang, Morris and Rogaway, 2012), which finds the row at one
        position without finding the others.
        """
        places = place + jnp.arange(self.size, dtype=jnp.int32)
        seed = jax.random.key_data(self.key)[0].astype(jnp.uint32)
        seeds = _mixed(seed + _mixed((passes + lax.div(places, n)).astype(jnp.uint32)))

        def swap_or_not(number: Array, rows: Array) -> Array:
            own = _mixed(seeds + number.astype(jnp.uint32))
            pivot = jnp.minimum(n - 1, (own * np.float32(2**-32) * n).astype(jnp.int32))
            partners = pivot - rows + jnp.where(pivot < rows, n, 0)
            coins = _mixed(own ^ jnp.maximum(rows, partners).astype(jnp.uint32))
            return jnp.where(coins >> 31, partners, rows)

        return lax.fori_loop(0, _ROUNDS, swap_or_not, lax.rem(places, n))


def _mixed(x: Array) -> Array:
    """A hash of 32 bits, with Wellons's constants."""
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


class Trainable:
    """The floating-point leaves of `params` as a list, and the way back to the user's tree.

    Attributes:
        start: The floating-point leaves, as arrays.
        names: The path of each.
        view: The tree that an optimiser sees, with each leaf replaced by its index in `start`.
    """

    def __init__(self, params: Any) -> None:
        # Weights are shared only within a module: a posterior and a prior may start from one model.
        self._leaves, self._layout = trees.flatten(params, sharing="within")
        if len(trees.flatten(params)[0]) < len(self._leaves):
            warnings.warn(
                "params holds one NNX object in two separate places, and it will train as two. To "
                "share it, put both in one module. To keep them apart, pass nnx.clone of it.",
                stacklevel=3,
            )
        self._chosen = np.flatnonzero(self._layout.are_floating(self._leaves)).tolist()
        if not self._chosen:
            raise ValueError("params has no floating-point leaf to train: write 0.0, not 0")
        self.start = [_first_value(self._leaves[k]) for k in self._chosen]
        names = self._layout.distinct(trees.paths(params))
        self.names = [names[k] for k in self._chosen]
        places = {k: place for place, k in enumerate(self._chosen)}
        self.view = self._layout.build_once([*map(places.get, range(len(self._leaves)))])

    def in_own_types(self, leaves: Leaves) -> Leaves:
        return [leaf.astype(like.dtype) for leaf, like in zip(leaves, self.start, strict=True)]

    def tree(self, leaves: Leaves) -> Any:
        """Rebuild `params` with `leaves` in place of its floating-point leaves, in their types."""
        new = dict(zip(self._chosen, self.in_own_types(leaves), strict=True))
        return self._layout.build([new.get(k, leaf) for k, leaf in enumerate(self._leaves)])


class Objective:
    """Calls the user's function with the arguments that it takes, and checks what it returns.

    Attributes:
        start: The first parameters, in at least float32, since half precision would round most
            updates away.
        dtype: The type of the value.
        first_state: The leaves of the user's `state`, which the runs call the model's state.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        trainable: Trainable,
        data: Any,
        batch_size: int | None,
        takes_key: bool,
        has_aux: bool,
        state: Any,
    ) -> None:
        self._fn, self.trainable, self._takes_key, self._has_aux = fn, trainable, takes_key, has_aux
        self.start = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in trainable.start]
        self.dtype = jnp.result_type(jnp.float32, *self.start)
        if batch_size is not None and not isinstance(data, Numbers):
            count_rows(data)
            data = by_rows(jax.tree.map(padded, data))
        self._data = data if isinstance(data, Numbers) else placed(data)
        self._aux: Any = None  # the shapes and types of the aux, known after the first call
        self.has_state = state is not None
        self._state_structure: Any = jax.tree.structure(state)
        self.first_state = [*map(_first_value, _array_leaves("state", state))]

    def __call__(
        self,
        params: Leaves,
        model_state: Leaves | None = None,
        rows: Array | None = None,
        key: Array | None = None,
    ) -> tuple[Array, tuple[Array, Leaves]]:
        """Evaluate on `rows`, or on all the data, and return (value, (figures, next state)).

        The *figures* are one vector of the value and the scalars of the aux.
        """
        value, model_state, aux = self._evaluate(params, model_state or [], rows, key)
        scalars = [*filter(_is_scalar, _array_leaves("aux", aux))]
        self._aux = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), _type(x)), aux)
        return value, (jnp.stack([value, *scalars]), model_state)

    def value(self, params: Leaves, *others: Any) -> Array:
        return self(params, *others)[0]

    def state_of(self, model_state: Leaves) -> Any:
        """Rebuild the user's `state` from its leaves."""
        return self._state_structure.unflatten(model_state)

    def traces(self, log: Any) -> Any:
        """Return the auxiliary output with each scalar's history from `log`, and None elsewhere."""
        return _with_scalars(self._aux, log.T[1:], lambda leaf: None)

    def aux(self, figures: Any, params: Leaves, model_state: Leaves, *draw: Any) -> Any:
        """Return the objective's auxiliary output at `params`, calling it again only if needed.

        `figures` holds the value and the auxiliary scalars. In a stochastic run these are means,
        and `draw` holds the rows and the random key on which to compute the other leaves.
        """

        def whole(params: Leaves, model_state: Leaves) -> Any:
            rows, key = draw or (None, None)
            return jax.tree.map(jnp.asarray, self._evaluate(params, model_state, rows, key)[2])

        leaves, aux = jax.tree.leaves(self._aux), self._aux
        # A traced aux is recomputed from the parameters, so that a sweep can redo it in float64.
        is_kept = not is_traced(figures) and all(x.dtype == figures.dtype for x in leaves)
        if not all(_is_scalar(x) and (draw or is_kept) for x in leaves):
            aux = compile_for(whole, params, model_state)(params, model_state)
            if not draw:
                return aux
        return _with_scalars(aux, figures[1:], lambda leaf: leaf)

    def _evaluate(
        self, params: Leaves, model_state: Leaves, rows: Array | None, key: Array | None
    ) -> tuple[Array, Leaves, Any]:
        arguments = [self.trainable.tree(params)]
        if self.has_state:
            arguments.append(self.state_of(model_state))
        if isinstance(self._data, Numbers):
            arguments.append(rows)
        elif self._data is not None:
            batch = self._data if rows is None else jax.tree.map(lambda x: x[rows], self._data)
            arguments.append(batch)
        if self._takes_key:
            arguments.append(key)
        value, aux = self._fn(*arguments), None
        if self.has_state or self._has_aux:
            value, aux = self._pair(value)
        if self.has_state:
            state, aux = self._pair(aux) if self._has_aux else (aux, None)
            model_state = self._next_state(state)
        return _one_number(value).astype(self.dtype), model_state, aux

    def _pair(self, result: Any) -> tuple[Any, Any]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            form = _RETURNS[self.has_state, self._has_aux]
            raise ValueError(f"{form}, but in place of a pair it gave {_shapes(result)}")
        return result[0], result[1]

    def _next_state(self, state: Any) -> Leaves:
        """Check the state that the objective returned, and cast its leaves to the initial types."""
        if (structure := jax.tree.structure(state)) != self._state_structure:
            raise ValueError(
                f"{_RETURNS[True, self._has_aux]}, where new_state is a tree like state, "
                f"{self._state_structure}; got {structure}"
            )
        leaves, returned = [], jax.tree.leaves_with_path(state)
        for (path, new), old in zip(returned, self.first_state, strict=True):
            new = jnp.asarray(new)
            if trees.is_floating(new) and trees.is_floating(old):
                new = new.astype(old.dtype)
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise ValueError(
                    f"state{jax.tree_util.keystr(path)} is {old.dtype}{list(old.shape)}, but the "
                    f"objective returned {new.dtype}{list(new.shape)} for it: they must agree"
                )
            leaves.append(trees.strongly_typed(new))
        return leaves


def as_argument(leaf: Any) -> Any:
    """Cast a leaf to the dtype that JAX would give it, without `jnp.asarray`'s compilation."""
    if isinstance(leaf, Array):
        return leaf
    array = np.asarray(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _first_value(leaf: Any) -> Array:
    """Convert an initial leaf to a strongly typed array, with floats in float64 if `widening`."""
    array = trees.strongly_typed(as_argument(leaf))
    return array.astype(jnp.float64) if is_widening() and trees.is_floating(array) else array


def _type(leaf: Any) -> Any:
    return leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)


def _array_leaves(name: str, tree: Any) -> list[Any]:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not hasattr(leaf, "shape") and not isinstance(leaf, int | float | complex):
            place = jax.tree_util.keystr(path)
            raise TypeError(f"{name}{place} must be an array or a number, got {leaf!r:.60}")
    return jax.tree.leaves(tree)


def _is_scalar(leaf: Any) -> bool:
    return np.shape(leaf) == () and not is_key(leaf) and _type(leaf).kind != "c"


def _with_scalars(aux: Any, scalars: Any, other: Callable[[Array], Any]) -> Any:
    """`aux` with `scalars` in place of its scalar leaves, and `other` applied to the rest."""
    remaining = iter(scalars)
    return jax.tree.map(lambda leaf: next(remaining) if _is_scalar(leaf) else other(leaf), aux)


def _one_number(value: Any) -> Array:
    if isinstance(value, tuple | list | dict) or jnp.shape(value) != ():
        hint = ". To return (value, aux), pass has_aux=True" if isinstance(value, tuple) else ""
        raise ValueError(f"the objective must return one number, got shape {_shapes(value)}{hint}")
    return jnp.asarray(value)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(np.shape, tree)
