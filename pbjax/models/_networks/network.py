"""A user's classifier as a function of named weights: its scores, mistakes and stored arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._jaxpr.compilation import compile_for, digest
from pbjax._numerics import trees
from pbjax._numerics.arrays import generator_for, is_key, on_host
from pbjax._numerics.checks import is_traced
from pbjax._numerics.reduction import count_rows
from pbjax._numerics.trees import from_storable, to_storable
from pbjax._rows import Rows, column, column_names, in_order, numeric, unpacked
from pbjax._rows.splitting import shuffle_by_position
from pbjax.problems import DrawnLoss, Fixed
from pbjax.storage import RawArray

Apply = Callable[[Any, Any], Array]
Surrogate = Callable[[Array, Array], Array]
Weights = dict[str, Array]
Columns = tuple[tuple[str, ...] | None, ...] | None  # the column names of each table in X

_FEW_ROWS, _SHARPNESS, _SHARPER = 8, 3.0, 10.0


@dataclasses.dataclass(frozen=True)
class Network:
    """A classifier: `apply_fn` and a snapshot of its parameters, which named weights override.

    Attributes:
        leaves: Each distinct leaf, by its first name.
        aliases: For every other name of a shared leaf, that first name.
        columns: The column names of each table in its inputs, by which `predict` matches them.
        made_up: A batch of one made-up input, on whose scores a file recognises `apply_fn`.
    """

    apply_fn: Apply
    layout: trees.Layout
    leaves: dict[str, Any]
    aliases: dict[str, str]
    columns: Columns = None
    made_up: np.ndarray | None = None

    @classmethod
    def of(cls, apply_fn: Apply, params: Any, *, sharing: str = "all") -> Self:
        if not callable(apply_fn):
            raise TypeError(f"apply_fn must be a function of (params, x), got {apply_fn!r:.60}")
        if hasattr(apply_fn, "init") and hasattr(apply_fn, "apply"):
            raise TypeError("apply_fn is a flax linen module: pass model.apply")
        leaves, layout = trees.flatten(params, sharing=sharing)
        names = layout.distinct([*leaves_by_path(params)])
        copies = {id(leaf): _frozen(leaf) for leaf in leaves}
        snapshot = {name: copies[id(leaf)] for name, leaf in zip(names, leaves, strict=True)}
        return cls(apply_fn, layout, snapshot, aliases_of(params) if layout.shares else {})

    def for_rows(self, X: Any, y: Any, groups: Any = None) -> tuple[Self, Rows]:
        """Check `(X, y)` against the network. Return it with X's column names, and the `Rows`.

        `X` may be a `Rows` that holds all three arguments.
        """
        X, y, given = unpacked(X, y, groups)
        inputs, columns = as_arrays(X), columns_of(X)
        if given is not None and given.columns and isinstance(X, np.ndarray):
            columns = (given.columns,)
        labels = column("y", y, count_rows(inputs))
        classes = self._count_classes(_a_few(inputs))
        if not (known := np.isin(labels, np.arange(classes))).all():
            raise ValueError(
                f"y must number the network's {classes} classes from 0, got "
                f"{labels.tolist()[known.argmin()]!r} at index {known.argmin()}"
            )
        self.require_separate_rows(inputs)
        data = inputs, labels.astype(np.int32)
        rows = Rows(data, groups=groups) if given is None else given.with_data(data)
        rows.tables = tuple(filter(None, columns or ()))
        return dataclasses.replace(self, columns=columns, made_up=_made_up(inputs)), rows

    def at(self, weights: Weights) -> Self:
        """Return a copy of the network with these weights swapped in, cast to the old dtypes."""
        cast = {name: jnp.asarray(x, self.leaves[name].dtype) for name, x in weights.items()}
        return dataclasses.replace(self, leaves=self.leaves | cast)

    @property
    def params(self) -> Any:
        """A new copy of the whole model, in the user's own structure."""
        return self.layout.build([*self.leaves.values()])

    @property
    def weights(self) -> Weights:
        """The leaves that are floating-point arrays."""
        return {name: leaf for name, leaf in self.leaves.items() if is_weight(leaf)}

    def shaped(self, weights: Weights) -> Any:
        """Arrange named weights in the pytree structure of `params`, with None for other leaves."""
        return self.layout.build([*map(weights.get, self.leaves)])

    def view(self, places: dict[str, int]) -> Any:
        """Build the model's pytree with `places[name]` as each leaf, or None for a tied repeat."""
        return self.layout.build_once([*map(places.get, self.leaves)])

    def logits(self, weights: Weights, x: Any) -> Array:
        """Compute a batch's logits, rows × classes. A single output is the logit of class 1."""
        scores, rows = self.apply_fn(self.at(weights).params, x), len(jax.tree.leaves(x)[0])
        shape = getattr(scores, "shape", None)
        if rows == 1 and shape is not None and len(shape) < 2:  # `squeeze` took the batch's axis
            scores, shape = scores.reshape(1, -1), (1, scores.size)
        if shape in ((rows,), (rows, 1)):
            return jnp.pad(scores.reshape(rows, 1), ((0, 0), (1, 0)))
        if shape is None or len(shape) != 2 or shape[0] != rows:
            raise ValueError(
                f"apply_fn must return an array of scores, rows × classes: for {rows} of the rows "
                f"it gave {f'shape {shape}' if shape is not None else type(scores).__name__}"
            )
        return scores

    def _count_classes(self, x: Any) -> int:
        """Count the classes that `apply_fn` scores. Raise if a batch of one row breaks it."""
        classes = jax.eval_shape(self.logits, {}, x).shape[1]
        advice = (
            "pbjax scores each row as a batch of one, from which squeeze() drops an axis too many: "
            "give squeeze its axis, or use reshape(len(x), -1)"
        )
        try:
            one = jax.eval_shape(self.logits, {}, jax.tree.map(lambda leaf: leaf[:1], x))
        except Exception as error:
            raise ValueError(f"apply_fn fails on one row ({error}). {advice}") from error
        if one.shape[1] != classes:
            raise ValueError(
                f"apply_fn gives a row {classes} scores in a batch, and {one.shape[1]} alone. "
                f"{advice}"
            )
        return classes

    def alone(self, weights: Weights, row: Any) -> Array:
        """Score one row in a batch of its own, so that no other row can affect its scores."""
        return self.logits(weights, jax.tree.map(lambda leaf: leaf[None], row))[0]

    def weights_in(self, hypothesis: Any) -> Weights:
        """Extract a sampled model's float weights by name, without the leaves that no KL covers."""
        leaves = {self.aliases.get(name, name): x for name, x in leaves_by_path(hypothesis).items()}
        weights = {name: leaf for name, leaf in leaves.items() if is_weight(leaf)}
        for name, weight in weights.items():
            if name not in self.leaves or np.shape(self.leaves[name]) != weight.shape:
                raise ValueError(f"params has no weight {name!r} of shape {weight.shape}")
        return {name: x for name, x in weights.items() if is_weight(self.leaves[name])}

    def predicted_class(self, hypothesis: Any, x: Any) -> Array:
        """The class that some weights predict for one input. A NaN score gives −1, a mistake."""
        scores = self.alone(self.weights_in(hypothesis), x)
        return jnp.where(jnp.isnan(scores).any(), -1, scores.argmax()).astype(jnp.int32)

    def drawn(self, function: Callable[[Any, Any], Array], **options: Any) -> DrawnLoss:
        """Wrap `function(weights, row)` as a loss of sampled weights, in the model's float type."""
        types = [leaf.dtype for leaf in self.weights.values()]
        return DrawnLoss(function, dtype=jnp.result_type(jnp.float32, *types).name, **options)

    def mistakes(self, surrogate: Surrogate | None = None) -> DrawnLoss:
        """Build the 0/1 loss on (input, label) rows, with smooth surrogates to train and anneal."""
        sharper = surrogate or functools.partial(soft_error, sharpness=_SHARPER)
        return self.drawn(
            lambda hypothesis, row: self.predicted_class(hypothesis, row[0]) != row[1],
            outputs=lambda hypothesis, row: self.alone(self.weights_in(hypothesis), row[0]),
            surrogate=lambda scores, batch: (surrogate or soft_error)(scores, batch[1]),
            sharper=lambda scores, batch: sharper(scores, batch[1]),
        )

    def predict(self, X: Any, posterior: Any = None, key: Array | None = None) -> np.ndarray:
        """Predict each row's class, with the stored weights or a fresh draw from `posterior`."""
        rows = Rows(as_arrays(with_columns(X, self.columns)))
        key = jax.random.key(0) if key is None else key
        source = Fixed({}) if posterior is None else posterior
        return self.drawn(self.predicted_class).on_rows(source, rows, key=key)[:, 0]

    def scores(self, inputs: Any) -> np.ndarray:
        """Compute each row's class scores with the network's stored weights."""
        return self.drawn(self.alone).on_rows(Fixed({}), Rows(inputs), key=jax.random.key(0))[:, 0]

    def require_separate_rows(self, inputs: Any) -> None:
        """Raise if rows score differently in a batch than alone, which is what is certified."""

        def both(x: Any) -> tuple[Array, Array]:
            return self.logits({}, x), jax.vmap(self.alone, (None, 0))({}, x)

        if is_traced((self.leaves, x := _a_few(inputs), jnp.zeros(()))):
            return
        if not _is_close(*compile_for(both, x)(x)):
            raise ValueError(
                "apply_fn gives a row other scores in a batch than alone: turn off dropout and "
                "batch statistics, as model.eval() does, and take no means over the batch"
            )


class Probe(NamedTuple):
    """A batch of one made-up row and its scores, by which to recognise a network's function."""

    x: np.ndarray
    scores: RawArray


class StoredWeights(NamedTuple):
    """A network as saved: its arrays by name, their dtypes, and a test input with its scores.

    An array that is left out of `params` has its SHA-256 digest in `types`.
    """

    params: dict[str, RawArray]
    types: dict[str, str]
    probe: Probe | None

    @classmethod
    def of(cls, network: Network, frozen: Any = None, random: Collection[str] = ()) -> Self:
        """Collect a network for saving, without the arrays that are unchanged from `frozen`.

        The arrays named in `random` are always kept.
        """
        arrays, x = _arrays(network), network.made_up
        probe = None if x is None else Probe(x, network.scores(x).astype(np.float32))
        types = {name: "key" if is_key(x) else x.dtype.name for name, x in arrays.items()}
        if frozen is not None:
            given = _arrays(Network.of(network.apply_fn, frozen))
            digests = {k: digest([arrays[k]]) for k in arrays.keys() & given.keys() - {*random}}
            if not (same := {k: x for k, x in digests.items() if x == digest([given[k]])}):
                raise ValueError("frozen holds no array that the network has kept unchanged")
            arrays, types = {k: x for k, x in arrays.items() if k not in same}, types | same
        return cls({name: to_storable(x) for name, x in arrays.items()}, types, probe)

    def restore(self, apply_fn: Apply, params: Any, columns: Columns) -> Network:
        """Rebuild the network from the stored arrays, `apply_fn` and the structure of `params`."""
        blank = Network.of(apply_fn, params)
        if self.types.keys() & blank.aliases.keys():  # they were certified as separate weights
            blank = Network.of(apply_fn, params, sharing="none")
        stored, blanks, leaves = self.params, _arrays(blank), dict(blank.leaves)
        for name in sorted(self.types.keys() - stored.keys()):
            if name not in blanks or digest([blanks.pop(name)]) != self.types[name]:
                raise ValueError(
                    f"params must hold at {name!r} the frozen array that save was given"
                )
        # A file from pbjax 0.1 lacks NumPy's scalars, which stayed as they are in `params`.
        scalars = {k for k, x in leaves_by_path(params).items() if isinstance(x, np.floating)}
        for name in sorted({*blanks} - scalars | {*stored}):
            shapes = [on_host(x[name]).shape if name in x else "nothing" for x in (stored, blanks)]
            if shapes[0] != shapes[1]:
                raise ValueError(f"at {name!r}, it has {shapes[0]} and params has {shapes[1]}")
            like = blanks[name] if self.types[name] == "key" else np.zeros((), self.types[name])
            if not is_key(like) and jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
                raise ValueError(f"it holds {like.dtype}: work inside `with jax.enable_x64(True):`")
            leaves[name] = from_storable(stored[name], like)
        made_up = self.probe.x if self.probe else None
        network = dataclasses.replace(blank, leaves=leaves, columns=columns, made_up=made_up)
        mismatch = ValueError(
            "apply_fn does not give the scores of the saved network: pass the same function, "
            "and call .eval() on a flax NNX model"
        )
        try:
            is_same = not self.probe or _is_close(network.scores(made_up), self.probe.scores)
        except (IndexError, TypeError, ValueError) as error:
            raise mismatch from error
        if not is_same:
            raise mismatch
        return network

    def _check_loaded(self) -> None:
        for name in self.params:
            if self.types[name] != "key":
                jnp.dtype(self.types[name])  # which raises for an unknown type


def soft_error(logits: Array, labels: Array, sharpness: float = _SHARPNESS) -> Array:
    """For each row, a smooth 0/1 loss: the softmax weight of the wrong classes.

    The scores are first scaled to a fixed spread. The 0/1 loss does not depend on their scale, so
    no KL should be spent on growing it.
    """
    centred = logits - logits.mean(axis=1, keepdims=True)
    scaled = sharpness * centred * lax.rsqrt(jnp.mean(centred**2) + 1e-12)
    is_wrong = labels[:, None] != jnp.arange(logits.shape[1])
    return jnp.sum(jax.nn.softmax(scaled) * is_wrong, axis=1)


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """The leaves of a pytree by their paths, such as "layers/0/w". A bare array is "params"."""
    paths = trees.paths(tree)
    if len(set(paths)) < len(paths):
        raise ValueError("two leaves have the same path: rename the keys that contain a slash")
    return dict(zip(paths, jax.tree.leaves(trees.with_arrays(tree)), strict=True))


def aliases_of(tree: Any) -> dict[str, str]:
    """Map each later path of a shared leaf to the first path at which that leaf occurs."""
    paths, layout = trees.paths(tree), trees.flatten(tree)[1]
    firsts = layout.distinct(paths)
    pairs = zip(paths, layout.numbers, strict=True)
    return {path: firsts[number] for path, number in pairs if path != firsts[number]}


def is_weight(leaf: Any) -> bool:
    """Whether a leaf is a floating-point array."""
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.floating)


def training_type(weight: Any) -> np.dtype:
    """The type in which a weight is trained: its own in JAX, or float32 if that is narrower."""
    return jnp.promote_types(jax.dtypes.canonicalize_dtype(weight.dtype), jnp.float32)


def typical_size(weights: Any) -> float:
    """The root mean square of the weights, or 0.05 if that is 0 or not finite."""
    squares = sum(float(np.sum(np.asarray(leaf, np.float64) ** 2)) for leaf in weights)
    size = sum(leaf.size for leaf in weights)
    return math.sqrt(squares / size) if 0 < squares < math.inf else 0.05


def shuffled(rows: Rows, key: Array) -> Rows:
    """Shuffle the rows by position, keeping groups together. Never cut a split from this order."""
    groups = np.arange(len(rows)) if rows.groups is None else rows.groups
    return rows.in_order(shuffle_by_position(groups, generator_for("split", key)))


def as_arrays(X: Any) -> Any:
    """Convert inputs to checked arrays: one per list or table, several for a tuple or dict."""
    return jax.tree.map(functools.partial(numeric, "X"), X, is_leaf=_is_list)


def columns_of(X: Any) -> Columns:
    """The names of each table's columns, or None if no table has any."""
    names = tuple(map(column_names, jax.tree.leaves(X, _is_list)))
    return names if any(names) else None


def with_columns(X: Any, columns: Columns) -> Any:
    """Reorder the columns of each table in `X` to match the names in `columns`."""
    if columns is None:
        return X
    tables, structure = jax.tree.flatten(X, _is_list)
    if len(tables) != len(columns):
        raise ValueError(f"X holds {len(tables)} arrays, and the model takes {len(columns)}")
    return jax.tree.unflatten(structure, map(in_order, tables, columns))


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _a_few(inputs: Any) -> Any:
    """Pick a few rows at random. The first rows of sorted data are too alike to test a batch."""
    few = np.random.default_rng(0).permutation(count_rows(inputs))[:_FEW_ROWS]
    return jax.tree.map(lambda leaf: leaf[few], inputs)


def _made_up(inputs: Any) -> np.ndarray | None:
    """A batch of one random row like the inputs, or None if they are several arrays."""
    if not isinstance(inputs, np.ndarray):
        return None
    # On zeros and ones alone, the few and equal weights of a coded model can cancel.
    row = np.random.default_rng(0).random(inputs[:1].shape)
    return (row if inputs.dtype.kind == "f" else row.round()).astype(inputs.dtype)


def _is_close(scores: Any, others: Any) -> bool:
    """Whether scores differ by no more than another batch size or device could explain."""
    scores, others = (np.asarray(x, np.float64) for x in (scores, others))
    slack = 0.03 * np.abs(others[np.isfinite(others)]).max(initial=0)
    return scores.shape == others.shape and np.allclose(scores, others, 0, slack, equal_nan=True)


def _frozen(leaf: Any) -> Any:
    """Copy a NumPy array, read-only and in JAX's dtype. Return any other leaf unchanged."""
    if isinstance(leaf, np.ndarray):
        leaf = np.array(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        leaf.flags.writeable = False
    return leaf


def _arrays(network: Network) -> dict[str, Any]:
    leaves = network.leaves.items()
    return {k: x for k, x in leaves if isinstance(x, jax.Array | np.ndarray)}
