"""Flattening a user's model into a list of leaves, in which a shared weight appears once.

JAX treats a pytree as a value, so flattening and rebuilding it turns one layer under two names into
two layers. That is right for dictionaries and for equinox. The objects of flax NNX have an
identity, which a `Layout` keeps. Libraries are recognised by name, and none is imported.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import keystr

from pbjax._numerics.arrays import is_foreign, is_key, on_host


class _Node(NamedTuple):
    """A container in a pytree. Each child is another container, or the index of a leaf."""

    structure: Any
    children: tuple["_Node | int", ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    """How a tree is put together from its distinct leaves.

    Attributes:
        structure: JAX's `PyTreeDef`, which has a position for every name of a shared leaf.
        numbers: For each of those positions, the index of its distinct leaf.
        settings: The indices of leaves that look like parameters but are not: Python numbers in
            equinox's own layers, such as a dropout rate, and the state of NNX's random streams.
    """

    structure: Any
    numbers: tuple[int, ...]
    settings: frozenset[int]
    _root: _Node | int

    def __repr__(self) -> str:
        """Summarise the sharing, for JAX's error when two trees differ in it."""
        return f"<{len(set(self.numbers))} leaves shared among {len(self.numbers)} names>"

    @property
    def shares(self) -> bool:
        """Whether any leaf is shared, and so appears at more than one path in the tree."""
        return len(set(self.numbers)) < len(self.numbers)

    def build(self, leaves: Sequence[Any]) -> Any:
        """Rebuild the tree from its distinct leaves. An object that was shared is shared again."""
        return _build(self._root, leaves, {})

    def build_once(self, leaves: Sequence[Any]) -> Any:
        """Rebuild the tree with each shared leaf at its first path only, and None at the others."""
        unused = dict(enumerate(leaves))
        return jax.tree.unflatten(self.structure, [unused.pop(k, None) for k in self.numbers])

    def distinct(self, entries: Sequence[Any]) -> list[Any]:
        """Given an entry for each of JAX's leaves, keep the first entry for each distinct leaf."""
        firsts: dict[int, Any] = {}
        for number, entry in zip(self.numbers, entries, strict=True):
            firsts.setdefault(number, entry)
        return [*firsts.values()]

    def are_floating(self, leaves: Sequence[Any]) -> list[bool]:
        """For each distinct leaf, whether it is a floating-point array or number to train."""
        return [
            is_floating(leaf) or (isinstance(leaf, float) and k not in self.settings)
            for k, leaf in enumerate(leaves)
        ]


def _build(node: _Node | int, leaves: Sequence[Any], built: dict[int, Any]) -> Any:
    if isinstance(node, int):
        return leaves[node]
    if id(node) not in built:
        children = (_build(child, leaves, built) for child in node.children)
        built[id(node)] = jax.tree.unflatten(node.structure, children)
    return built[id(node)]


def flatten(tree: Any, *, sharing: str = "all") -> tuple[list[Any], Layout]:
    """A tree's distinct leaves, in JAX's order, and their layout.

    Arrays that JAX does not accept, such as a pandas Series, go to NumPy, with integers as floats.

    Args:
        sharing: Where one NNX object under two names counts as one: in "all" of the tree, only
            "within" each outermost NNX object, or in "none" of it.
    """
    leaves: list[Any] = []
    settings = set()
    seen: dict[int, tuple[Any, _Node]] = {}  # holding each object keeps its id unique

    def visit(node: Any, parent: Any, is_inside: bool) -> _Node | int:
        if jax.tree_util.all_leaves([node]):
            is_own = type(node) in (int, float) and type(parent).__module__.startswith("equinox.")
            if is_own or comes_from(parent, "flax.nnx", "RngState"):
                settings.add(len(leaves))
            if is_foreign(node) or isinstance(node, np.floating):
                node = np.asarray(node)
                node = node.astype(float) if node.dtype.kind in "iuO" else node
            leaves.append(node)
            return len(leaves) - 1
        if sharing == "within" and not is_inside:
            seen.clear()
        if id(node) in seen:
            return seen[id(node)][1]
        has_identity = comes_from(node, "flax.nnx")
        children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
        found = _Node(structure, tuple(visit(c, node, is_inside or has_identity) for c in children))
        if has_identity and sharing != "none":
            seen[id(node)] = node, found
        return found

    root = visit(tree, None, False)
    layout = Layout(jax.tree.structure(tree), tuple(_numbers(root)), frozenset(settings), root)
    # `visit` refers to itself, and would keep large leaves alive until a garbage collection.
    found, leaves = leaves, []
    seen.clear()
    return found, layout


def mapped(fn: Callable[[Any], Any], tree: Any, *, where: Callable[[Any], bool]) -> Any:
    """Apply `fn` to the leaves that `where` accepts. A shared leaf stays shared."""
    leaves, layout = flatten(tree)
    return layout.build([fn(leaf) if where(leaf) else leaf for leaf in leaves])


def partition(tree: Any) -> tuple[dict[int, Any], Callable[[dict[int, Any]], Any]]:
    """Pick a tree's floating-point leaves.

    Returns:
        Those leaves by position, and a function that rebuilds the tree with some of them replaced.
    """
    leaves, layout = flatten(tree)
    pairs = enumerate(zip(leaves, layout.are_floating(leaves), strict=True))
    picked = {k: leaf for k, (leaf, is_float) in pairs if is_float}
    return picked, lambda new: layout.build([new.get(k, leaf) for k, leaf in enumerate(leaves)])


def with_arrays(tree: Any) -> Any:
    """Convert the leaves that JAX does not accept as arrays, such as a pandas Series, to NumPy."""
    if not any(map(is_foreign, jax.tree.leaves(tree))):
        return tree
    leaves, layout = flatten(tree)
    return layout.build(leaves)


def _numbers(node: _Node | int) -> Iterator[int]:
    if isinstance(node, int):
        yield node
    else:
        for child in node.children:
            yield from _numbers(child)


def paths(tree: Any) -> list[str]:
    """The path of each of JAX's leaves, such as "layers/0/w". A bare array is "params"."""
    return [path_name(path) or "params" for path, _ in jax.tree.leaves_with_path(tree)]


def path_name(path: Any) -> str:
    return keystr(path, simple=True, separator="/")


def is_floating(leaf: Any) -> bool:
    """Whether a leaf is a floating-point array, and not a scalar type such as `jnp.float32`."""
    return not callable(leaf) and jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating)


def comes_from(node: Any, package: str, name: str | None = None) -> bool:
    """Whether an object's class, or a base class, is from `package` and has any `name` given."""
    return any(
        f"{base.__module__}.".startswith(f"{package}.") and name in (None, base.__name__)
        for base in type(node).__mro__
    )


def to_storable(leaf: Any) -> np.ndarray:
    """Convert a leaf to a type that NumPy can save: a key to its bits, and bfloat16 to float32."""
    array = on_host(leaf)
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def from_storable(array: np.ndarray, blank: Any) -> Array:
    """Undo `to_storable`: convert a saved array back to the type of `blank`."""
    if is_key(blank):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(blank))
    return jnp.asarray(array, jnp.result_type(blank))


def strongly_typed(tree: Any) -> Any:
    """Give weakly typed leaves a fixed type. A change in a loop's first step would recompile it."""
    return jax.tree.map(
        lambda x: lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x, tree
    )
