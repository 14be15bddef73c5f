"""Training a network whose weights take a short message, by minimising the bound on that message.

Each number of the message starts as a distribution over the levels. Its entropy is refunded at
first, which makes the objective a PAC-Bayes bound. As the refund is withdrawn, the objective
becomes the bound of one message, and each distribution settles on one level.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.arrays import generator_for, key_for
from pbjax._numerics.checks import count
from pbjax._numerics.precision import float64
from pbjax._rows import Counted
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._baseline import beside_constant
from pbjax.certificates._claim import EXACT, SUMS, Claim, Evidence
from pbjax.models._sample import Sample
from pbjax.models.compression._result import CompressedModel, FixedNetwork
from pbjax.models.compression._subspace import STEPS, Subspace, code_length, listed_step
from pbjax.models.neural._choice import chosen_weights
from pbjax.models.neural._descent import Optimizer
from pbjax.models.neural._naming import Weights
from pbjax.models.neural._network import Apply, Network
from pbjax.models.neural._rows import checked_rows
from pbjax.models.neural._scoring import Surrogate, soft_error
from pbjax.models.neural._split import shuffled
from pbjax.models.neural._start import require_fresh_start, require_rows_outside
from pbjax.optimize import minimize
from pbjax.predictors import Predictor
from pbjax.problems._training import BATCH_SIZE, adam

_RATE, _STEP_RATE = 0.1, 0.1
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
    optimizer: Optimizer = None,
    steps: int = 5000,
    batch_size: int = BATCH_SIZE,
    groups: Any = None,
    held_out: bool = False,
    choices: Mapping[str, int] | None = None,
    progress: bool = True,
) -> CompressedModel:
    """Train one deterministic network on all rows, and certify it by the length of its message.

    Args:
        apply_fn: `apply_fn(params, x)` gives a batch's scores, rows × classes.
        params: Any pytree that never saw X: a fresh initialisation, or one trained on other data.
        X: An array or a table of rows, or a tuple or dictionary of those.
        y: The classes, numbered from 0.
        key: The source of the subspace and the batches.
        delta: The probability of failure.
        dimensions: About how many numbers the message has. By default each weight has its own.
        levels: How many values each number can take. It is odd, so that 0 is in the middle.
        only: The leaves that are trained, as in `train_and_certify`.
        surrogate: `surrogate(scores, labels)` gives training a loss in [0, 1] for each row.
        optimizer: An optax optimiser, which sees the levels' logits and the steps' logarithms.
        steps: Its number of updates.
        batch_size: The rows in one update.
        groups: For each row, the subject that it belongs to. Each group then counts once.
        held_out: Vouches that trained `params` never saw these rows. Without it they are refused.
        choices: The lists from which the model, `key`, `dimensions`, `levels` or `only` were picked
            with these rows. The settings of training are free.
        progress: Whether a long run shows a bar.
    """
    ledger, steps = Ledger.of(delta, choices=choices), count("steps", steps)
    dimensions = None if dimensions is None else count("dimensions", dimensions)
    if count("levels", levels) < 3 or not levels % 2:
        raise ValueError(f"levels must be odd and at least 3, got {levels}")
    network = Network.of(apply_fn, params)
    start = chosen_weights(network, only)
    sample = shuffled(checked_rows(network, start, X, y, groups), key)
    require_rows_outside(network, sample.rows, sample.inputs, sample.labels)
    if not held_out:
        require_fresh_start(network, sample.inputs, sample.labels)
    subspace = Subspace.around(start, dimensions, generator_for("subspace", key))
    values = np.arange(levels) - levels // 2

    def objective(trained: Any, step: Array, batch: Any, key: Array) -> tuple[Array, Array]:
        (logits, log_steps), (x, labels, weights) = trained, batch
        refund = _REFUND * jax.nn.relu(1 - step / (0.8 * steps))
        numbers, length = _relaxed_message(logits, values, refund, key)
        scores = network.logits(subspace.weights(numbers, _slowed(log_steps)), x)
        risk = weights @ (surrogate or soft_error)(scores, labels) / weights.sum()
        return bounds.seeger_objective(risk * (1 - 1e-5), length, sample.n, delta), step + 1

    logits, log_steps = minimize(
        objective,
        _first_message(subspace, values, sample.n),
        optimizer or adam(_RATE, steps),
        steps=steps,
        data=(sample.inputs.tree, sample.labels, sample.weights.astype(np.float32)),
        batch_size=batch_size,
        key=key_for("training", key),
        state=jnp.zeros((), jnp.int32),
        progress=progress,
    ).params
    symbols = {name: np.argmax(each, axis=0) for name, each in logits.items()}
    numbers = {name: jnp.asarray(values[each]) for name, each in symbols.items()}
    weights = subspace.weights(numbers, jax.tree.map(listed_step, _slowed(log_steps)))
    classifier = FixedNetwork.of(network.at(weights), sample.inputs)
    certificate = _certify(classifier, _length(symbols, levels), sample, ledger)
    certificate = beside_constant(certificate, sample.labels, sample.weights)
    return CompressedModel(
        certificate=certificate, _classifier=classifier, _columns=sample.inputs.columns
    )


def _first_message(subspace: Subspace, values: np.ndarray, n: int) -> tuple[Weights, Weights]:
    """Levels × dimensions of logits that favour 0, and the logarithm of each leaf's step.

    About one number for each 250 examples starts away from 0, which a bound can afford.
    """
    slope = max(2, math.log(500 * sum(leaf.size for leaf in subspace.leaves.values()) / n))
    column = jnp.asarray(-slope * abs(values)[:, None], jnp.float32)
    logits = {name: jnp.tile(column, leaf.size) for name, leaf in subspace.leaves.items()}
    return logits, {name: jnp.zeros((), jnp.float32) for name in logits}


def _slowed(log_steps: Weights) -> Weights:
    """A step moves every weight of its leaf, so it learns more slowly than one logit."""
    return {name: _STEP_RATE * each for name, each in log_steps.items()}


def _relaxed_message(
    logits: Weights, values: np.ndarray, refund: Array, key: Array
) -> tuple[Weights, Array]:
    """Normal numbers with the levels' mean and variance, and the length less refunded entropy."""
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
    """Of the whole message, raised past the rounding of ln Γ, whose values nearly cancel."""
    counts = np.array([np.bincount(each, minlength=levels) for each in symbols.values()], float)
    with float64():
        length = float(code_length(counts).sum())
    return length + len(counts) * math.log(STEPS) + 1e-11 * (counts.sum() + counts.size)


def _certify(
    classifier: FixedNetwork, length: float, sample: Sample, ledger: Ledger
) -> Certificate:
    mistakes = classifier.predict(sample.inputs.tree) != sample.labels
    claim = Claim(
        n=sample.n,
        bound=bounds.occam if sample.grouped else bounds.test_set,
        predictor=Predictor("deterministic"),
        quantity=sample.quantity,
        assumptions=(*sample.rows.assumptions, _SETTLED, _MESSAGE),
        rounding=SUMS if sample.grouped else EXACT,
    )

    def certify(counted: Counted) -> Certificate:
        return claim.but(n=counted.n).certify(Evidence(counted.mean(mistakes), length), ledger)

    return sample.rows.certified(certify)
