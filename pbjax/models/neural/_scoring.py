"""A network's scores, classes and losses, under fixed weights or fresh ones for every row."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics import trees
from pbjax._rows import Rows
from pbjax.models.neural._naming import Weights, is_weight
from pbjax.models.neural._network import Network
from pbjax.models.neural._priors import ROUNDING
from pbjax.models.neural._rows import Arrays
from pbjax.problems._batches import Integers, one_of_each, take
from pbjax.problems._discrete import with_score_gradient
from pbjax.problems._draws import Draws, in_passes
from pbjax.problems._losses import DrawnLoss, Losses

Surrogate = Callable[[Array, Array], Array]

NO_CLASS = -1  # the prediction where a score is NaN, which is always a mistake
_SHARPNESS = 3.0
_FIXED_BATCH = 128


def soft_error(logits: Array, labels: Array) -> Array:
    """For each row, a smooth 0/1 loss: the softmax weight of the wrong classes.

    The scores are first scaled to a fixed spread. The 0/1 loss does not depend on their scale, so
    no KL should be spent on growing it.
    """
    centred = logits - logits.mean(axis=1, keepdims=True)
    scaled = _SHARPNESS * centred * lax.rsqrt(jnp.mean(centred**2) + 1e-12)
    is_wrong = labels[:, None] != jnp.arange(logits.shape[1])
    return jnp.sum(jax.nn.softmax(scaled) * is_wrong, axis=1)


def drawn_scores(network: Network, posterior: Any, inputs: Any) -> Draws:
    """The scores of a batch like `inputs`, as a function of that batch and a key."""
    return Draws(lambda h, x: network.alone(network.weights_in(h), x), posterior, inputs)


def predicted_class(network: Network, hypothesis: Any, x: Any) -> Array:
    """The class that one set of weights predicts for one row."""
    scores = network.alone(network.weights_in(hypothesis), x)
    return jnp.where(jnp.isnan(scores).any(), NO_CLASS, scores.argmax()).astype(jnp.int32)


class Mistakes(DrawnLoss):
    """A network's 0/1 loss on rows of (inputs, label). It trains on a surrogate of the scores.

    The network runs in its own floating-point type, since that is the predictor that is deployed.
    """

    hides_nan = False

    def __init__(self, network: Network, surrogate: Surrogate | None) -> None:
        super().__init__(lambda h, row: predicted_class(network, h, row[0]) != row[1])
        self._network, self._of_scores = network, surrogate or soft_error

    def rounding(self, claim: Any) -> Any:
        return ROUNDING

    def certifiable(self, posterior: Any, rows: Rows) -> DrawnLoss:
        return self

    def precision(self) -> contextlib.AbstractContextManager:
        return jax.default_matmul_precision("highest")

    def in_precision(self, tree: Any) -> Any:
        """Nothing is widened, and what a sweep has widened goes back to the network's type."""
        types = [x.dtype for x in self._network.leaves.values() if is_weight(x)]
        own, (leaves, layout) = jnp.result_type(jnp.float32, *types), trees.flatten(tree)
        return layout.build(
            [
                x.astype(own) if is_weight(x) and x.dtype.itemsize > own.itemsize else x
                for x in leaves
            ]
        )

    def for_training(self, posterior: Any, batch: Any, key: Array) -> Losses:
        x, labels = batch
        scores = drawn_scores(self._network, posterior, x)(x, key, shared=True)
        losses = self._of_scores(scores, labels)
        if jnp.shape(losses) != labels.shape:
            raise ValueError(f"surrogate must give one loss for each row, got {jnp.shape(losses)}")

        def among_the_batch(hypothesis: Any, row: Any) -> Array:
            """A surrogate may take its scale from the batch, as the default does."""
            own = self._network.alone(self._network.weights_in(hypothesis), row[0])
            every = jnp.vstack([own, lax.stop_gradient(scores)])
            return self._of_scores(every, jnp.append(row[1], labels))[0]

        if (scored := with_score_gradient(among_the_batch, posterior, batch, key)) is not None:
            losses = scored
        return Losses(losses, losses**2)


def drawn_classes(
    network: Network,
    posterior: Any,
    inputs: Rows,
    key: Array,
    *,
    total: int,
    integers: Integers = np.zeros_like,
    progress: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of `total` rows in whole passes, sorted, and a new draw's class for each."""
    rows_for = functools.partial(one_of_each, inputs, integers=integers)
    options: Any = {} if inputs.groups is None else {"rows_for": rows_for}
    with jax.default_matmul_precision("highest"):
        draws = Draws(
            functools.partial(predicted_class, network), posterior, take(inputs.data, [0])
        )
        found = zip(
            *in_passes(draws, inputs.data, inputs.n, total, key, progress, **options), strict=True
        )
    numbers, classes = map(np.concatenate, found)
    order = np.argsort(numbers, kind="stable")  # so that two posteriors' draws pair up
    return numbers[order], classes[order]


def fixed_classes(network: Network, weights: Weights, inputs: Arrays) -> np.ndarray:
    """The class that one set of weights predicts for each row."""
    return _row_by_row(functools.partial(predicted_class, network, weights), inputs)


def fixed_scores(network: Network, inputs: Arrays) -> np.ndarray:
    """The scores that the network, as it is, gives each row."""
    return _row_by_row(functools.partial(network.alone, {}), inputs).astype(np.float64)


def _row_by_row(of_row: Callable[[Any], Array], inputs: Arrays) -> np.ndarray:
    size = min(_FIXED_BATCH, len(inputs))
    # The last batch is filled up, and cut below.
    batches = np.resize(np.arange(len(inputs)), (-(-len(inputs) // size), size))
    with jax.default_matmul_precision("highest"):
        run = compile_for(jax.vmap(of_row), inputs[batches[0]].tree)
        return np.concatenate([run(inputs[batch].tree) for batch in batches])[: len(inputs)]
