"""A problem's training objective, its minibatches, and default optimisers that need no tuning."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.programs import has_gradient, is_staging
from pbjax._numerics import trees
from pbjax._numerics.arrays import key_for
from pbjax._numerics.checks import FINITE_NON_NEGATIVE, count, is_traced, require
from pbjax._numerics.sharing import among, by_rows
from pbjax._rows import Rows
from pbjax.certificates._calling import statistic_names
from pbjax.certificates._claim import Claim, Evidence
from pbjax.certificates._theorems import OF_LOSSES, Bound
from pbjax.optimize import Fit, minimize
from pbjax.optimize._objective import Numbers
from pbjax.posteriors import FullGaussian, Gaussian, Laplace, LowRankGaussian, RandomCoordinates
from pbjax.problems._base import Devices, ProblemBase, to_train_on
from pbjax.problems._draws import (
    filled_up,
    for_gathering,
    integers_from,
    map_batches,
    one_of_each,
    take,
)
from pbjax.problems._losses import (
    Losses,
    is_unlimited,
    least_shortfall,
    shortfall,
    squared_shortfall,
)
from pbjax.problems._pilot import picks_stakes

STEPS, BATCH_SIZE = 1000, 250
RATE = 3e-2  # Adam's highest learning rate for a posterior, in units of the prior's scale
_WITH_SCALES = (FullGaussian, Gaussian, Laplace, LowRankGaussian)
_BELOW_ONE = 1 - 1e-5  # the kl objective is infinite at a risk of 1
_ROOM = 0.1  # between the risk and 1, below which a surrogate's excess weighs more

# From a point of a training run to its problem, its posterior, and nats that add to the KL.
At = Callable[[Any], tuple["Training", Any, Any]]


class Training(ProblemBase):
    """The methods of `Problem` that train."""

    _aim: Mapping[str, Any] | None = None  # what a training run changes of the claim

    def batch(self, key: Array, size: int = BATCH_SIZE) -> Any:
        """Sample a minibatch for `objective`, in which every example is equally likely.

        `objective` may be given the same key.
        """
        examples, rows = jax.random.split(key_for("batch", key))
        picked = jax.random.randint(examples, (count("size", size),), 0, self.n)
        return take(self._rows.data, one_of_each(self._rows, picked, integers_from(rows)))

    def objective(
        self, posterior: Any, key: Array | None = None, batch: Any = None, *, weights: Any = None
    ) -> Array:
        """Compute the training objective. It is pure, for `jax.grad` in a loop of your own.

        For the default bound it is −ln(1 − bound), with the surrogate's range mapped to [0, 1] and
        the predictor's factor included. That has the bound's minimisers, and keeps its gradient
        where the bound is vacuous.

        Args:
            posterior: A pytree with `sample` and `kl`.
            key: The source of the draws. An exact problem needs none.
            batch: Some rows of the data. By default all are used, a bounded number at a time.
            weights: What each of those rows counts for in the mean, relative to the others.
        """
        data = self._rows.data if batch is None else batch
        shares: Any = self._rows.weights if batch is None else None
        if weights is not None:
            rows = len(jax.tree.leaves(data)[0])
            if np.shape(weights := trees.with_arrays(weights)) != (rows,):
                raise ValueError(
                    f"weights needs a number for each of {rows} rows, got shape {np.shape(weights)}"
                )
            shares = jnp.asarray(weights) * (1 if shares is None else shares)
            shares /= shares.sum()
        return self._objective(posterior, self._needed(key), data, shares, batch is not None)[0]

    def train(
        self,
        posterior: Any,
        optimizer: optax.GradientTransformation | None = None,
        *,
        key: Array | None = None,
        steps: int = STEPS,
        tol: float | None = None,
        batch_size: int | None = None,
        weights: Any = None,
        most_rows: int | None = None,
        coordinates: Callable[[Any], Any] | None = None,
        bound: str | Bound | None = None,
        n: int | None = None,
        devices: Devices = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> Fit:
        """Minimise `objective` with `minimize`. It works under `jit` and `vmap`.

        Args:
            posterior: The start. The prior is a good one, if it has the fields that should train.
            optimizer: Any optax optimiser. The default is Adam, with a learning rate that warms up
                to 0.03 and decays, and that moves a mean in units of the prior's scale. For an
                exact problem without batches it is L-BFGS, in the same units.
            key: The source of the draws and the batches. `certify` may be given the same one.
            steps: The most updates to make.
            tol: The tolerance of `minimize`, for an exact problem without batches.
            batch_size: The examples in one update: by default 250, or all for an exact problem.
            weights: What each row counts for in training, relative to the others. A certificate
                always counts them equally.
            most_rows: Train on at most this many rows, picked at random. The bound keeps its n.
            coordinates: Maps a pytree of well-scaled variables to a posterior. The start is then
                such a pytree, and the optimiser moves that.
            bound: The inequality to minimise, if not the one that certifies. A function of your
                own may also take the batch's `variance`, `second_moment` or `excess`.
            n: The sample size in the bound that is minimised, if not the problem's.
            devices: "cpu", "gpu" or a list of JAX devices, which share the rows of each step. By
                default one does. With devices of several processes, each makes the same call.
            checkpoint: A file from which the same call resumes.
            progress: Whether a long run shows a bar.

        Returns:
            A `Fit`, whose `params` is the posterior. Its `traces` has the surrogate's "risk" and
            the "kl" at each step.
        """
        start, restored = posterior, coordinates or (lambda point: point)
        self._require_trainable(restored(start), start)
        if optimizer is None and coordinates is None:
            if batch_size is not None or self._loss.is_sampled:
                optimizer = default_optimizer(posterior, self.prior, count("steps", steps))
            else:
                start, restored = in_prior_units(posterior, self.prior)
        fit = self._train(
            lambda point: (self, restored(point), None),
            start,
            optimizer=optimizer,
            key=key,
            steps=steps,
            tol=tol,
            batch_size=batch_size,
            weights=weights,
            most_rows=most_rows,
            bound=bound,
            n=n,
            devices=devices,
            checkpoint=checkpoint,
            progress=progress,
        )
        return dataclasses.replace(fit, params=restored(fit.params))

    def _train(
        self,
        at: At,
        start: Any,
        *,
        optimizer: optax.GradientTransformation | None = None,
        key: Array | None = None,
        steps: int = STEPS,
        batch_size: int | None = None,
        weights: Any = None,
        most_rows: int | None = None,
        bound: str | Bound | None = None,
        n: int | None = None,
        devices: Devices = None,
        **options: Any,
    ) -> Fit:
        """Minimise the objective over variables that `at` maps to a problem and a posterior."""
        key, options["steps"] = self._needed(key), count("steps", steps)
        is_inner = is_staging() or is_traced(
            (start, self.prior, self._rows.data, self._traced_delta)
        )
        if devices is not None and is_inner:
            raise TypeError("devices is for training outside jit and vmap: sweep takes its own")

        aim: dict[str, Any] = {} if bound is None else {"bound": to_train_on(bound)}
        aim |= {} if n is None else {"n": n if is_traced(n) else count("n", n)}

        def aimed_at(point: Any) -> tuple["Training", Any, Any]:
            problem, posterior, nats = at(point)
            (problem := copy.copy(problem))._aim = aim
            return problem, posterior, nats

        def every_row(given: Rows) -> tuple[Any, Any]:
            rows, shares = weighted_rows(given, weights, most_rows)
            return (rows.data, shares) if is_inner else filled_up(rows.data, shares)

        def on_all(point: Any) -> tuple[Array, Any]:
            problem, posterior, nats = aimed_at(point)
            data = own_rows if problem._rows is self._rows else every_row(problem._rows)
            return problem._objective(posterior, None, *data, False, nats)

        @functools.lru_cache(1)
        def gathering(given: Rows) -> tuple[Rows, Any]:
            rows, shares = weighted_rows(given, weights, most_rows)
            return for_gathering(rows), None if weights is None else shares / rows.weights

        def on_batch(point: Any, examples: Array, key: Array) -> tuple[Array, Any]:
            problem, posterior, nats = aimed_at(point)
            rows, shares = gathering(problem._rows)
            if rows.groups is not None:
                picks, key = jax.random.split(key)
                examples = one_of_each(rows, examples, integers_from(picks))
            if shares is not None:
                shares = (picked := take(shares, examples)) / (picked.sum() + 1e-30)
            batch = by_rows(take(rows.data, examples))
            return problem._objective(posterior, key, batch, shares, True, nats)

        with among(devices):
            if batch_size is None and not self._loss.is_sampled:
                own_rows = every_row(self._rows)  # processes compare their rows before tracing
                return minimize(on_all, start, optimizer, has_aux=True, **options)
            options["batch_size"] = count(
                "batch_size", BATCH_SIZE if batch_size is None else batch_size
            )
            # A small sample is repeated, since more draws still cut the gradient's noise.
            rows, key = gathering(self._rows)[0], jax.random.key(0) if key is None else key
            options["data"] = Numbers(rows.n, self._loss.is_sampled, (self._rows.data, key))
            options["key"] = key_for("training", key)
            optimizer = optimizer or default_optimizer(None, None, steps)
            return minimize(on_batch, start, optimizer, has_aux=True, **options)

    def _objective(
        self, posterior: Any, key: Any, data: Any, shares: Any, is_batch: bool, nats: Any = None
    ) -> tuple[Array, dict[str, Array]]:
        """Compute the objective on a batch or on all rows, with the risk and the KL to log."""

        def of_part(rows: Any, number: Array) -> Any:
            own: Any = None if key is None else jax.random.fold_in(key, number)
            return self._loss.for_training(posterior, rows, own)

        if is_batch:
            losses = self._loss.for_training(posterior, jax.tree.map(jnp.asarray, data), key)
        else:
            losses = map_batches(data, of_part, self._loss.rows_at_once)
        kl = self.divergence(posterior, self.prior)
        shares = np.array(1 / len(losses.first)) if shares is None else shares
        shares, charged = jnp.asarray(shares, losses.first.dtype), kl if nats is None else kl + nats
        value = bound_on(losses, shares, charged, *self._goal(posterior))
        return value, {"risk": jnp.sum(shares * losses.first), "kl": kl}

    def _goal(self, posterior: Any) -> tuple[Claim, Any]:
        """Return the `Claim` whose bound a training run minimises, and the δ to use in it.

        If rows may be duplicates, n counts only the deduplicated rows, since that bound is nearly
        always the looser of the two.
        """
        claim, n, ledger = self._claim, self.n, self.ledger
        if self._may_count_copies:
            n = max(1, int(np.sum(np.asarray(self._rows.is_original))))
        delta = max(1e-30, self._paying(ledger, None).delta())  # within float32
        if self._traced_delta is not None:
            delta = self._traced_delta * (delta / ledger.total)
        predictor = claim.predictor.for_training(posterior)
        return claim.but(**{"n": n, "predictor": predictor, **(self._aim or {})}), delta

    def _require_trainable(self, posterior: Any, variables: Any) -> None:
        """Raise if the loss has no gradient, with which a run would only shrink the KL."""
        self._trusted(posterior)
        floating, rebuilt = trees.partition(variables)
        if not floating:
            raise TypeError(
                f"the {type(variables).__name__} holds no floating-point leaf to train: a "
                "posterior of your own must be a pytree, such as a NamedTuple, and an Adapter "
                "needs build="
            )

        def losses(leaves: list[Array]) -> Array:
            point = rebuilt(dict(zip(floating, leaves, strict=True)))
            rows = jax.tree.map(
                jnp.asarray, take(self._rows.data, np.arange(min(2, len(self._rows))))
            )
            return self._loss.for_training(point, rows, jax.random.key(0)).first

        if variables is posterior and not has_gradient(losses, [*floating.values()]):
            raise ValueError(
                "the loss has no gradient with respect to the posterior, as a 0/1 loss has none: "
                "give the problem a smooth surrogate"
            )


def bound_on(losses: Losses, weights: Any, kl: Array, claim: Claim, delta: Any) -> Array:
    """Compute the claim's training objective from per-row losses, their weights and the KL.

    Where a surrogate loss exceeds the loss's range, the excess is added outside the bound, so the
    worst rows keep a gradient. Near a risk of 1 the KL's weight in the objective grows as 1/(1 −
    risk). The excess is weighted likewise, or the KL would hold the posterior at the prior.
    """
    if picks_stakes(claim) and "lam" not in claim.options:  # the best stake for two moments
        claim = claim.but(bound=bounds.kl_variance)
    if is_unlimited(claim):
        return claim.objective(Evidence(jnp.sum(weights * losses.first), kl), delta)
    unclipped, least = shortfall(losses.first, claim), least_shortfall(claim)
    # Not `clip`, which would halve the gradient of a loss that lies at an end.
    clipped = _BELOW_ONE * jnp.where(unclipped < least, 0, jnp.where(unclipped > 1, 1, unclipped))
    mean = jnp.sum(weights * clipped)
    square = jnp.sum(weights * squared_shortfall(losses, claim))
    statistics = {}
    for name in statistic_names(claim.bound):
        own = claim.theorem.statistics
        statistic = own[name] if claim.theorem.one_limit else OF_LOSSES.get(name) or own[name]
        if statistic.of_moments:
            statistics[name] = statistic.of_moments(mean, square, claim.n)
        elif statistic.term:
            terms = statistic.term(clipped, clipped, claim.options)
            statistics[name] = jnp.sum(weights * terms)
    evidence = Evidence(mean if claim.side == "upper" else 1 - mean, kl, statistics)
    # Not `relu`, whose own rule for the derivative would make every run trace its gradient afresh.
    excess = jnp.sum(weights * jnp.where(unclipped <= 1, 0, unclipped - 1))
    room = jnp.sum(weights * (1 - clipped))
    return claim.objective(evidence, delta) + excess * _ROOM / jnp.minimum(room, _ROOM)


def weighted_rows(rows: Rows, weights: Any, most_rows: int | None) -> tuple[Rows, np.ndarray]:
    """The rows to train on, at most `most_rows` at random, and each one's share of the mean."""
    if weights is None and (most_rows is None or count("most_rows", most_rows) >= len(rows)):
        return rows, rows.weights
    shares = rows.weights
    if weights is not None:
        require("weights", weights, FINITE_NON_NEGATIVE)
        if np.shape(weights) != shares.shape or not np.any(weights):
            raise ValueError(
                f"weights needs a number for each of the {len(rows):,} rows, and not only zeros; "
                f"got shape {np.shape(weights)}"
            )
        shares = shares * np.asarray(weights, np.float64)
    if most_rows is not None and count("most_rows", most_rows) < len(rows):
        kept = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(shares))[:most_rows])
        rows, shares = rows.take(kept), shares[kept]
    return rows, shares / shares.sum()


def adam(rate: float, steps: int, **options: float) -> optax.GradientTransformationExtraArgs:
    """Adam with a learning rate that warms up to `rate`, and then decays to 0."""
    schedule = optax.warmup_cosine_decay_schedule(
        rate / 10, rate, max(1, steps // 20), max(2, steps)
    )
    return optax.with_extra_args_support(optax.adam(schedule, **options))


def default_optimizer(posterior: Any, prior: Any, steps: int) -> optax.GradientTransformation:
    """Adam that moves a mean in units of the prior's scale, so one learning rate suits any."""
    # The gradient is huge where the risk is near 1, and Adam would crawl for long after meeting it.
    steady = optax.chain(optax.clip_by_global_norm(1.0), adam(RATE, steps, b2=0.99))
    if not isinstance(posterior, _WITH_SCALES):
        return steady
    log_units = _log_units(posterior, prior)

    def in_units(updates: Any, _: Any) -> Any:
        leaves, structure = jax.tree.flatten(updates.mean)
        if len(leaves) != len(log_units):
            raise ValueError("the posterior's mean holds an integer, which cannot train: write 0.0")
        moves = [(x * jnp.exp(s)).astype(x.dtype) for x, s in zip(leaves, log_units, strict=True)]
        return dataclasses.replace(updates, mean=jax.tree.unflatten(structure, moves))

    return optax.chain(optax.stateless(in_units), steady, optax.stateless(in_units))


def in_prior_units(posterior: Any, prior: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Reparameterise a posterior's mean in units of the prior's scale, for the optimiser.

    Return the initial variables, and a function from variables to a posterior. Without this, a
    prior whose scales span a few powers of ten stalls L-BFGS.
    """
    if not isinstance(posterior, _WITH_SCALES):
        return posterior, lambda point: point
    coordinates = RandomCoordinates(posterior.mean)
    centres, log_units = coordinates.read(posterior.mean, "mean"), _log_units(posterior, prior)

    def restored(point: Any) -> Any:
        moves = zip(centres, log_units, point[0], strict=True)
        mean = [centre + (move * jnp.exp(s)).astype(move.dtype) for centre, s, move in moves]
        return dataclasses.replace(point[1], mean=coordinates.tree(mean))

    return ([*map(jnp.zeros_like, centres)], dataclasses.replace(posterior, mean=None)), restored


def _log_units(posterior: Any, prior: Any) -> list[Array]:
    """The prior's log scale for each array of the mean, or the posterior's if it has none."""
    log_scale = (prior if isinstance(prior, _WITH_SCALES) else posterior).log_scale
    return RandomCoordinates(posterior.mean).read(log_scale, "log_scale")
