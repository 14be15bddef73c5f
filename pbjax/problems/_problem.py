"""`Problem`: the objective, the training and the certificate of any posterior."""

import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.compilation import compile_for
from pbjax._jaxpr.programs import has_slope
from pbjax._jaxpr.tags import is_staging
from pbjax._numerics import trees
from pbjax._numerics.arrays import key_for, one_key, past_rounding
from pbjax._numerics.checks import KL, OPEN_UNIT, count, is_traced, scalar
from pbjax._numerics.precision import float64
from pbjax._numerics.sharing import among, by_rows
from pbjax._rows import Rows
from pbjax._rows.leaks import require_unseen
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._calling import as_function
from pbjax.certificates._certify import loosest, outward_corners
from pbjax.certificates._claim import (
    EXACT,
    PRODUCTS,
    Claim,
    Evidence,
    Measurement,
    Quantity,
    Rounding,
    Side,
    tightest,
)
from pbjax.certificates._ledger import MC_FRACTION, MONTE_CARLO
from pbjax.certificates._theorems import Bound
from pbjax.optimize import Fit, minimize
from pbjax.optimize._stream import Numbers
from pbjax.posteriors._protocol import assumptions_of_trust, divergence
from pbjax.predictors import Predictor
from pbjax.problems import _hypotheses, _wording
from pbjax.problems._batches import (
    filled_up,
    for_gathering,
    integers_from,
    map_batches,
    one_of_each,
    require_pairs_of_blocks,
    take,
)
from pbjax.problems._certified import Certified
from pbjax.problems._draws import DRAWS
from pbjax.problems._losses import (
    ROWS_AT_ONCE,
    DrawnLoss,
    ExpectedLoss,
    Loss,
    to_float64,
)
from pbjax.problems._tails import Tail
from pbjax.problems._training import (
    BATCH_SIZE,
    STEPS,
    bound_on,
    default_optimizer,
    in_prior_units,
    weighted_rows,
)

Devices = str | Sequence[Any] | None

# From a point of a training run to its problem, its posterior, and nats that add to the KL.
_At = Callable[[Any], tuple["Problem", Any, Any]]
_ANY_DELTA = 0.5  # that of the ledger where δ is traced, and only its charges are read


class Problem:
    """A bounded loss, rows and a prior. Any posterior trains on it, and is certified by it.

    A posterior is anything with `sample(key)` and `kl(prior)`. By default its certificate is about
    the Gibbs predictor, which draws a new hypothesis for each row that it meets.

    Args:
        loss: `loss(h, row)` scores one hypothesis on one row. It is a JAX function.
        data: A pytree of arrays with one entry for each row, or a `Rows`, such as a part of a
            split. A row is the same tree of entries.
        prior: What the posterior's `kl` takes, or a `Mixture` of such. Neither it nor the loss may
            depend on `data`.
        predictor: What is certified, from `pbjax.predictors`. By default it is `gibbs()`.
        predict: `predict(h, x)` is one hypothesis's prediction for one input, as a JAX function.
            The result of `fit` applies it. The loss must be that of this prediction.
        delta: The total probability of failure, or a `Ledger` that has paid for earlier choices.
        loss_range: The lowest and highest loss of any hypothesis on any row, seen or not.
        surrogate: A smooth stand-in for the loss, on the same scale. It trains and never certifies.
        bound: An inequality on the mean loss, from `pbjax.bounds` or your own. The statistics of
            `empirical_bernstein`, `unexpected_bernstein` and `split_kl` are measured for you.
            Of a list, which is charged, the first trains and the tightest certifies.
        side: "lower" reads the loss as a reward, which is maximised and bounded from below.
        quantity: The name of what is bounded, such as "cost" or "error rate", or a `Quantity`.
        units: Its units, such as "seconds".
        groups: For each row, the subject that it belongs to. Each group then counts once. For
            `beta_mixing`, a group is a pair of neighbouring blocks. "independent" vouches that no
            row is a copy of another, as in `Rows`.
        choices: The lists from which the prior or anything else here was picked with these rows,
            by name and length.
        assumptions: Sentences on what else your model needs to be true. The certificate lists them.
        mc_fraction: The part of `delta` that pays for estimating the risk by sampling.

    Attributes:
        prior: As given.
        ledger: The account of δ, before any share goes to sampling.

    Example:
        >>> from pbjax.posteriors import Gaussian
        >>> points = np.random.default_rng(0).normal(2, 0.3, size=1000)
        >>> problem = Problem(lambda h, x: jnp.tanh(h - x) ** 2, points, Gaussian(0.0))
        >>> found = problem.fit(problem.prior, key=jax.random.key(0))
        >>> print(f"{found.certificate.bound:.2f}")
        0.12
    """

    def __init__(
        self,
        loss: Loss | DrawnLoss,
        data: Any,
        prior: Any,
        *,
        predictor: Predictor | None = None,
        predict: Loss | None = None,
        delta: float | Ledger = 0.05,
        loss_range: tuple[float, float] = (0, 1),
        surrogate: Loss | None = None,
        bound: str | Bound | Sequence[str | Bound] = bounds.seeger,
        side: Side | None = None,
        quantity: str | Quantity | None = None,
        units: str | None = None,
        groups: Any = None,
        choices: Mapping[str, int] | None = None,
        assumptions: Sequence[str] = (),
        mc_fraction: float = MC_FRACTION,
    ) -> None:
        if not isinstance(loss, DrawnLoss | ExpectedLoss):
            _require_functions(loss=loss, surrogate=surrogate, predict=predict)
            loss = DrawnLoss(loss, surrogate=surrogate)
        if isinstance(data, Rows) and groups is not None:
            raise ValueError("data is a Rows, which holds its groups: give groups= to pbjax.Rows")
        self._rows = data if isinstance(data, Rows) else Rows(data, groups=groups)
        self._loss: DrawnLoss | ExpectedLoss = loss
        self.prior, self._predict = prior, predict
        self._rounding: Rounding | None = None
        self._aim: Mapping[str, Any] = {}  # what a training run changes of the claim
        self._mc_fraction = scalar("mc_fraction", mc_fraction, OPEN_UNIT)
        listed = bound if isinstance(bound, list | tuple) and bound else [bound]
        words = side, quantity, units, loss_range, assumptions
        self._claims = [
            _wording.claim_of(self._checked(each), self.n, predictor, *words) for each in listed
        ]
        self._traced_delta = delta if is_traced(delta) else None
        ledger = Ledger.of(_ANY_DELTA if is_traced(delta) else delta, choices=choices)
        self.ledger = ledger.charging({"bound": len(listed)})
        uses = self._claim.predictor.uses
        if uses == "one draw" and not loss.is_sampled:
            raise ValueError(
                "one_draw needs the loss of one hypothesis: use Problem, and not an exact one"
            )
        if uses == "mean" and self._claim.predictor.bound and loss.is_sampled:
            raise ValueError("the theorem of this predictor needs exact losses: use Problem.exact")

    @staticmethod
    def exact(
        losses: Loss,
        data: Any,
        prior: Any,
        *,
        surrogate: Loss | None = None,
        squares: Loss | None = None,
        rounding: Rounding | None = None,
        rows_at_once: int = ROWS_AT_ONCE,
        **options: Any,
    ) -> "Problem":
        """A problem whose expected losses are in closed form. It draws nothing, and needs no key.

        Args:
            losses: `losses(posterior, rows)` gives each row's mean loss over the posterior, for
                any batch of rows.
            surrogate: A stand-in for `losses` in training, which is called in the same way.
            squares: The same for the squared loss. `empirical_bernstein` and
                `unexpected_bernstein` need it.
            rounding: How far float64 can move the losses, if that is more than 10⁻⁹ of their size.
            rows_at_once: The most rows in one call of `losses`. More are faster, and take memory.
            **options: Those of `Problem`.
        """
        _require_functions(
            losses=losses, surrogate=surrogate, squares=squares, predict=options.get("predict")
        )
        loss: Any = ExpectedLoss(losses, surrogate, squares, count("rows_at_once", rows_at_once))
        problem = Problem(loss, data, prior, **options)
        problem._rounding = rounding
        for claim in problem._claims:
            loss.require_statistics(claim)
        return problem

    @staticmethod
    def from_statistics(
        measure: Callable[..., Evidence],
        prior: Any,
        *,
        n: Any,
        surrogate: Callable[..., Evidence] | None = None,
        rounding: Rounding = PRODUCTS,
        **options: Any,
    ) -> "Problem":
        """A problem whose figures are no mean over rows, such as the risk of pairs of voters.

        It takes any bound of `pbjax.bounds`, and trains by L-BFGS.

        Args:
            measure: `measure(posterior)` gives the `Evidence` for the loss mapped to [0, 1]. Its
                `kl` is added to `posterior.kl(prior)`. If the posterior has no such method, the
                evidence must hold the whole KL.
            n: The number of independent examples, or the `Rows` themselves. Then the call is
                `measure(posterior, rows)`, with all of them or, if some may be copies, the others.
            surrogate: A differentiable stand-in for `measure` in training.
            rounding: How far float64 can move the evidence.
            **options: Those of `Problem`.

        Example:
            >>> from pbjax.posteriors import Categorical
            >>> risks = np.array([0.1, 0.12, 0.4])  # of three models on 1,000 rows
            >>> def measure(posterior):
            ...     return Evidence(posterior.weights @ risks)
            >>> problem = Problem.from_statistics(measure, Categorical.uniform(3), n=1000)
            >>> print(f"{problem.fit(problem.prior).certificate.bound:.2f}")
            0.14
        """
        return _Measured(measure, surrogate, n, prior, rounding, options)

    @property
    def n(self) -> int:
        """The number of independent examples, which are the groups or else the rows."""
        return self._rows.n

    def with_ledger(self, ledger: Ledger) -> Self:
        """This problem with another account of δ, such as `problem.ledger.charging(lists)`."""
        problem = copy.copy(self)
        problem.ledger = ledger
        return problem

    def batch(self, key: Array, size: int = BATCH_SIZE) -> Any:
        """Rows for `objective`, drawn at random so that every example counts the same.

        `objective` may be given the same key.
        """
        examples, rows = jax.random.split(key_for("batch", key))
        picked = jax.random.randint(examples, (count("size", size),), 0, self.n)
        return take(self._rows.data, one_of_each(self._rows, picked, integers_from(rows)))

    def objective(
        self, posterior: Any, key: Array | None = None, batch: Any = None, *, weights: Any = None
    ) -> Array:
        """The number to minimise. It is a pure function, for `jax.grad` in a loop of your own.

        For the default bound it is −ln(1 − bound), with the surrogate's range mapped to [0, 1] and
        the predictor's factor included. That has the bound's minimisers, and keeps its gradient
        where the bound is vacuous.

        Args:
            posterior: A pytree with `sample` and `kl`.
            key: The source of the draws. An exact problem needs none.
            batch: Some rows of the data. By default all are used, a bounded number at a time.
            weights: What each of those rows counts for in the mean, relative to the others.
        """
        data, shares = (self._rows.data, self._rows.weights) if batch is None else (batch, None)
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
            tol: The tolerance of `minimize`. At 0 a run on batches skips its test of convergence.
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

    def fit(
        self,
        start: Any,
        *,
        key: Array | None = None,
        keep_prior: bool = False,
        draws: int = DRAWS,
        **training: Any,
    ) -> Certified:
        """Train a posterior from `start`, and certify it.

        Args:
            key: The source of the batches and the draws. An exact problem needs none.
            keep_prior: Whether to keep the prior unless the trained posterior beats it. The prior
                then gets a test-set bound with 95% of δ, which suits one learned from other rows.
            draws: As in `certify`.
            **training: Options of `train`.
        """
        trained = self.with_ledger(self.ledger.keeping_prior()[1]) if keep_prior else self
        posterior = trained.train(start, key=key, **training).params
        shown = {name: training[name] for name in ("devices", "progress") if name in training}
        return self.certified(posterior, key=key, keep_prior=keep_prior, draws=draws, **shown)

    def certify(
        self,
        posterior: Any,
        *,
        key: Array | None = None,
        draws: int = DRAWS,
        compared: Mapping[str, int] | None = None,
        devices: Devices = None,
        progress: bool = True,
    ) -> Certificate:
        """Bound the predictor's true mean loss, however the posterior was trained, in float64.

        If some rows may be copies, this is the looser of two bounds, as `Rows` describes. The rows
        are read a block at a time, so they may be memory-mapped. To keep the hypothesis that
        `one_draw` certifies, call `certified`.

        Args:
            posterior: Anything with `sample` and `kl`.
            key: The source of the draws. An exact problem needs none.
            draws: The least number of draws. They are made in whole passes over the examples, with
                a new hypothesis for each.
            compared: If the best of several sampled certificates is kept, the names and lengths of
                the lists of their posteriors.
            devices: As in `train`. They make the same draws as one device does.
            progress: Whether a long run shows a bar.

        Raises:
            ValueError: If a loss leaves `loss_range`, or closes over the problem's own rows.
        """
        return self._certificate(posterior, key, draws, compared, devices, progress)[0]

    def certified(
        self,
        posterior: Any,
        *,
        key: Array | None = None,
        keep_prior: bool = False,
        untrained: Any = None,
        draws: int = DRAWS,
        compared: Mapping[str, int] | None = None,
        devices: Devices = None,
        progress: bool = True,
    ) -> Certified:
        """`certify`, with the predictor itself, for a posterior from any solver.

        Args:
            keep_prior: As in `fit`.
            untrained: Another posterior, such as the prior, which is kept if its bound is as
                tight. For an exact problem that choice is free.
        """
        if keep_prior and untrained is not None:
            raise ValueError("keep_prior already compares the prior: leave out untrained")
        problem, options = self, (key, draws, compared, devices, progress)
        if keep_prior:
            for_prior, for_posterior = map(self.with_ledger, self.ledger.keeping_prior())
            kept = for_prior.certify_prior(key=key, like=posterior)
            return for_posterior._result(posterior, *options).unless(kept)
        if untrained is None:
            return problem._result(posterior, *options)
        if self._loss.is_sampled:
            problem = self.with_ledger(self.ledger.charging({"trained or untrained": 2}))
        found, other = (problem._result(each, *options) for each in (posterior, untrained))
        if found.certificate.draws and problem is self:
            raise ValueError(
                "untrained needs exact evidence, since comparing sampled risks costs δ"
            )
        return found.unless(other)

    def certify_prior(self, *, key: Array | None = None, like: Any = None) -> Certified:
        """The prior's own predictor with a test-set bound, since it never saw the rows.

        That is the exact binomial tail for a boolean loss, and else `bounds.occam`. A Gibbs
        predictor is drawn once for each example. For `one_draw`, the hypothesis is the prior's mean
        if it is a `Gaussian` or a `Laplace`.

        Args:
            key: The source of the draws. An exact problem needs none.
            like: A posterior whose shape the prior takes, if one number stands for all its means.
        """
        claim = self._claim
        prior = _hypotheses.as_posterior(self.prior, self.prior if like is None else like)
        self._require_independent("keep_prior")
        if claim.predictor.bound and claim.predictor.uses == "mean":
            return self._result(prior, key, 1, None, None, False)
        loss, posterior, _, _, _ = self._prepared(prior, key := self._needed(key), None)
        predictor, hypothesis, losses = dataclasses.replace(claim.predictor, bound=None), None, None
        plain = claim.but(bound=bounds.seeger, predictor=predictor)
        if predictor.uses == "one draw":
            hypothesis = _hypotheses.typical(prior, key)
            losses = loss.of_hypothesis(hypothesis, self._rows, plain)
        own = self._worded(plain, prior, loss).but(bound=bounds.occam)
        if claim.side == "upper" and _hypotheses.is_zero_one(loss, posterior, self._rows, claim):
            is_mean = losses is not None and self._rows.groups is not None
            own = own if is_mean else own.but(bound=bounds.test_set, rounding=EXACT)

        def certify(rows: Rows) -> Certificate:
            if losses is None:  # with one draw for each example, if the loss is sampled
                risk = loss.measure_on_host(posterior, rows, plain, key, 1, False).risk
            else:
                risk = rows.countings[0].mean(losses[np.isin(self._rows.index, rows.index)])
            return own.but(n=rows.n).certify(Evidence(min(1, risk)), self.ledger)

        return self._as_result(prior, self._despite_copies(certify), hypothesis)

    def certify_quantile(
        self,
        posterior: Any,
        thresholds: Any,
        *,
        tail: float,
        key: Array,
        draws: int = DRAWS,
        compared: Mapping[str, int] | None = None,
        progress: bool = True,
    ) -> Certificate:
        """The least threshold that a new draw's loss on a new row is shown seldom to exceed.

        The loss may leave `loss_range` here. If no threshold can be certified, the bound is
        infinite. The other arguments are those of `certify`.

        Args:
            thresholds: Candidates in the units of the loss, listed without looking at the rows.
                The choice among them is charged.
            tail: How seldom: 0.05 for the 95% quantile.
        """
        found = Tail.quantile(self._claim_on_draws("a quantile"), thresholds, tail)
        return self._certify_tail(found, posterior, key, draws, compared, progress)

    def certify_cvar(
        self,
        posterior: Any,
        thresholds: Any,
        *,
        tail: float,
        key: Array,
        draws: int = DRAWS,
        compared: Mapping[str, int] | None = None,
        progress: bool = True,
    ) -> Certificate:
        """Bound the mean of the largest losses, which make up a share `tail` of all.

        The arguments are those of `certify_quantile`. The thresholds lie within `loss_range`, and
        the best one is near the loss at which that share begins.
        """
        found = Tail.cvar(self._claim_on_draws("a CVaR"), thresholds, tail)
        return self._certify_tail(found, posterior, key, draws, compared, progress)

    def measure(
        self, posterior: Any, *, key: Array | None = None, draws: int = DRAWS
    ) -> Measurement:
        """The risk and the KL, as `certify` takes them, but under `jit`, `vmap` or `sweep`.

        A sweep whose cells return this certifies its winner. A loss that leaves its range makes
        the risk NaN. The arguments are those of `certify`.
        """
        claim, draws = self._measured_claim(posterior, self._loss), count("draws", draws)
        source: Any = None if self._needed(key) is None else key_for("measurement", key)
        countings, data = self._countings(), self._rows.data

        def found(posterior: Any, key: Any, draws: int = 1) -> tuple[list[Any], Any]:
            with jax.default_matmul_precision("highest"):
                kl = self.divergence(to_float64(posterior), to_float64(self.prior))
                each = [
                    self._loss.measure(posterior, rows, claim.but(n=rows.n), key, draws)
                    for rows in countings
                ]
            has_left_range = jnp.array([left for _, left in each]).any()
            return [dataclasses.replace(evidence, kl=kl) for evidence, _ in each], has_left_range

        posterior = self._loss.in_precision(posterior)
        self._require_unseen(self._loss, posterior)
        (evidence, *on_originals), has_left_range = found(posterior, source, draws)
        return Measurement(
            evidence,
            posterior,
            claim,
            self.ledger,
            self._mc_fraction,
            _has_left_range=has_left_range,
            _of_posterior=lambda other: found(other, jax.random.key(0)),
            _on_originals=on_originals[0] if on_originals else None,
            _originals=countings[1].n if on_originals else None,
            _traced_rows=(data, self._rows._may_be_copies) if is_traced(data) else None,
        )

    def divergence(self, posterior: Any, prior: Any) -> Array:
        """KL(posterior‖prior). A subclass may override this for a prior of its own kind."""
        kl = divergence(posterior, prior)
        if jnp.shape(kl) != ():
            raise ValueError(f"the posterior's kl must be one number, got shape {jnp.shape(kl)}")
        return jnp.asarray(kl)

    def picked_prior(self, posterior: Any, ledger: Ledger) -> tuple[Any, Ledger]:
        """The prior to certify against, and the ledger. A subclass may pick one, and charge it."""
        return self.prior, ledger

    def __repr__(self) -> str:
        kind, claim = "sampled" if self._loss.is_sampled else "exact", self._claim
        delta = self.ledger.total if self._traced_delta is None else self._traced_delta
        return (
            f"{type(self).__name__}({claim.side} bound on the {kind} {claim.quantity.name} by "
            f"{claim.theorem.name}, n={self.n:,}, delta={delta})"
        )

    # Training

    def _train(
        self,
        at: _At,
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
        """Minimise the objective over a point, which may change the problem too."""
        key, options["steps"] = self._needed(key), count("steps", steps)
        is_inner = is_staging() or is_traced(
            (start, self.prior, self._rows.data, self._traced_delta)
        )
        if devices is not None and is_inner:
            raise TypeError("devices is for training outside jit and vmap: sweep takes its own")

        aim: dict[str, Any] = {} if bound is None else {"bound": _wording.to_train_on(bound)}
        aim |= {} if n is None else {"n": n if is_traced(n) else count("n", n)}

        def aimed_at(point: Any) -> tuple["Problem", Any, Any]:
            problem, posterior, nats = at(point)
            (problem := copy.copy(problem))._aim = aim
            return problem, posterior, nats

        def on_all(point: Any) -> tuple[Array, Any]:
            problem, posterior, nats = aimed_at(point)
            rows, shares = weighted_rows(problem._rows, weights, most_rows)
            data = (rows.data, shares) if is_inner else filled_up(rows.data, shares)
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
        """The objective on one batch or on all rows, with the figures that a run traces."""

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
        """The claim that a run minimises, and its δ.

        If rows may be copies, the bound on the originals is nearly always the looser, so it has
        their number as its n.
        """
        claim, n, ledger = self._claim, self.n, self.ledger
        if self._may_count_copies:
            n = max(1, int(np.sum(np.asarray(self._rows.is_original))))
        delta = max(1e-30, self._paying(ledger, None).delta())  # within float32
        if self._traced_delta is not None:
            delta = self._traced_delta * (delta / ledger.total)
        predictor = claim.predictor.for_training(posterior)
        return claim.but(**{"n": n, "predictor": predictor, **self._aim}), delta

    def _require_trainable(self, posterior: Any, variables: Any) -> None:
        """Raise if the loss has no gradient, with which a run would only shrink the KL."""
        self._trusted(posterior)
        leaves, layout = trees.flatten(variables)
        if not any(layout.are_floating(leaves)):
            raise TypeError(
                f"the {type(variables).__name__} holds no floating-point leaf to train: a "
                "posterior of your own must be a pytree, such as a NamedTuple, and an Adapter "
                "needs build="
            )
        leaves, layout = trees.flatten(posterior)
        chosen = np.flatnonzero(layout.are_floating(leaves)).tolist()

        def losses(floating: list[Array]) -> Array:
            new = dict(zip(chosen, floating, strict=True))
            point = layout.build([new.get(k, leaf) for k, leaf in enumerate(leaves)])
            rows = take(self._rows.data, np.arange(min(2, len(self._rows))))
            return self._loss.for_training(
                point, jax.tree.map(jnp.asarray, rows), jax.random.key(0)
            ).first

        if variables is posterior and not has_slope(losses, [leaves[k] for k in chosen]):
            raise ValueError(
                "the loss has no gradient with respect to the posterior, as a 0/1 loss has none: "
                "give the problem a smooth surrogate"
            )

    # Certifying

    def _result(self, posterior: Any, *options: Any) -> Certified:
        """`certified` for one posterior, with the arguments of `_certificate`."""
        return self._as_result(posterior, *self._certificate(posterior, *options))

    def _as_result(self, posterior: Any, certificate: Certificate, hypothesis: Any) -> Certified:
        if self._claim.predictor.uses == "mean":
            hypothesis = _hypotheses.mean_of(posterior)
        return Certified(
            certificate=certificate,
            posterior=posterior,
            hypothesis=hypothesis,
            columns=self._rows.columns,
            _dtype=getattr(self._loss, "dtype", None),
            _example=self._predict and _hypotheses.made_up_input(self._rows.data),
            _predict=self._predict,
        )

    def _certificate(
        self,
        posterior: Any,
        key: Any,
        draws: int,
        compared: Mapping[str, int] | None,
        devices: Devices,
        progress: bool,
    ) -> tuple[Certificate, Any]:
        """The certificate, and the hypothesis if the predictor is one draw."""
        key, draws, given = self._needed(key), count("draws", draws), posterior
        loss, posterior, prior, kl, ledger = self._prepared(posterior, key, compared)
        predictor, hypothesis = self._claim.predictor, None
        if predictor.uses == "one draw":
            hypothesis, ratio = _hypotheses.one_draw(given, prior, key)
            claim = self._worded(self._claim, given, loss)
            is_count = _hypotheses.is_zero_one(loss, posterior, self._rows, claim)
            claim = claim.but(rounding=EXACT) if is_count and self._rows.groups is None else claim
            with among(devices):
                losses = loss.of_hypothesis(hypothesis, self._rows, self._claim)
            ledger = ledger.charging(compared or {})
            return self._rows.certified(
                lambda c: claim.but(n=c.n).certify(
                    Evidence(c.mean(losses), kl, {"log_ratio": ratio}), ledger
                )
            ), hypothesis
        with float64():
            statistics = predictor.statistics(to_float64(posterior)) if predictor.bound else {}

        def certify(own: Claim, rows: Rows) -> Certificate:
            with among(devices):
                found = loss.measure_on_host(
                    posterior, rows, own.but(n=rows.n), key, draws, progress
                )
            evidence = Evidence(found.risk, kl, {**found.statistics, **statistics}, found.draws)
            return self._worded(own, given, loss).but(n=rows.n).certify(evidence, ledger)

        return self._despite_copies(
            lambda rows: tightest(certify(c, rows) for c in self._claims)
        ), None

    def _certify_tail(
        self,
        tail: Tail,
        posterior: Any,
        key: Array,
        draws: int,
        compared: Mapping[str, int] | None,
        progress: bool,
    ) -> Certificate:
        key, draws, given = self._needed(key), count("draws", draws), posterior
        loss, posterior, _, kl, ledger = self._prepared(posterior, key, compared)
        claim = self._worded(tail.claim, given, loss)

        def certify(rows: Rows) -> Certificate:
            own = claim.but(n=rows.n)
            evidence = loss.means_on_host(tail.sums, posterior, rows, own, key, draws, progress)
            return tail.certify(own, dataclasses.replace(evidence, kl=kl), ledger)

        return self._despite_copies(certify)

    def _prepared(
        self, posterior: Any, key: Array | None, compared: Mapping[str, int] | None
    ) -> tuple[Any, Any, Any, Any, Ledger]:
        """The loss and the posterior in a certificate's precision, the prior, the KL and ledger."""
        self._trusted(posterior)
        if is_traced((posterior, self.prior, self._rows.data, self._traced_delta, key)):
            raise TypeError("certify works outside jit, vmap and sweep: inside them, use measure")
        loss = self._loss.certifiable(posterior, self._rows)
        posterior = loss.in_precision(posterior)
        with loss.precision():
            self._require_unseen(loss, loss.in_precision(posterior))
        prior, ledger = self.picked_prior(posterior, self._paying(self.ledger, compared))
        return loss, posterior, prior, self._certain_kl(posterior, prior), ledger

    def _certain_kl(self, posterior: Any, prior: Any) -> Any:
        with float64():
            kl = np.asarray(
                compile_for(lambda: self.divergence(to_float64(posterior), to_float64(prior)))()
            )
        scalar("the posterior's KL", kl, KL)
        return past_rounding(kl, up=True)

    def _paying(self, ledger: Ledger, compared: Mapping[str, int] | None) -> Ledger:
        """The ledger with a share of δ for estimating the risk, if that is sampled."""
        if MONTE_CARLO in ledger.shares:
            raise ValueError(
                "give delta a ledger without a share for sampling: mc_fraction sets that"
            )
        is_estimated = self._loss.is_sampled and self._claim.predictor.uses != "one draw"
        return (
            ledger.sampling(self._mc_fraction, compared={**ledger.compared, **(compared or {})})
            if is_estimated
            else ledger
        )

    def _despite_copies(self, certify: Callable[[Rows], Certificate]) -> Certificate:
        if not self._may_count_copies:
            return certify(self._rows)
        return self._rows.certified(lambda counted: certify(self._rows.counting(counted)))

    def _countings(self) -> list[Rows]:
        """All rows, and the originals too if copies would make a bound on all of them false."""
        originals = self._rows.countings[1:] if self._may_count_copies else []
        return [self._rows, *map(self._rows.counting, originals)]

    @property
    def _may_count_copies(self) -> bool:
        return (
            not _wording.allows_copies(self._claim, self._rows)
            and self._rows.is_original is not None
        )

    # What is claimed and assumed

    @property
    def _claim(self) -> Claim:
        return self._claims[0]

    def _checked(self, bound: str | Bound) -> Bound:
        bound = _wording.general_bound(bound)
        if Claim(n=1, bound=bound).theorem.of_blocks:
            require_pairs_of_blocks(self._rows)
        return bound

    def _worded(self, claim: Claim, posterior: Any, loss: Any) -> Claim:
        """A claim with all that it assumes, and with its predictor's own theorem if it has one."""
        rounding = self._rounding or loss.rounding(claim)
        claim = claim.but(bound=claim.predictor.bound or claim.bound, rounding=rounding)
        assumptions = _wording.assumptions(claim, self._rows, is_sampled=loss.is_sampled)
        return claim.but(assumptions=[*assumptions, *self._trusted(posterior), *loss.assumptions])

    def _measured_claim(self, posterior: Any, loss: Any) -> Claim:
        if self._claim.predictor.bound or self._claims[1:]:
            raise ValueError(
                "measure needs one bound, and a predictor without a theorem of its own"
            )
        return self._worded(self._claim, posterior, loss)

    def _claim_on_draws(self, purpose: str) -> Claim:
        """The problem's claim, if the losses of single draws can be certified in its place."""
        if not self._loss.is_sampled:
            need = "the losses of drawn hypotheses: use Problem, and not Problem.exact"
        elif self._claim.side != "upper":
            need = "a loss: negate the reward, and leave out side"
        elif self._claim.predictor.uses != "draws":
            need = "the Gibbs predictor: leave out predictor"
        else:
            self._require_independent(purpose)
            return self._claim
        raise ValueError(f"{purpose} needs {need}")

    def _require_independent(self, purpose: str) -> None:
        theorem = self._claim.theorem
        if not theorem.is_usual or theorem.is_custom or "size" in theorem.fixed:
            raise ValueError(
                f"{purpose} needs independent examples and a bound of its own, so it cannot use "
                f"{theorem.name!r}: if yours are independent, use a Problem with the default bound"
            )

    def _trusted(self, posterior: Any) -> tuple[str, ...]:
        """What is assumed of the posterior's code. It raises if that is no posterior to certify."""
        return assumptions_of_trust(posterior, self.prior, is_sampled=self._loss.is_sampled)

    def _require_unseen(self, loss: DrawnLoss | ExpectedLoss, posterior: Any) -> None:
        """Raise if the loss holds the rows, unless a bound on sample compression pays for that."""
        if self._claim.theorem.is_custom or not self._claim.options.get("size"):
            require_unseen(loss.program(posterior, self._rows), self._rows)

    def _needed(self, key: Array | None) -> Any:
        if key is None and self._loss.is_sampled:
            raise TypeError("this problem draws hypotheses, so it needs a key: jax.random.key(0)")
        return None if key is None else one_key(key)


class _Measured(Problem):
    """A problem from statistics. Without rows, one placeholder row stands for its n examples."""

    def __init__(
        self, measure: Any, surrogate: Any, n: Any, prior: Any, rounding: Rounding, options: Any
    ) -> None:
        if not callable(measure):
            raise TypeError(f"measure must be a function that gives Evidence, got {measure!r:.60}")
        self._n = None if isinstance(n, Rows) else n if is_traced(n) else count("n", n)
        rows = n if self._n is None else Rows(np.zeros(1))
        loss: Any = ExpectedLoss(measure, surrogate, None)
        super().__init__(loss, rows, prior, **options)
        self._measure, self._surrogate, self._rounding = measure, surrogate or measure, rounding

    @property
    def n(self) -> int:
        return self._rows.n if self._n is None else self._n

    def measure(
        self, posterior: Any, *, key: Array | None = None, draws: int = DRAWS
    ) -> Measurement:
        if self._may_count_copies:
            raise ValueError(
                'rows repeat as copies would: use certify, or pass groups="independent"'
            )

        def found(posterior: Any) -> Evidence:
            evidence = self._evidence(self._measure, to_float64(posterior), self._rows)
            kl = self.divergence(to_float64(posterior), to_float64(self.prior))
            return dataclasses.replace(evidence, kl=evidence.kl + kl)

        evidence = found(posterior)
        claim = self._measured_claim(posterior, evidence)
        given = evidence, to_float64(posterior), claim, self.ledger, self._mc_fraction
        return Measurement(*given, _of_posterior=found)

    def _evidence(self, measure: Any, posterior: Any, rows: Rows) -> Evidence:
        evidence = measure(posterior, rows) if self._n is None else measure(posterior)
        if not isinstance(evidence, Evidence):
            raise TypeError(f"measure must give a pbjax.Evidence, got {evidence!r:.60}")
        takes_kl = self._claim.theorem.kl_argument is not None
        if takes_kl and isinstance(evidence.kl, int) and not hasattr(posterior, "kl"):
            raise TypeError(
                "the posterior has no method kl, so its Evidence must hold the kl, as a float"
            )
        return evidence

    def _train(self, at: _At, start: Any, **options: Any) -> Fit:
        for name in ("batch_size", "weights", "most_rows"):
            if options.get(name) is not None:
                raise ValueError(f"{name} needs a loss on each row, which statistics do not give")
        return super()._train(at, start, **options)

    def _objective(
        self, posterior: Any, key: Any, data: Any, shares: Any, is_batch: bool, nats: Any = None
    ) -> tuple[Array, dict[str, Array]]:
        evidence = self._evidence(self._surrogate, posterior, self._countings()[-1])
        kl, (claim, delta) = (
            evidence.kl + self.divergence(posterior, self.prior),
            self._goal(posterior),
        )
        charged = dataclasses.replace(
            self._for(claim, evidence), kl=kl if nats is None else kl + nats
        )
        return claim.objective(charged, delta), {"risk": evidence.risk, "kl": kl}

    def _certificate(self, posterior: Any, key: Any, _: int, compared: Any, *__: Any) -> Any:
        if is_traced((posterior, self.prior, self._traced_delta)):
            raise TypeError("certify works outside jit, vmap and sweep: inside them, use measure")
        kl = self._certain_kl(posterior, self.prior)

        def certify(rows: Rows) -> Certificate:
            with float64():
                evidence = self._evidence(self._measure, wide := to_float64(posterior), rows)
                statistics = self._claim.predictor.statistics(wide)
            ledger, found = self._paying(self.ledger, None), []
            if evidence.draws is not None:
                ledger = ledger.sampling(self._mc_fraction, compared=compared)
            for claim in self._claims:
                own = self._for(claim, evidence)
                own = dataclasses.replace(own, statistics={**own.statistics, **statistics})
                worded = self._worded(claim, posterior, own).but(n=self._n or rows.n)
                corners = (
                    dataclasses.replace(x, kl=float(x.kl) + float(kl))
                    for x in outward_corners(own, worded)
                )
                found.append(loosest(worded.certify(x, ledger) for x in corners))
            return tightest(found)

        return self._despite_copies(certify), None

    def _for(self, claim: Claim, evidence: Evidence) -> Evidence:
        """The evidence for one of the problem's bounds."""
        return claim.select(evidence) if self._claims[1:] else evidence

    def certify_prior(self, *, key: Array | None = None, like: Any = None) -> Certified:
        raise ValueError("keep_prior needs a loss on each row: call certified with untrained=")

    def _checked(self, bound: str | Bound) -> Bound:
        return as_function(bound)

    def _worded(self, claim: Claim, posterior: Any, evidence: Any) -> Claim:
        assert self._rounding
        claim = claim.but(bound=claim.predictor.bound or claim.bound, rounding=self._rounding)
        rows, is_sampled = (
            self._rows if self._n is None else None,
            bool(getattr(evidence, "draws", 0)),
        )
        assumptions = _wording.of_statistics(claim, rows, is_sampled=is_sampled)
        return claim.but(assumptions=[*assumptions, *self._trusted(posterior)])

    def divergence(self, posterior: Any, prior: Any) -> Array:
        return super().divergence(posterior, prior) if hasattr(posterior, "kl") else jnp.zeros(())

    def _trusted(self, posterior: Any) -> tuple[str, ...]:
        return super()._trusted(posterior) if hasattr(posterior, "kl") else ()

    def _require_trainable(self, posterior: Any, variables: Any) -> None:
        """Nothing is checked, since only `minimize` can tell."""


def _require_functions(**functions: Any) -> None:
    """Raise unless each is a function of two arguments. All but the first may also be None."""
    for place, (name, fn) in enumerate(functions.items()):
        if fn is None and place > 0:
            continue
        if not callable(fn):
            raise TypeError(f"{name} must be a function, got {fn!r:.60}")
        try:
            inspect.signature(fn, follow_wrapped=False).bind(None, None)
        except TypeError as error:
            raise TypeError(
                f"{name} must take two arguments ({error}). The second has the layout of data: "
                "for data=(X, y), unpack it with x, y = row"
            ) from None
