"""Training a network with quantised weights, by minimising an Occam bound on their code length.

The code, or *message*, is a list of small integers. Each weight is its initial value plus its
leaf's quantisation step times one of those numbers. In a subspace several weights of a leaf share
a number, each with a sign of its own, drawn with a key that saw no data.

Each number of the message starts as a distribution over the levels. Its entropy is refunded at
first, which makes the objective a PAC-Bayes bound. As the refund is withdrawn, the objective
becomes the bound of one message, and each distribution settles on one level.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from pbjax import bounds
from pbjax._numerics.arrays import check_arguments, generator_for, key_for, poison
from pbjax._numerics.checks import NON_NEGATIVE, count
from pbjax._numerics.precision import float64
from pbjax.certificates import EXACT, SUMS, Claim, Ledger, beside_constant, error_rate
from pbjax.models._networks.choice import chosen_weights
from pbjax.models._networks.network import (
    Apply,
    Network,
    Surrogate,
    Weights,
    soft_error,
    typical_size,
)
from pbjax.models._networks.start import require_fresh_start
from pbjax.models.compression._result import CompressedModel
from pbjax.optimize import minimize
from pbjax.predictors import Predictor
from pbjax.problems import adam

_RATE, _STEP_RATE = 0.1, 0.1
_STEPS = 256  # the logarithm of a leaf's step is one of this many multiples of 1/16
_PER_NAT = 16
_REFUND = 0.8  # the share of the entropy that is refunded at first
_SETTLED = (
    "The model, the weights that it started from, the key, the dimensions, the levels and any "
    "preprocessing were settled without these rows, but for the choices charged."
)
_MESSAGE = "The KL is the length, in nats, of a message from which the weights are rebuilt."


def learn_code(
    apply_fn: Apply,
    params: Any,
    X: Any,
    y: Any,
    *,
    key: Array,
    delta: float = 0.05,
    dimensions: int | None = None,
    levels: int = 5,
    only: Any = None,
    surrogate: Surrogate | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 5000,
    batch_size: int = 250,
    groups: Any = None,
    held_out: bool = False,
    choices: Mapping[str, int] | None = None,
    progress: bool = True,
) -> CompressedModel:
    """Train one quantised network on all rows, and certify it by the code length of its weights.

    Each weight is its initial value plus a small integer times a step size, which is learned for
    each array. The code holds those integers and step sizes.

    Args:
        apply_fn: `apply_fn(params, x)` gives a batch's scores, rows × classes.
        params: Any pytree that never saw X: a fresh initialisation, or one trained on other data.
        X: An array or a table of rows, or a tuple or dictionary of those.
        y: The classes, numbered from 0.
        key: The random key for training, and for which weights share an integer.
        delta: The probability that the bound fails.
        dimensions: Roughly how many integers are learned. By default each weight has its own. With
            fewer, weights share them at random, which confines training to a subspace.
        levels: How many values each integer can take. It is odd, so that 0 is in the middle.
        only: The leaves that are trained, as in `train_and_certify`.
        surrogate: `surrogate(scores, labels)` gives training a loss in [0, 1] for each row.
        optimizer: An optax optimiser, for each integer's logits over levels and the log step sizes.
        steps: The number of optimiser updates.
        batch_size: The rows in one update.
        groups: For each row, the subject that it belongs to. Each group then counts once.
        held_out: Declares that pretrained `params` never saw these rows. Without it, `params` that
            look trained are refused.
        choices: If the model, `key`, `dimensions`, `levels` or `only` was picked with these rows,
            how many candidates there were, such as `{"levels": 3}`. δ is divided among them. Tuning
            `surrogate`, `optimizer`, `steps` or `batch_size` does not need to be declared.
        progress: Whether a long run shows a bar.
    """
    ledger, steps = Ledger.of(delta, choices=choices), count("steps", steps)
    dimensions = None if dimensions is None else count("dimensions", dimensions)
    if count("levels", levels) < 3 or not levels % 2:
        raise ValueError(f"levels must be odd and at least 3, got {levels}")
    network = Network.of(apply_fn, params)
    start = chosen_weights(network, only)
    network, rows = network.for_rows(X, y, groups)
    require_fresh_start(network, rows, held_out=held_out)
    subspace = _subspace(start, dimensions, generator_for("subspace", key))
    values = np.arange(levels) - levels // 2
    # At first at most about n/250 numbers are expected to be nonzero, so that the bound is useful.
    slope = max(2, math.log(500 * sum(leaf.size for leaf in subspace.values()) / rows.n))
    column = jnp.asarray(-slope * abs(values)[:, None], jnp.float32)
    logits = {name: jnp.tile(column, leaf.size) for name, leaf in subspace.items()}

    def decoded(numbers: Weights, log_steps: Weights, *, is_final: bool = False) -> Weights:
        found = {}
        for name, (first, _, places, units) in subspace.items():
            log_step = _STEP_RATE * log_steps[name]  # it learns slowly, as it moves a whole array
            if is_final:  # the nearest of those that a message can name
                log_step = jnp.round(log_step * _PER_NAT).clip(-_STEPS // 2, _STEPS // 2 - 1)
                log_step /= _PER_NAT
            own = numbers[name].reshape(first.shape) if places is None else numbers[name][places]
            found[name] = first + jnp.exp(log_step) * units * own.astype(first.dtype)
        return found

    def objective(trained: Any, step: Array, batch: Any, key: Array) -> tuple[Array, Array]:
        (logits, log_steps), (x, labels, weights) = trained, batch
        refund = _REFUND * jax.nn.relu(1 - step / (0.8 * steps))
        numbers, length = _relaxed_message(logits, values, refund, key)
        scores = network.logits(decoded(numbers, log_steps), x)
        risk = weights @ (surrogate or soft_error)(scores, labels) / weights.sum()
        return bounds.seeger_objective(risk * (1 - 1e-5), length, rows.n, delta), step + 1

    logits, log_steps = minimize(
        objective,
        (logits, {name: jnp.zeros((), jnp.float32) for name in logits}),
        optimizer or adam(_RATE, steps),
        steps=steps,
        data=(*rows.data, rows.weights.astype(np.float32)),
        batch_size=batch_size,
        key=key_for("training", key),
        state=jnp.zeros((), jnp.int32),
        progress=progress,
    ).params
    symbols = {name: np.argmax(each, axis=0) for name, each in logits.items()}
    numbers = {name: jnp.asarray(values[each]) for name, each in symbols.items()}
    network = network.at(decoded(numbers, log_steps, is_final=True))
    (inputs, labels), is_grouped = rows.data, rows.groups is not None
    claim = Claim(
        n=rows.n,
        bound=bounds.occam if is_grouped else bounds.test_set,
        predictor=Predictor("deterministic"),
        quantity=error_rate("per group" * is_grouped),
        assumptions=(*rows.assumptions, _SETTLED, _MESSAGE),
        rounding=SUMS if is_grouped else EXACT,
    )
    mistakes = network.predict(inputs) != labels
    found = claim.certify_losses(mistakes, _length(symbols, levels), rows, ledger)
    certificate = beside_constant(found, labels, rows.weights)
    return CompressedModel(certificate=certificate, _classifier=network, _columns=network.columns)


def _relaxed_message(
    logits: Weights, values: np.ndarray, refund: Array, key: Array
) -> tuple[Weights, Array]:
    """Sample differentiable stand-ins for the quantised weights, and estimate their code length.

    Each is Gaussian, with the mean and variance of its softmax over `values`. Returns the samples,
    and the code length of the expected counts less `refund` × the softmaxes' entropy, at least 0.
    """
    numbers, length = {}, jnp.zeros((), jnp.float32)
    for (name, each), own in zip(logits.items(), jax.random.split(key, len(logits)), strict=True):
        logs = jax.nn.log_softmax(each, axis=0)
        chances = jnp.exp(logs)
        mean = jnp.sum(chances * values[:, None], axis=0)
        variance = jnp.sum(chances * (values[:, None] - mean) ** 2, axis=0)
        numbers[name] = mean + jnp.sqrt(variance + 1e-6) * jax.random.normal(own, mean.shape)
        length += code_length(chances.sum(axis=1)) + refund * jnp.sum(chances * logs)
    return numbers, jax.nn.relu(length)


def _length(symbols: Mapping[str, np.ndarray], levels: int) -> float:
    """The quantised network's code length in nats, raised to cover cancellation error in ln Γ."""
    counts = np.array([np.bincount(each, minlength=levels) for each in symbols.values()], float)
    with float64():
        length = float(code_length(counts).sum())
    return length + len(counts) * math.log(_STEPS) + 1e-11 * (counts.sum() + counts.size)


def code_length(counts: ArrayLike) -> Array:
    """The code length in nats of a list of symbols, from how often each symbol occurs in it.

    It is −ln of the list's probability when the symbols' frequencies are drawn from a Dirichlet
    with all concentrations ½. So exp(−length) totals 1 over the lists of one size, and the length
    serves as the `kl` of `bounds.occam` and `bounds.test_set`. It is differentiable in the counts.

    Args:
        counts: Along the last axis, the count or the expected count of every possible symbol.

    Example:
        >>> print(f"{code_length([50, 200, 500, 200, 50]):.1f}")
        1302.6
    """
    (counts,), valid = check_arguments(counts=(counts, NON_NEGATIVE))
    if not counts.ndim or not counts.shape[-1]:
        raise ValueError(f"counts must hold one count for each symbol, got shape {counts.shape}")
    prior = counts.shape[-1] / 2
    each = gammaln(counts + 0.5) - math.lgamma(0.5)
    length = gammaln(counts.sum(axis=-1) + prior) - math.lgamma(prior) - each.sum(axis=-1)
    return poison(length, jnp.broadcast_to(valid, counts.shape).all(axis=-1))


class _Leaf(NamedTuple):
    """How one weight array is decoded: start + step × units × (`size` integers)[places]."""

    start: Array
    size: int
    places: np.ndarray | None
    units: np.ndarray


def _subspace(start: Weights, dimensions: int | None, rng: np.random.Generator) -> dict[str, _Leaf]:
    """Draw the map from a message to weights around `start`, by default with a number for each."""
    sizes, leaves = _shared_out([leaf.size for leaf in start.values()], dimensions), {}
    for (name, leaf), size in zip(start.items(), sizes, strict=True):
        places, signs = None, np.ones(())
        if size < leaf.size:
            places = rng.permutation(np.arange(leaf.size) % size).reshape(leaf.shape)
            signs = rng.choice([-1.0, 1.0], leaf.shape)
        leaves[name] = _Leaf(leaf, size, places, (signs * typical_size([leaf])).astype(leaf.dtype))
    return leaves


def _shared_out(sizes: list[int], dimensions: int | None) -> list[int]:
    """Divide the dimensions among the leaves, in proportion to the square roots of their sizes."""
    shares, left = list(sizes), dimensions or sum(sizes)
    order = np.argsort(sizes, kind="stable")
    for rank, k in enumerate(order):
        fair = left * math.sqrt(sizes[k]) / (sum(math.sqrt(sizes[j]) for j in order[rank:]) or 1)
        shares[k] = min(sizes[k], max(1, round(fair)))
        left -= shares[k]
    return shares
