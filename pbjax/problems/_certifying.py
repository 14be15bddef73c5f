"""The certificates of a problem, and the single hypotheses that deterministic predictors use."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics import trees
from pbjax._numerics.arrays import is_key, key_for, past_rounding
from pbjax._numerics.checks import FINITE, KL, count, is_traced, scalar
from pbjax._numerics.precision import float64
from pbjax._numerics.sharing import among
from pbjax._rows import Rows
from pbjax._rows.leaks import require_unseen
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import EXACT, Claim, Evidence, Measurement, tightest
from pbjax.posteriors import (
    Dirichlet,
    ElongatedGaussian,
    FullGaussian,
    Gaussian,
    Laplace,
    LowRankGaussian,
    Product,
    RandomCoordinates,
)
from pbjax.posteriors._libraries import distributions_in, prior_log_prob
from pbjax.problems._base import Devices, ProblemBase
from pbjax.problems._certified import Certified
from pbjax.problems._draws import DRAWS, Subsample, Tolerance, numbers_in, purpose_of
from pbjax.problems._losses import DrawnLoss, ExpectedLoss, to_float64
from pbjax.problems._pilot import piloted
from pbjax.problems._tails import Tail

_WITH_MEANS = (ElongatedGaussian, FullGaussian, Gaussian, Laplace, LowRankGaussian)
_SLACK = 1e-11  # of the size of a log ratio's terms, for the rounding in their sum


class Certifying(ProblemBase):
    """The methods of `Problem` that measure and certify."""

    def certify(
        self,
        posterior: Any,
        *,
        key: Array | None = None,
        draws: int | Subsample | Tolerance = DRAWS,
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
                a new hypothesis for each. A `Subsample` or a `Tolerance` may take far fewer.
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
        draws: int | Subsample | Tolerance = DRAWS,
        compared: Mapping[str, int] | None = None,
        devices: Devices = None,
        progress: bool = True,
    ) -> Certified:
        """Certify a posterior from any solver, and return it as a `Certified` that can predict.

        Args:
            keep_prior: As in `fit`.
            untrained: Another posterior, such as the prior, which is returned instead if its bound
                is at least as tight. With closed-form losses (`Problem.exact`) that costs no δ.
        """
        if keep_prior and untrained is not None:
            raise ValueError("keep_prior already compares the prior: leave out untrained")
        problem = self.with_ledger(self.ledger.comparing(compared or {}))
        options = key, draws, None, devices, progress
        if keep_prior:
            for_prior, for_posterior = map(self.with_ledger, problem.ledger.keeping_prior())
            kept = for_prior.certify_prior(key=key, like=posterior)
            return for_posterior._result(posterior, *options).unless(kept)
        if untrained is None:
            return problem._result(posterior, *options)
        if self._loss.is_sampled:
            problem = self.with_ledger(problem.ledger.charging({"trained or untrained": 2}))
        found, other = (problem._result(each, *options) for each in (posterior, untrained))
        if found.certificate.draws and not self._loss.is_sampled:
            raise ValueError(
                "untrained needs exact evidence, since comparing sampled risks costs δ"
            )
        return found.unless(other)

    def certify_prior(self, *, key: Array | None = None, like: Any = None) -> Certified:
        """Certify the prior's predictor with a test-set bound, since it never saw the rows.

        That is the exact binomial tail for a boolean loss, and else `bounds.occam`. A Gibbs
        predictor is drawn once for each example. For `one_draw`, the hypothesis is the prior's mean
        if it is a `Gaussian` or a `Laplace`.

        Args:
            key: The source of the draws. An exact problem needs none.
            like: A posterior to whose shape the prior is broadcast, if the prior is scalar.
        """
        claim = self._claim
        prior = _as_posterior(self.prior, self.prior if like is None else like)
        self._require_independent("keep_prior")
        if claim.predictor.bound and claim.predictor.uses == "mean":
            return self._result(prior, key, 1, None, None, False)
        loss, posterior, _, _, _ = self._prepared(prior, key := self._needed(key), None)
        predictor, hypothesis, losses = dataclasses.replace(claim.predictor, bound=None), None, None
        plain = claim.but(bound=bounds.seeger, predictor=predictor)
        if predictor.uses == "one draw":
            hypothesis = _typical(prior, key)
            losses = loss.of_hypothesis(hypothesis, self._rows, plain)
        ledger = self._paying(self.ledger, None, is_estimated=False)
        own = self._worded(plain, prior, loss).but(bound=bounds.occam)
        if claim.side == "upper" and _is_zero_one(loss, posterior, self._rows, claim):
            is_mean = losses is not None and self._rows.groups is not None
            own = own if is_mean else own.but(bound=bounds.test_set, rounding=EXACT)

        def certify(rows: Rows) -> Certificate:
            if losses is None:  # with one draw for each example, if the loss is sampled
                risk = loss.measure_on_host(posterior, rows, plain, key, 1, False).risk
            else:
                risk = rows.countings[0].mean(losses[np.isin(self._rows.index, rows.index)])
            return own.but(n=rows.n).certify(Evidence(min(1, risk)), ledger)

        return self._as_result(prior, self._despite_copies(certify), hypothesis)

    def certify_quantile(
        self,
        posterior: Any,
        thresholds: Any,
        *,
        tail: float,
        key: Array,
        draws: int | Subsample = DRAWS,
        compared: Mapping[str, int] | None = None,
        progress: bool = True,
    ) -> Certificate:
        """Bound the 1 − `tail` quantile of a draw's loss by the least certifiable threshold.

        The loss may leave `loss_range` here. If no threshold can be certified, the bound is
        infinite. The other arguments are those of `certify`.

        Args:
            thresholds: Candidates in the units of the loss, listed without looking at the rows.
                The choice among them is charged.
            tail: The probability of exceeding the threshold: 0.05 for the 95% quantile.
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
        draws: int | Subsample = DRAWS,
        compared: Mapping[str, int] | None = None,
        progress: bool = True,
    ) -> Certificate:
        """Bound the CVaR of a draw's loss: the mean of the worst fraction `tail` of the losses.

        The arguments are those of `certify_quantile`. The thresholds lie within `loss_range`, and
        the best one is near the loss at which that share begins.
        """
        found = Tail.cvar(self._claim_on_draws("a CVaR"), thresholds, tail)
        return self._certify_tail(found, posterior, key, draws, compared, progress)

    def measure(
        self, posterior: Any, *, key: Array | None = None, draws: int | Subsample = DRAWS
    ) -> Measurement:
        """Measure a posterior's empirical risk and KL, in a way that works in `jit` and `sweep`.

        A sweep whose cells return this certifies its winner. A loss that leaves its range makes
        the risk NaN. The arguments are those of `certify`.
        """
        claim, draws = self._measured_claim(posterior, self._loss), self._checked_draws(draws)
        source: Any = None if self._needed(key) is None else key_for("measurement", key)
        countings, data = self._countings(), self._rows.data

        def found(posterior: Any, key: Any, draws: Any = 1) -> tuple[list[Any], Any]:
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

    def _result(self, posterior: Any, *options: Any) -> Certified:
        """Certify one posterior and wrap it in a `Certified`. `options` go to `_certificate`."""
        return self._as_result(posterior, *self._certificate(posterior, *options))

    def _as_result(self, posterior: Any, certificate: Certificate, hypothesis: Any) -> Certified:
        """Build a `Certified`, with copies of the NumPy arrays, which the caller may yet change."""
        posterior = trees.mapped(np.copy, posterior, where=lambda x: isinstance(x, np.ndarray))
        if self._claim.predictor.uses == "mean":
            hypothesis = _mean_of(posterior, is_needed=self._predict is not None)
        return Certified(
            certificate=certificate,
            posterior=posterior,
            hypothesis=hypothesis,
            _tables=self._rows.tables,
            _dtype=getattr(self._loss, "dtype", None),
            _made_up=self._predict and _made_up(self._rows.data),
            _predict=self._predict,
        )

    def _certificate(
        self,
        posterior: Any,
        key: Any,
        draws: int | Subsample | Tolerance,
        compared: Mapping[str, int] | None,
        devices: Devices,
        progress: bool,
    ) -> tuple[Certificate, Any]:
        """Return a posterior's certificate, and the drawn hypothesis (`one_draw`) or None."""
        key, draws, given = self._needed(key), self._checked_draws(draws), posterior
        loss, posterior, prior, kl, ledger = self._prepared(posterior, key, compared)
        predictor, hypothesis = self._claim.predictor, None
        if predictor.uses == "one draw":
            scalar("the posterior's KL", kl, FINITE)
            hypothesis, ratio = _one_draw(given, prior, key)
            claim = self._worded(self._claim, given, loss)
            is_count = _is_zero_one(loss, posterior, self._rows, claim)
            claim = claim.but(rounding=EXACT) if is_count and self._rows.groups is None else claim
            with among(devices):
                losses = loss.of_hypothesis(hypothesis, self._rows, self._claim)
            return self._rows.certified(
                lambda c: claim.but(n=c.n).certify(
                    Evidence(c.mean(losses), kl, {"log_ratio": ratio}), ledger
                )
            ), hypothesis
        with float64():
            statistics = predictor.statistics(to_float64(posterior)) if predictor.bound else {}

        def certify(own: Claim, rows: Rows) -> Certificate:
            def measure(own: Claim, key: Array, draws: Any, sums_of: Any) -> Evidence:
                return loss.measure_on_host(posterior, rows, own, key, draws, progress, sums_of)

            with among(devices):
                own, found = piloted(measure, own.but(n=rows.n), kl, ledger, key, draws)
            evidence = Evidence(found.risk, kl, {**found.statistics, **statistics}, found.draws)
            return self._worded(own, given, loss).certify(evidence, ledger)

        return self._despite_copies(
            lambda rows: tightest(certify(c, rows) for c in self._claims)
        ), None

    def _certify_tail(
        self,
        tail: Tail,
        posterior: Any,
        key: Array,
        draws: int | Subsample,
        compared: Mapping[str, int] | None,
        progress: bool,
    ) -> Certificate:
        key, draws, given = self._needed(key), self._checked_draws(draws), posterior
        loss, posterior, _, kl, ledger = self._prepared(posterior, key, compared)
        claim = self._worded(tail.claim, given, loss)

        def certify(rows: Rows) -> Certificate:
            own = claim.but(n=rows.n)
            evidence = loss.measure_on_host(posterior, rows, own, key, draws, progress, tail.sums)
            return tail.certify(own, dataclasses.replace(evidence, kl=kl), ledger)

        return self._despite_copies(certify)

    def _checked_draws(self, draws: Any) -> Any:
        if not isinstance(draws, Subsample | Tolerance):
            return count("draws", draws)
        if not self._loss.is_sampled or self._claim.predictor.uses == "one draw":
            raise ValueError("one_draw and Problem.exact score every row once: leave out draws")
        return draws

    def _prepared(
        self, posterior: Any, key: Array | None, compared: Mapping[str, int] | None
    ) -> tuple[Any, Any, Any, Any, Ledger]:
        """Check the inputs. Return the loss, posterior, prior, KL and ledger to certify with."""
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

    def _despite_copies(self, certify: Callable[[Rows], Certificate]) -> Certificate:
        if not self._may_count_copies:
            return certify(self._rows)
        return self._rows.certified(lambda counted: certify(self._rows.counting(counted)))

    def _measured_claim(self, posterior: Any, loss: Any) -> Claim:
        if self._claim.predictor.bound or self._claims[1:]:
            raise ValueError(
                "measure needs one bound, and a predictor without a theorem of its own"
            )
        return self._worded(self._claim, posterior, loss)

    def _claim_on_draws(self, purpose: str) -> Claim:
        """Return the problem's `Claim`. Raise unless it upper-bounds a Monte Carlo Gibbs loss."""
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

    def _require_unseen(self, loss: DrawnLoss | ExpectedLoss, posterior: Any) -> None:
        """Raise if the loss closes over the data, unless a sample-compression bound allows that."""
        if any(claim.theorem.is_custom or not claim.options.get("size") for claim in self._claims):
            require_unseen(loss.program(posterior, self._rows), self._rows)


def _one_draw(posterior: Any, prior: Any, key: Array) -> tuple[Any, float]:
    """Draw one hypothesis, and return it with its log density ratio to the prior, rounded up.

    It is drawn in float64, and then rounded to the posterior's own types by a fixed rule.
    """
    for role, each in {"posterior": posterior, "prior": prior}.items():
        if not hasattr(each, "log_prob") and not (role == "prior" and distributions_in(each)):
            raise TypeError(f"one_draw needs log_prob(hypothesis), which the {role} lacks")
    key, traced = key_for(purpose_of("the one draw", posterior), key), []

    def draw(key: Array) -> tuple[list[Array], Array, Array]:
        wide, base = to_float64((posterior, prior))
        if type(wide) in _WITH_MEANS and type(base) in _WITH_MEANS:
            # Around the posterior's mean, so that noise too small to move a weight still counts.
            axes = RandomCoordinates(wide.mean)
            means, centres = axes.read(wide.mean, "mean"), axes.read(base.mean, "mean")
            wide = dataclasses.replace(wide, mean=axes.tree([*map(jnp.zeros_like, means)]))
            base = dataclasses.replace(base, mean=axes.tree([*map(jnp.subtract, centres, means)]))
            point = wide.sample(key)
            hypothesis = axes.tree([*map(jnp.add, means, axes.read(point, "the draw"))])
        else:
            hypothesis = point = wide.sample(key)
        traced.append(trees.flatten(hypothesis))
        return numbers_in(traced[-1][0]), wide.log_prob(point), prior_log_prob(base, point)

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
        raise ValueError(
            f"log_prob is {of_posterior} and {of_prior} at the hypothesis drawn, as where a draw "
            "underflows: make the posterior less concentrated at an edge, or use gibbs()"
        )
    hypothesis = layout.build([next(drawn) if numbers_in([x]) else x for x in leaves])
    return hypothesis, of_posterior - of_prior + _SLACK * size


def _mean_of(posterior: Any, *, is_needed: bool) -> Any:
    """Return the posterior's mean hypothesis, or None if it has none and not `is_needed`.

    If it is needed, a user-defined posterior's `mean` must match its average draw, or this raises.
    """
    if type(posterior) is Product:
        return {name: _mean_of(x, is_needed=is_needed) for name, x in posterior.parts.items()}
    mean = getattr(posterior, "mean", None)
    mean = mean() if inspect.ismethod(mean) else mean
    if not is_needed or type(posterior) in (*_WITH_MEANS, Dirichlet):
        return mean
    if mean is not None:
        keys = jax.random.split(jax.random.key(0), 256)
        drawn = jax.vmap(lambda key: numbers_in(posterior.sample(key)))(keys)
        claimed = [
            x
            for x in jax.tree.leaves(mean)
            if isinstance(x, Array | np.ndarray | np.generic | float)
        ]
        if len(drawn) == len(claimed) and all(
            np.all(abs(xs.mean(axis=0) - x) <= xs.std(axis=0) / 2 + 1e-3 * np.max(np.abs(x)))
            for xs, x in zip(map(np.asarray, drawn), claimed, strict=True)
        ):
            return mean
    raise TypeError(
        f"this predictor is the posterior's mean: give the {type(posterior).__name__} an attribute "
        "or a method `mean` that is the mean of the hypotheses which it draws"
    )


def _typical(prior: Any, key: Array) -> Any:
    """A hypothesis that is independent of the data: the prior's mean, or else a draw from it."""
    return (
        prior.mean if isinstance(prior, Gaussian | Laplace) else prior.sample(key_for("prior", key))
    )


def _as_posterior(prior: Any, like: Any) -> Any:
    """Broadcast a prior, whose parameters may be scalars, to the shape of the posterior `like`."""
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


def _is_zero_one(loss: Any, posterior: Any, rows: Rows, claim: Claim) -> bool:
    """Whether the loss is 0/1, judged by a boolean dtype. Observed values cannot prove that."""
    if not loss.is_sampled or claim.quantity.range != (0, 1):
        return False
    with loss.precision():
        return bool(loss.program(loss.in_precision(posterior), rows).result.dtype == jnp.bool_)


def _made_up(data: Any) -> Any:
    """Up to 64 random rows that are shaped like the data, and hold none of its values."""
    rng, width = (
        np.random.default_rng(0),
        sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(data)),
    )

    def like(leaf: Any) -> Any:
        x = rng.normal(size=(np.clip(2**18 // max(1, width), 1, 64), *leaf.shape[1:]))
        return None if is_key(leaf) else (x if leaf.dtype.kind == "f" else x > 0).astype(leaf.dtype)

    return jax.tree.map(like, data)
