"""`Problem`: the objective, the training and the certificate of any posterior."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.checks import OPEN_UNIT, count, is_traced, scalar
from pbjax._numerics.precision import float64
from pbjax._rows import Rows
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._calling import as_function
from pbjax.certificates._certify import loosest, outward_corners
from pbjax.certificates._claim import (
    PRODUCTS,
    Claim,
    Evidence,
    Measurement,
    Quantity,
    Rounding,
    Side,
    tightest,
)
from pbjax.certificates._record import MC_FRACTION
from pbjax.certificates._theorems import Bound
from pbjax.optimize import Fit
from pbjax.predictors import Predictor
from pbjax.problems._annealing import Annealing
from pbjax.problems._base import claim_of, general_bound, of_statistics
from pbjax.problems._certified import Certified
from pbjax.problems._draws import DRAWS, Subsample, Tolerance, require_pairs_of_blocks
from pbjax.problems._frozen import Frozen
from pbjax.problems._losses import ROWS_AT_ONCE, DrawnLoss, ExpectedLoss, Loss, to_float64
from pbjax.problems._training import At, Training

_ANY_DELTA = 0.5  # that of the ledger where δ is traced, and only its charges are read


class Problem(Training, Annealing):
    """A learning problem, made of a bounded loss, data and a prior, to train and certify on.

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
        loss_range: The lowest and highest loss of any hypothesis on any row, seen or not. With
            the bound `bet` or `kl_variance`, the best end may be infinite.
        surrogate: A smooth stand-in for the loss, on the same scale. It trains and never certifies.
        bound: An inequality on the mean loss, from `pbjax.bounds` or your own. Further
            statistics, such as the variance of `kl_variance`, are measured for you.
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
        frozen: A pytree of weights that owe nothing to `data`, such as a pretrained model. The
            loss, the surrogate and `predict` then take it as a third argument. The certificate
            records its fingerprint, and a saved file holds nothing else of it.

    Attributes:
        prior: As given.
        ledger: The account of δ, before any share goes to sampling.

    Example:
        >>> import jax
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
        frozen: Any = None,
    ) -> None:
        if not isinstance(loss, DrawnLoss | ExpectedLoss):
            _require_functions(frozen, loss=loss, surrogate=surrogate, predict=predict)
            loss = DrawnLoss(loss, surrogate=surrogate)
        elif surrogate is not None:
            raise ValueError("a DrawnLoss holds its own surrogate: give it there")
        if isinstance(data, Rows) and groups is not None:
            raise ValueError("data is a Rows, which holds its groups: give groups= to pbjax.Rows")
        self._rows = data if isinstance(data, Rows) else Rows(data, groups=groups)
        self._frozen = Frozen(frozen)
        self._loss = loss._wrapped(self._frozen.given_to)
        self.prior, self._predict = prior, self._frozen.given_to(predict)
        self._mc_fraction = scalar("mc_fraction", mc_fraction, OPEN_UNIT)
        listed: Any = bound if isinstance(bound, list | tuple) and bound else [bound]
        words = side, quantity, units, loss_range, assumptions
        self._claims = [claim_of(self._checked(each), self.n, predictor, *words) for each in listed]
        if len({(c.theorem.predictor, c.quantity, c.side) for c in self._claims}) > 1:
            raise ValueError("the bounds in a list must be about one quantity of one predictor")
        if predict and (theorem := self._claim.theorem).predictor != "gibbs":
            raise ValueError(
                f"{theorem.name} is about the {theorem.predictor} predictor, which predict= cannot "
                "give: predict from the result's posterior yourself"
            )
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
        """Build a problem whose expected losses have a closed form, so it needs no draws or key.

        Args:
            losses: `losses(posterior, rows)` gives each row's mean loss over the posterior, for
                any batch of rows.
            surrogate: A stand-in for `losses` in training, which is called in the same way.
            squares: Like `losses`, for the squared loss. `kl_variance` and the Bernstein bounds
                need it.
            rounding: How far float64 can move the losses, if that is more than 10⁻⁹ of their size.
            rows_at_once: The most rows in one call of `losses`. More are faster, and take memory.
            **options: Those of `Problem`.
        """
        functions = {"surrogate": surrogate, "squares": squares, "predict": options.get("predict")}
        _require_functions(options.get("frozen"), losses=losses, **functions)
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
        """Build a problem from statistics that are not means over rows, such as a tandem loss.

        It takes any bound of `pbjax.bounds`, and trains by L-BFGS.

        Args:
            measure: `measure(posterior)` gives the `Evidence` for the loss mapped to [0, 1]. Its
                `kl` is added to `posterior.kl(prior)`. If the posterior has no such method, the
                evidence must hold the whole KL.
            n: The number of independent examples, or the `Rows`. With `Rows` the call is
                `measure(posterior, rows)`, repeated without any rows that may be duplicates.
            surrogate: A differentiable stand-in for `measure` in training.
            rounding: A `Rounding`, which limits the float64 rounding error in what `measure` gives.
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

    def fit(
        self,
        start: Any,
        *,
        key: Array | None = None,
        keep_prior: bool = False,
        draws: int | Subsample | Tolerance = DRAWS,
        compared: Mapping[str, int] | None = None,
        **training: Any,
    ) -> Certified:
        """Train a posterior from `start`, and certify it.

        Args:
            key: The source of the batches and the draws. An exact problem needs none.
            keep_prior: Whether to keep the prior unless the trained posterior beats it. The prior
                then gets a test-set bound with 95% of δ, which suits one learned from other rows.
            draws: As in `certify`, like `compared`.
            **training: Options of `train`.
        """
        trained = self
        if keep_prior:
            self._require_independent("keep_prior")
            trained = self.with_ledger(self.ledger.keeping_prior()[1])
        posterior = trained.train(start, key=key, **training).params
        shown = {name: training[name] for name in ("devices", "progress") if name in training}
        return self.certified(
            posterior, key=key, keep_prior=keep_prior, draws=draws, compared=compared, **shown
        )

    def __repr__(self) -> str:
        kind, claim = "sampled" if self._loss.is_sampled else "exact", self._claim
        delta = self.ledger.total if self._traced_delta is None else self._traced_delta
        return (
            f"{type(self).__name__}({claim.side} bound on the {kind} {claim.quantity.name} by "
            f"{claim.theorem.name}, n={self.n:,}, delta={delta})"
        )

    def _checked(self, bound: str | Bound) -> Bound:
        bound = general_bound(bound)
        if Claim(n=1, bound=bound).theorem.of_blocks:
            require_pairs_of_blocks(self._rows)
        return bound


class _Measured(Problem):
    """The result of `Problem.from_statistics`. Without data, it holds one placeholder row."""

    def __init__(
        self, measure: Any, surrogate: Any, n: Any, prior: Any, rounding: Rounding, options: Any
    ) -> None:
        if not callable(measure):
            raise TypeError(f"measure must be a function that gives Evidence, got {measure!r:.60}")
        if options.get("frozen") is not None:
            raise ValueError("frozen needs a loss on each row: let measure close over the weights")
        self._n = None if isinstance(n, Rows) else n if is_traced(n) else count("n", n)
        rows = n if self._n is None else Rows(np.zeros(1))
        loss: Any = ExpectedLoss(measure, surrogate, None)
        super().__init__(loss, rows, prior, **options)
        self._measure, self._surrogate, self._rounding = measure, surrogate or measure, rounding

    @property
    def n(self) -> int:
        return self._rows.n if self._n is None else self._n

    def measure(
        self, posterior: Any, *, key: Array | None = None, draws: int | Subsample = DRAWS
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
        data = self._rows.data
        return Measurement(
            *given,
            _has_left_range=claim._is_outside(evidence.risk),
            _of_posterior=found,
            _traced_rows=(data, self._rows._may_be_copies) if is_traced(data) else None,
        )

    def _evidence(self, measure: Any, posterior: Any, rows: Rows) -> Evidence:
        evidence = measure(posterior, rows) if self._n is None else measure(posterior)
        if not isinstance(evidence, Evidence):
            raise TypeError(f"measure must give a pbjax.Evidence, got {evidence!r:.60}")
        if self._claim.theorem.predictor == "deterministic" and hasattr(posterior, "kl"):
            raise ValueError(
                f"{self._claim.theorem.name} is about one hypothesis, and not a distribution: give "
                "that hypothesis as the posterior, and its kl in the Evidence"
            )
        takes_kl = self._claim.theorem.kl_argument is not None
        if takes_kl and isinstance(evidence.kl, int) and not hasattr(posterior, "kl"):
            raise TypeError(
                "the posterior has no method kl, so its Evidence must hold the kl, as a float"
            )
        return evidence

    def _train(self, at: At, start: Any, **options: Any) -> Fit:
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

    def _certificate(self, posterior: Any, key: Any, _: Any, compared: Any, *__: Any) -> Any:
        if is_traced((posterior, self.prior, self._traced_delta)):
            raise TypeError("certify works outside jit, vmap and sweep: inside them, use measure")
        kl = self._certain_kl(posterior, self.prior)

        def certify(rows: Rows) -> Certificate:
            with float64():
                evidence = self._evidence(self._measure, wide := to_float64(posterior), rows)
                statistics = self._claim.predictor.statistics(wide)
            ledger, found = self._paying(self.ledger, None), []
            if evidence.draws is not None:
                ledger = self.ledger.comparing(compared or {}).sampling(self._mc_fraction)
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
        """Keep only the statistics that `claim` takes, if the problem has several bounds."""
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
        assumptions = of_statistics(claim, rows, is_sampled=is_sampled)
        return claim.but(assumptions=[*assumptions, *self._trusted(posterior)])

    def divergence(self, posterior: Any, prior: Any) -> Array:
        return super().divergence(posterior, prior) if hasattr(posterior, "kl") else jnp.zeros(())

    def _trusted(self, posterior: Any) -> tuple[str, ...]:
        return super()._trusted(posterior) if hasattr(posterior, "kl") else ()

    def _require_trainable(self, posterior: Any, variables: Any) -> None:
        """Skip the check for a gradient: for a user's statistics, only `minimize` can tell."""


def _require_functions(frozen: Any, **functions: Any) -> None:
    """Raise unless each function takes two arguments, and any `frozen`. Later ones may be None."""
    size, words = (2, "two arguments") if frozen is None else (3, "three arguments, with frozen")
    for place, (name, fn) in enumerate(functions.items()):
        if fn is None and place > 0:
            continue
        if not callable(fn):
            raise TypeError(f"{name} must be a function, got {fn!r:.60}")
        try:
            inspect.signature(fn, follow_wrapped=False).bind(*[None] * size)
        except TypeError as error:
            raise TypeError(
                f"{name} must take {words} ({error}). The second has the layout of data: "
                "for data=(X, y), unpack it with x, y = row"
            ) from None
