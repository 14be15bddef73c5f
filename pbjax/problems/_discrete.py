"""Score-function gradients, for the parts of a posterior whose draws are discrete."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbjax._jaxpr.drawing import without_slope
from pbjax._numerics import trees
from pbjax._numerics.arrays import floats
from pbjax.posteriors import Gaussian, Laplace, Product
from pbjax.problems._draws import CORRELATED, Draws, numbers_in


def with_score_gradient(
    fn: Callable[[Any, Any], Array], posterior: Any, batch: Any, key: Array
) -> Array | None:
    """One draw's loss on each row, or None if every part of a draw is differentiable.

    Each array of the posterior gets one of two gradients, either of which has the right mean: that
    through the draw if it can, and else the score function's.
    """
    if type(posterior) in (Gaussian, Laplace, *CORRELATED):
        return None
    leaves, layout = trees.flatten(posterior)
    floating = {k: leaves[k] for k, is_float in enumerate(layout.are_floating(leaves)) if is_float}

    def having(new: dict[int, Any]) -> Any:
        return layout.build([new.get(k, leaf) for k, leaf in enumerate(leaves)])

    def stepped(of_draw: Callable[[Any], list[Array]]) -> set[int]:
        def results(arrays: list[Array]) -> list[Array]:
            drawn = having(dict(zip(floating, arrays, strict=True))).sample(key)
            return [x.real.astype(float) for x in of_draw(drawn)]

        return {
            [*floating][k] for k in without_slope(results, [*map(jnp.asarray, floating.values())])
        }

    if not floating or not (scored := stepped(numbers_in)):
        return None
    scored |= stepped(lambda h: [fn(h, jax.tree.map(lambda x: x[0], batch))])  # as for a 0/1 loss
    fixed = {k: lax.stop_gradient(x) for k, x in floating.items()}
    drawing = having({k: fixed[k] for k in scored})
    scoring = having({k: fixed[k] for k in fixed.keys() - scored})
    marks = layout.build([k in scored for k in range(len(leaves))])

    def with_log_prob(hypothesis: Any, row: Any) -> Array:
        held = jax.tree.map(
            lambda x: lax.stop_gradient(x) if isinstance(x, Array) else x, hypothesis
        )
        return jnp.stack(floats(fn(hypothesis, row), _log_prob(scoring, marks, held)))

    losses, log_probs = Draws(with_log_prob, drawing, batch)(batch, key).T
    # Less the other rows' mean, which cuts the noise and leaves the gradient's mean as it is.
    advantage = losses - (losses.sum() - losses) / max(1, len(losses) - 1)
    scores = jnp.where(jnp.isfinite(log_probs), log_probs - lax.stop_gradient(log_probs), 0)
    return losses + lax.stop_gradient(advantage) * scores


def _log_prob(posterior: Any, marks: Any, hypothesis: Any) -> Any:
    """The log probability of the parts that hold an array which the tree `marks` marks."""
    if not any(jax.tree.leaves(marks)):
        return 0.0
    if type(posterior) is Product:
        return sum(_log_prob(posterior[k], marks[k], hypothesis[k]) for k in posterior.parts)
    if not hasattr(posterior, "log_prob"):
        raise ValueError(
            f"some array of the {type(posterior).__name__} gets no gradient through its draws, as "
            "a discrete part's does not: give it a method log_prob(hypothesis) to train by"
        )
    return posterior.log_prob(hypothesis)
