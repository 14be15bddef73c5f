"""Which leaves of a model are trained: by path, or by a filter of flax NNX, equinox or optax."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._numerics import trees
from pbjax._numerics.checks import FINITE, require
from pbjax.models._networks.network import Network, Weights, training_type

# The classes in which libraries keep the running statistics of batch normalisation.
_STATISTICS = (("flax", "BatchStat"), ("equinox", "State"), ("equinox", "StateIndex"))
_FORMS = (
    "only must be a path, a filter of flax NNX, a list of those, a tree of booleans, or a function "
    "of a path, of a leaf or of params"
)


def chosen_weights(network: Network, only: Any = None) -> Weights:
    """Return the weights to train: those that `only` picks, or all but running statistics."""
    if not (every := network.weights):
        raise ValueError("params has no floating-point array to train")
    if only is None:
        found = [("params", every.keys() - statistics_in(network))]
    else:
        parts = [*only] if _is_union(only) else [only]
        found = [(f"{part!r:.60}", _picked(network, every, part)) for part in parts]
    for choice, picked in found or [("only", set())]:
        if not picked:
            raise ValueError(f"{choice} picks none of the weights, which are {[*every]!s:.400}")
    names = {network.aliases.get(name, name) for _, picked in found for name in picked}
    for name in names:
        require(f"the weight {name!r}", every[name], FINITE)
    return {name: jnp.asarray(every[name], training_type(every[name])) for name in sorted(names)}


def _picked(network: Network, every: Weights, only: Any) -> set[str]:
    names = [*every, *(alias for alias, name in network.aliases.items() if name in every)]
    if isinstance(only, str):  # it leaves out running statistics, unless it leads into them
        unasked = {path for path in _statistics_paths(network.params) if not _is_under(path, only)}
        return _under({only}, names) - _under(unasked, names)
    if _is_nnx_filter(only):
        return _under(_variables(network.params, only), every)
    if not (callable(only) and jax.tree_util.all_leaves([only])):
        return _masked(network, every, only)
    # A function does not say what it takes. One that makes a tree of the model is a mask of optax.
    mask = False
    with contextlib.suppress(Exception):
        mask = only(network.shaped(every))
    if mask is not None and not jax.tree_util.all_leaves([mask]):
        return _masked(network, every, mask)
    return _by_path_or_leaf(only, names, every)


def _is_union(only: Any) -> bool:
    """Whether `only` is a collection of paths and filters, not a mask for a list of layers."""
    is_listed = isinstance(only, Collection) and not isinstance(only, str | Mapping)
    is_listed = is_listed and getattr(only, "ndim", 1) == 1
    return is_listed and all(isinstance(part, str) or _is_nnx_filter(part) for part in only)


def _is_nnx_filter(only: Any) -> bool:
    """Whether `only` is a flax NNX filter: a type, `...`, or a function of (path, variable)."""
    if isinstance(only, type) or only is ...:
        return True
    if not jax.tree_util.all_leaves([only]):  # a mask for a module can be called too
        return False
    with contextlib.suppress(TypeError, ValueError):
        taken = inspect.signature(only).parameters.values()
        return sum(x.kind < x.VAR_POSITIONAL and x.default is x.empty for x in taken) == 2
    return False


def _variables(params: Any, only: Any) -> set[str]:
    """The paths of the variables that a filter of NNX picks."""
    found = set()
    for path, node in jax.tree.leaves_with_path(
        params, is_leaf=lambda node: trees.comes_from(node, "flax.nnx", "Variable")
    ):
        name = trees.path_name(path) or "params"
        steps = tuple(int(step) if step.isdigit() else step for step in name.split("/"))
        if only is ... or (isinstance(node, only) if isinstance(only, type) else only(steps, node)):
            found.add(name)
    return found


def _masked(network: Network, every: Weights, mask: Any) -> set[str]:
    """Name the weights that `mask` selects. It is a tree prefix of booleans or leaf predicates."""
    picked, covered = set(), statistics_in(network)
    for path, entry in jax.tree.leaves_with_path(mask):
        for name in _under({trees.path_name(path)}, every) if path else every:
            covered.add(name)
            if _flag(entry(every[name]) if callable(entry) else entry):
                picked.add(name)
    if missing := every.keys() - covered:
        raise ValueError(f"{_FORMS}. As a tree, it says nothing of {min(missing)!r}")
    return picked


def _by_path_or_leaf(only: Callable[[Any], Any], names: list[str], every: Weights) -> set[str]:
    """Name the weights that the predicate `only` picks, whether it takes a path or a leaf.

    It is tried on both, and on an empty one of each. The kind on which its answers vary is used.
    """
    readings, failures = [], []
    for given, blank, read in (
        ({name: name for name in names}, "", bool),
        (every, np.zeros((), np.float32), _flag),
    ):
        try:
            flags = {name: read(only(each)) for name, each in given.items()}
        except Exception as error:
            failures.append(error)
            continue
        answers = set(flags.values())
        with contextlib.suppress(Exception):
            answers.add(read(only(blank)))
        readings.append((len(answers) > 1, {name for name, flag in flags.items() if flag}))
    if not readings:
        raise TypeError(f"{_FORMS}, but it fails on each") from ExceptionGroup("only", failures)
    telling = [picked for tells, picked in readings if tells]
    if len(telling) > 1 and telling[0] != telling[1]:
        raise ValueError("only could be a function of a path or of a leaf: list the paths instead")
    return telling[0] if telling else set().union(*(picked for _, picked in readings))


def _flag(entry: Any) -> bool:
    if np.ndim(entry) or np.asarray(entry).dtype != bool:
        raise TypeError(f"{_FORMS}, with one True or False for a whole leaf, got {entry!r:.60}")
    return bool(entry)


def warn_of_copies(network: Network, weights: Weights) -> None:
    """Warn of one array under two names, which may be meant as shared, unless it is constant."""
    firsts: dict[int, str] = {}
    for name in weights:
        leaf = network.leaves[name]
        if (first := firsts.setdefault(id(leaf), name)) != name and leaf.min() < leaf.max():
            warnings.warn(
                f"{first!r} and {name!r} are one array, and as anywhere in JAX they will train "
                "as two. To share them, keep one and let apply_fn use it twice, or use "
                "equinox.nn.Shared or one nnx.Param. To keep them apart, copy one.",
                stacklevel=3,
            )
            return


def statistics_in(network: Network) -> set[str]:
    """The names of the floating-point arrays that are running statistics."""
    return _under(_statistics_paths(network.params), network.weights)


def _under(paths: set[str], names: Collection[str]) -> set[str]:
    return {name for name in names if any(_is_under(path, name) for path in paths)}


def _is_under(path: str, name: str) -> bool:
    return f"{name}/".startswith(f"{path}/")


def _statistics_paths(params: Any) -> set[str]:
    """The paths under which flax and equinox keep running statistics, at any depth."""

    def holds_statistics(node: Any) -> bool:
        return any(trees.comes_from(node, *kind) for kind in _STATISTICS)

    found = set()
    for path, node in jax.tree.leaves_with_path(params, is_leaf=holds_statistics):
        steps = trees.path_name(path).split("/")
        if "batch_stats" in steps:
            found.add("/".join(steps[: steps.index("batch_stats") + 1]))
        elif holds_statistics(node):
            found.add("/".join(steps))
    return found
