"""Pytrees in a file, and how a user's own containers are rebuilt from an example.

Numbers, text and arrays of NumPy's own types stand for themselves. Anything else is stored as
{"kind": …} with its parts. A container that pbjax does not know is stored as a dictionary of its
children, and a function as its name, since building either would run code that the file names.
"""

import dataclasses
import importlib
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._numerics.arrays import is_key, on_host
from pbjax._numerics.trees import comes_from
from pbjax.storage._archive import Archive

_FAMILIES = ("Categorical", "Dirichlet", "Laplace", "Mixture", "Product")
_GAUSSIANS = ("ElongatedGaussian", "FullGaussian", "Gaussian", "LowRankGaussian")
# The dataclasses that come back as themselves, with the package that exports each.
_RECORDS = dict.fromkeys(_FAMILIES + _GAUSSIANS, "pbjax.posteriors") | {
    "Clustering": "pbjax.models.coclustering",
    "Ensemble": "pbjax.problems",
    "Fit": "pbjax.optimize",
    "Process": "pbjax.models.gp",
    "SparsePosterior": "pbjax.models.gp",
}
_SEQUENCES = {"list": list, "tuple": tuple}


def encode_tree(tree: Any) -> Any:
    """Convert a pytree to JSON values and NumPy arrays, for saving."""
    if tree is None or isinstance(tree, str | int) or (type(tree) is float and math.isfinite(tree)):
        return tree
    if type(tree) in (list, tuple):
        return {"kind": type(tree).__name__, "parts": [*map(encode_tree, tree)]}
    if (children := _children(tree)) is not None:
        parts = [[key, encode_tree(child)] for key, child in children.items()]
        return {"kind": type(tree).__name__ if _is_record(tree) else "dict", "parts": parts}
    if is_key(tree):
        return {"kind": "key", "type": str(jax.random.key_impl(tree)), "data": on_host(tree)}
    if callable(tree) or isinstance(tree, np.dtype):
        return getattr(tree, "__name__", type(tree).__name__)
    if _holds_objects(tree):
        return _encode_objects(tree)
    if (array := np.asarray(tree)).dtype.kind in "biufc" and array.dtype.isbuiltin != 2:
        return array
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"{tree!r:.60} cannot be saved: use arrays of numbers, or lists")
    # NumPy's files have no name for bfloat16 and its kin, all of which float32 holds exactly.
    return {"kind": "array", "type": array.dtype.name, "data": array.astype(np.float32)}


def decode_tree(entry: Any, archive: Archive) -> Any:
    """Rebuild a pytree from the output of `encode_tree`, reading its arrays from `archive`."""
    if entry is None or isinstance(entry, str | int | float):
        return entry
    if "array" in entry:
        return archive.array(entry)
    if (kind := entry["kind"]) == "key":
        bits = jnp.asarray(archive.array(entry["data"]))
        return jax.random.wrap_key_data(bits, impl=entry["type"])
    if kind == "array":
        if not jnp.issubdtype(dtype := jnp.dtype(entry["type"]), jnp.number) and dtype != np.bool:
            raise ValueError(f"an array holds {dtype}, not numbers")
        return archive.array(entry["data"]).astype(dtype, copy=False)
    if kind == "objects":
        return _decode_objects(entry, archive)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode_tree(part, archive) for part in entry["parts"])
    build = None if kind == "dict" else getattr(importlib.import_module(_RECORDS[kind]), kind)
    parts = {key: decode_tree(child, archive) for key, child in entry["parts"]}
    return build(**parts) if build else parts


def _encode_objects(trees: np.ndarray) -> dict[str, Any]:
    """Encode an object array of pytrees, stacking those of equal structure, shapes and dtypes."""
    groups: dict[Any, tuple[int, list[Any]]] = {}
    numbers = np.empty(trees.shape, np.int32)
    for place, tree in np.ndenumerate(trees):
        leaves, structure = jax.tree.flatten(tree)
        likeness = structure, *((np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves)
        numbers[place], members = groups.setdefault(likeness, (len(groups), []))
        members.append(tree)
    stacks = [jax.tree.map(lambda *xs: np.stack(xs), *members) for _, members in groups.values()]
    return {"kind": "objects", "groups": numbers, "parts": [*map(encode_tree, stacks)]}


def _decode_objects(entry: Any, archive: Archive) -> np.ndarray:
    numbers = archive.array(entry["groups"])
    stacks = {k: (decode_tree(x, archive), itertools.count()) for k, x in enumerate(entry["parts"])}

    def next_of_group(number: int) -> Any:
        stack, row = stacks[number][0], next(stacks[number][1])
        return jax.tree.map(lambda leaf: leaf[row], stack)

    return _each(next_of_group, numbers)


def restored(stored: Any, like: Any, *, stacked: bool = False) -> Any:
    """Rebuild your own containers in a loaded pytree, where they were saved as dictionaries.

    Args:
        stored: A pytree that came from a file.
        like: An example of it, or of a part such as a freshly initialised model. Every part with
            the example's names is rebuilt, with the example's classes, functions and static
            fields, and with the stored arrays and numbers.
        stacked: Whether the stored arrays may have more leading axes than the example's.

    Raises:
        ValueError: If no part has both the names and the shapes of the example.

    Example:
        >>> import collections
        >>> Line = collections.namedtuple("Line", ["slope", "offset"])
        >>> restored({"best": {"slope": 2.0, "offset": 1.0}}, like=Line(0.0, 0.0))
        {'best': Line(slope=2.0, offset=1.0)}
    """
    attempts: list[_Rebuilding] = []

    def search(part: Any, path: str) -> Any:
        if _holds_objects(part):
            return _each(lambda cell: search(cell, path), part)
        attempts.append(attempt := _Rebuilding(stacked))
        rebuilt = attempt.rebuild(part, like, path)
        if not attempt.other_names:
            return rebuilt
        if not (children := _children(part)):
            return part
        return _with_children(part, {k: search(x, f"{path}/{k}") for k, x in children.items()})

    found = search(stored, "")
    closest = max(attempts, key=lambda each: (not each.other_names, each.score))
    if mismatches := closest.other_names or closest.other_shapes:
        raise ValueError(f"like does not fit what was saved: {mismatches[0]}")
    return found


class _Rebuilding:
    """An attempt to put a loaded pytree's arrays into the classes of an example, noting mismatches.

    Attributes:
        score: The number of names that agree, less the number of shapes that do not.
    """

    def __init__(self, stacked: bool) -> None:
        self.other_names: list[str] = []
        self.other_shapes: list[str] = []
        self.score, self._stacked = 0, stacked
        self._shared: dict[int, tuple[Any, Any, Any]] = {}

    def rebuild(self, stored: Any, like: Any, path: str) -> Any:
        if _holds_objects(stored):
            return _each(lambda cell: self.rebuild(cell, like, path), stored)
        wanted, found = _children(like), _children(stored)
        if wanted is None and found is None:
            return self._leaf(stored, like, path)
        names = [{*map(str, children or ())} for children in (found, wanted)]
        self.score += len(names[0] & names[1])
        if _is_record(stored) and type(stored) is not type(like):
            kinds = type(stored).__name__, type(like).__name__
            self.other_names.append(f"at '{path}' it has a {kinds[0]}, and like has a {kinds[1]}")
            self.score -= len(names[0] & names[1]) + 1
            return stored
        if wanted is None or found is None or names[0] != names[1]:
            have = [sorted(each) or "no parts" for each in names]
            self.other_names.append(f"at '{path or '/'}' it has {have[0]}, and like has {have[1]}")
            return stored
        # In flax NNX, one object under two names is one weight, and must stay so.
        _, earlier, rebuilt = self._shared.get(id(like), (None, None, None))
        if earlier is not None and _are_equal(earlier, stored):
            return rebuilt
        found = {str(key): child for key, child in found.items()}
        parts = {k: self.rebuild(found[str(k)], x, f"{path}/{k}") for k, x in wanted.items()}
        if self.other_names:
            return stored
        rebuilt = _with_children(like, parts)
        if comes_from(like, "flax.nnx"):
            self._shared[id(like)] = like, stored, rebuilt
        return rebuilt

    def _leaf(self, stored: Any, like: Any, path: str) -> Any:
        if callable(like) or isinstance(like, np.dtype):
            return like
        if stored is not None and like is not None:
            found, wanted = np.shape(stored), np.shape(like)
            if found[max(0, len(found) - len(wanted)) if self._stacked else 0 :] != wanted:
                self.other_shapes.append(f"at '{path}' it has shape {found}, and like has {wanted}")
                self.score -= 1
        return stored


def _children(node: Any) -> dict[Any, Any] | None:
    """A container's children by name, or None for a leaf."""
    if _is_record(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    is_leaf = node is None or jax.tree_util.all_leaves([node])
    if isinstance(node, Mapping) and (type(node) is dict or is_leaf):
        return {k if isinstance(k, str | int) else str(k): child for k, child in node.items()}
    if is_leaf:
        return None
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {_name_of(path): child for path, child in children}


def _name_of(path: Any) -> str | int:
    key = getattr(path[0], "key", None) if isinstance(path[0], jax.tree_util.DictKey) else None
    return key if isinstance(key, int) else jax.tree_util.keystr(path, simple=True)


def _with_children(node: Any, children: dict[Any, Any]) -> Any:
    """A container like `node`, with other children in the order that `_children` gives."""
    if _is_record(node):
        return type(node)(**children)
    if type(node) is dict or jax.tree_util.all_leaves([node]):
        return dict(zip(node, children.values(), strict=True))
    structure = jax.tree.structure(node, is_leaf=lambda child: child is not node)
    return jax.tree.unflatten(structure, children.values())


def _is_record(node: Any) -> bool:
    return type(node).__name__ in _RECORDS and type(node).__module__.startswith("pbjax.")


def _holds_objects(node: Any) -> bool:
    return isinstance(node, np.ndarray) and node.dtype == object


def _each(function: Callable[[Any], Any], array: np.ndarray) -> np.ndarray:
    """Apply `function` to each entry, and return the results as an object array of equal shape."""
    return np.fromiter(map(function, array.flat), object, array.size).reshape(array.shape)


def _are_equal(tree: Any, other: Any) -> bool:
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(other), strict=False)
    return all(on_host(a).tobytes() == on_host(b).tobytes() for a, b in pairs)
