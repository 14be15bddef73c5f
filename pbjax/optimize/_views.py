"""Showing an optax optimiser the user's own pytree, while training holds a flat list of arrays.

Masks, labels and learning rates by path all depend on that tree. Shown a list, such an optimiser
finds none of its paths, and trains what was meant to be frozen.

A *view* is the tree to show, with the position in the run's list in place of each array.
"""

import functools
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax._jaxpr.compilation import program_digest
from pbjax._jaxpr.programs import Program
from pbjax.optimize._objective import Leaves

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


def checked_optimizer(optimizer: Any) -> Optimizer | None:
    """Check an optax optimiser, and wrap it to accept extra arguments. None passes through."""
    if isinstance(optimizer, optax.MultiSteps):
        return Optimizer(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise TypeError(f"optimizer must be like optax.adam(0.01), got {optimizer!r}")
    return optimizer and optax.with_extra_args_support(optimizer)


def on_views(*parts: tuple[Any, Any]) -> Optimizer:
    """Combine optax optimisers into one, each updating some leaves in a pytree of its own.

    Args:
        parts: Pairs of an optax optimiser and its view. A view is the tree that the optimiser's
            masks were written for, with a leaf's position in `jax.tree.leaves` in place of it.
    """
    pairs: list[Any] = [(checked_optimizer(part), view) for part, view in parts]

    def init(params: Any) -> list[Any]:
        return [_reorder_state(part.init(_to_view(view, params)), view) for part, view in pairs]

    def update(
        gradient: Any, states: list[Any], params: Any, *, value: Array, grad: Any, value_fn: Any
    ) -> tuple[Any, list[Any]]:
        leaves, structure = jax.tree.flatten(params)
        updates, after = optax.tree.zeros_like(leaves), []
        for (part, view), state in zip(pairs, states, strict=True):
            slope = _to_view(view, gradient)
            if isinstance(state, optax.LookaheadState) and isinstance(slope, optax.LookaheadParams):
                slope = slope.fast  # it takes both sets of parameters, and the gradient of one

            def value_on_view(tree: Any, view: Any = view) -> Array:
                return value_fn(jax.tree.unflatten(structure, _from_view(leaves, view, tree)))

            extras = {"value": value, "grad": _to_view(view, grad), "value_fn": value_on_view}
            state = _reorder_state(state, view, back=True)
            found, state = part.update(slope, state, _to_view(view, leaves), **extras)
            updates = _from_view(updates, view, found)
            after.append(_reorder_state(state, view))
        return jax.tree.unflatten(structure, updates), after

    return Optimizer(init, update)


def _to_view(view: Any, tree: Any) -> Any:
    return jax.tree.map(jax.tree.leaves(tree).__getitem__, view)


def _from_view(leaves: Leaves, view: Any, tree: Any) -> Leaves:
    """Copy the list `leaves`, replacing some by `tree`'s. `view` is `tree` with their indices."""
    structure: Any
    places, structure = jax.tree.flatten(view)
    new = dict(zip(places, structure.flatten_up_to(tree), strict=True))
    return [new.get(place, leaf) for place, leaf in enumerate(leaves)]


def _reorder_state(state: Any, view: Any, *, back: bool = False) -> Any:
    """Reorder an optimiser's moments to the flat parameter list's order, as checkpoints store them.

    `view` is the optimiser's pytree, with list indices as leaves. `back` undoes the reordering.
    """
    structure: Any
    places, structure = jax.tree.flatten(view)
    if places == sorted(places):
        return state
    order = np.argsort(np.argsort(places)) if back else np.argsort(places)

    def is_like_view(node: Any) -> bool:
        return bool(structure == jax.tree.structure(node))

    def reorder(node: Any) -> Any:
        found = jax.tree.leaves(node)
        return structure.unflatten([found[k] for k in order]) if is_like_view(node) else node

    return jax.tree.map(reorder, state, is_leaf=is_like_view)


def frozen_leaves(optimizer: Optimizer, leaves: Leaves) -> tuple[bool, ...]:
    """For each parameter leaf, whether `optimizer` freezes it: a constant update, as `set_to_zero`.

    An update that reads the optimiser's state is not constant, since it may use earlier gradients.
    """
    state = jax.eval_shape(optimizer.init, leaves)
    update = Program.of(functools.partial(_trial_update, optimizer), leaves, state)
    return tuple(not read for read in update.dependencies())


def use_of_paths(
    optimizer: Any, view: Any, leaves: Leaves, *, against: Any = None
) -> Literal["blind", "reads", "fails"]:
    """Test whether an optimiser's update depends on the parameters' paths, as a mask by name does.

    Return "reads" if it does, "blind" if not, and "fails" if it raises on `view`.

    Args:
        view: The pytree that the optimiser sees, with indices into `leaves` as its leaves.
        against: Another such pytree to compare with. The default is a flat list.
    """

    def digest_on(view: Any) -> str | None:
        shown = on_views((optimizer, view))
        try:
            first = Program.of(lambda x: _trial_update(shown, x, shown.init(x)), leaves)
            return program_digest(first)
        except Exception:  # a function that makes labels can raise anything on another tree
            return None

    if (on_tree := digest_on(view)) is None:
        return "fails"
    other = jax.tree.leaves(view) if against is None else against
    return "blind" if on_tree == digest_on(other) else "reads"


def _trial_update(optimizer: Optimizer, leaves: Leaves, state: Any) -> Leaves:
    """Compute a dummy optimiser update for tracing, with the leaves as their own gradient."""

    def size(leaves: Leaves) -> Array:
        return jnp.asarray(optax.tree.vdot(leaves, leaves))

    extras = {"value": size(leaves), "grad": leaves, "value_fn": size}
    return optimizer.update(leaves, state, leaves, **extras)[0]
