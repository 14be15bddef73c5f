"""The single hypotheses that deterministic predictors use, and a prior as a posterior."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics import trees
from pbjax._numerics.arrays import is_key, key_for
from pbjax._numerics.precision import float64
from pbjax._rows import Rows
from pbjax.certificates._claim import Claim
from pbjax.posteriors import Gaussian, Laplace, RandomCoordinates
from pbjax.problems._draws import numbers_in, purpose_of
from pbjax.problems._losses import to_float64

_SLACK = 1e-11  # of the size of a log ratio's terms, for the rounding in their sum


def one_draw(posterior: Any, prior: Any, key: Array) -> tuple[Any, float]:
    """A hypothesis, and ln(posterior/prior) where it was drawn, rounded up.

    It is drawn in float64, and then rounded to the posterior's own types by a fixed rule.
    """
    for role, each in {"posterior": posterior, "prior": prior}.items():
        if not hasattr(each, "log_prob"):
            raise TypeError(f"one_draw needs log_prob(hypothesis), which the {role} lacks")
    key, traced = key_for(purpose_of("the one draw", posterior), key), []

    def draw(key: Array) -> tuple[list[Array], Array, Array]:
        wide = to_float64(posterior)
        leaves, layout = trees.flatten(hypothesis := wide.sample(key))
        traced.append((leaves, layout))
        return numbers_in(leaves), wide.log_prob(hypothesis), to_float64(prior).log_prob(hypothesis)

    own = jax.eval_shape(lambda: numbers_in(trees.flatten(posterior.sample(key))[0]))
    with float64():
        arrays, *logs = jax.device_get(compile_for(draw, key)(key))
    (leaves, layout), (of_posterior, of_prior) = traced[-1], map(float, logs)
    if len(own) == len(arrays):
        arrays = [np.array(x, like.dtype) for x, like in zip(arrays, own, strict=True)]
    for array in arrays:
        array.flags.writeable = False
    size, drawn = abs(of_posterior) + abs(of_prior) + 10 * sum(map(np.size, arrays)), iter(arrays)
    if not math.isfinite(size):
        raise ValueError(f"log_prob is {of_posterior} and {of_prior} at the hypothesis drawn")
    hypothesis = layout.build([next(drawn) if numbers_in([x]) else x for x in leaves])
    return hypothesis, of_posterior - of_prior + _SLACK * size


def mean_of(posterior: Any) -> Any:
    """The hypothesis that is a posterior's mean, or None if it does not say."""
    mean = getattr(posterior, "mean", None)
    return mean() if callable(mean) and jax.tree_util.all_leaves([mean]) else mean


def typical(prior: Any, key: Array) -> Any:
    """One hypothesis that owes nothing to the rows: the prior's centre, or else a draw."""
    return (
        prior.mean if isinstance(prior, Gaussian | Laplace) else prior.sample(key_for("prior", key))
    )


def as_posterior(prior: Any, like: Any) -> Any:
    """The prior, shaped like a posterior. In a prior, one number may stand for every coordinate."""
    if type(prior) in (Gaussian, Laplace) and hasattr(like, "log_scale"):
        coordinates = RandomCoordinates(like.mean)
        mean, log_scale = (coordinates.read(getattr(prior, k), k) for k in ("mean", "log_scale"))
        is_shared = not any(map(np.ndim, jax.tree.leaves((prior.log_scale, like.log_scale))))
        log_scale = prior.log_scale if is_shared else coordinates.tree(log_scale, fixed=False)
        return type(prior)(coordinates.tree(mean), log_scale)
    if type(prior) is not type(like):
        raise TypeError(
            f"keep_prior needs a prior that can predict as the {type(like).__name__} does, and "
            f"this is a {type(prior).__name__}"
        )
    return prior


def is_zero_one(loss: Any, posterior: Any, rows: Rows, claim: Claim) -> bool:
    """Whether the loss is a boolean, as its type shows. Values of 0 and 1 prove nothing."""
    if not loss.is_sampled or claim.quantity.range != (0, 1):
        return False
    with loss.precision():
        return bool(loss.program(loss.in_precision(posterior), rows).result.dtype == jnp.bool_)


def made_up_input(data: Any) -> Any:
    """A batch of one input, shaped like the data or its first part, without any of its values."""
    rng = np.random.default_rng(0)

    def like(leaf: Any) -> Any:
        x = rng.normal(size=(1, *leaf.shape[1:]))
        return None if is_key(leaf) else (x if leaf.dtype.kind == "f" else 0 * x).astype(leaf.dtype)

    return jax.tree.map(like, data[0] if type(data) is tuple else data)
