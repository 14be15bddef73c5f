"""`Problem`: the objective, the training and the certificate of any posterior."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
from pbjax._rows.splitting import BY_CONTENT
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._calling import (
    as_function,
    require_options,
    statistic_names,
    theorem_of,
    unwrap,
)
from pbjax.certificates._certify import mapped_from, requested_quantity
from pbjax.certificates._claim import Claim, Measurement, Side
from pbjax.certificates._ledger import MC_FRACTION
from pbjax.certificates._record import is_bounded
from pbjax.certificates._theorems import Bound
from pbjax.optimize import Fit, minimize
from pbjax.optimize._stream import Numbers
from pbjax.posteriors._protocol import assumptions_of_trust, divergence
from pbjax.problems._batches import (
    filled_up,
    for_gathering,
    integers_from,
    map_batches,
    one_of_each,
    require_pairs_of_blocks,
    take,
)
from pbjax.problems._draws import DRAWS
from pbjax.problems._leaks import require_unseen
from pbjax.problems._losses import ROWS_AT_ONCE, DrawnLoss, ExpectedLoss, Loss, to_float64
from pbjax.problems._tails import Tail
from pbjax.problems._training import (
    BATCH_SIZE,
    STEPS,
    bound_on,
    default_optimizer,
    in_prior_units,
)

Devices = str | Sequence[Any] | None

FRESH_KEY = "The key was not picked for its result, and the posterior was fixed before the draws."
_UNSEEN = (
    "The prior, the loss, any preprocessing and whatever a draw holds fixed were settled without "
    "those examples, but for the choices charged."
)
_EXACT = "The losses given are each row's exact mean over the posterior, or on the safe side of it."
_EXACT_MOMENTS = "The losses and the squares given are each row's exact means over the posterior."
_MEAN_OF_GROUP = "Each group is one term, with the mean loss of its rows."
_ROW_OF_GROUP = "Each group is one example. The loss is that on one of its rows, picked at random."


class Problem:
    """A bounded loss, rows and a prior. Any posterior trains on it, and is certified by it.

    A posterior is anything with `sample(key)` and `kl(prior)`. Its certificate is about the Gibbs
    predictor, which draws a new hypothesis for each row that it meets.

    Args:
        loss: `loss(h, row)` scores one hypothesis on one row. It is a JAX function.
        data: A pytree of arrays with one entry for each row, or a `Rows`, such as a part of a
            split. A row is the same tree of entries.
        prior: What the posterior's `kl` takes, or a `Mixture` of such. Neither it nor the loss may
            depend on `data`.
        delta: The total probability of failure.
        loss_range: The lowest and highest loss of any hypothesis on any row, seen or not.
        surrogate: A smooth stand-in for the loss, on the same scale. It trains and never certifies.
        bound: An inequality on the mean loss, from `pbjax.bounds` or your own. The statistics of
            `empirical_bernstein`, `unexpected_bernstein` and `split_kl` are measured for you.
        side: "lower" reads the loss as a reward, which is maximised and bounded from below.
        quantity: The name of what is bounded, such as "cost" or "error rate".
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

    Example:
        >>> from pbjax.posteriors import Gaussian
        >>> points = np.random.default_rng(0).normal(2, 0.3, size=1000)
        >>> problem = Problem(lambda h, x: jnp.tanh(h - x) ** 2, points, Gaussian(0.0))
        >>> fit = problem.train(problem.prior, key=jax.random.key(0))
        >>> print(f"{problem.certify(fit.params, key=jax.random.key(0)).bound:.2f}")
        0.12
    """

    def __init__(
        self,
        loss: Loss,
        data: Any,
        prior: Any,
        *,
        delta: float = 0.05,
        loss_range: tuple[float, float] = (0, 1),
        surrogate: Loss | None = None,
        bound: str | Bound = bounds.seeger,
        side: Side | None = None,
        quantity: str | None = None,
        units: str | None = None,
        groups: Any = None,
        choices: Mapping[str, int] | None = None,
        assumptions: Sequence[str] = (),
        mc_fraction: float = MC_FRACTION,
    ) -> None:
        _require_functions(loss=loss, surrogate=surrogate)
        if isinstance(data, Rows) and groups is not None:
            raise ValueError("data is a Rows, which holds its groups: give groups= to pbjax.Rows")
        self.prior = prior
        self._rows = data if isinstance(data, Rows) else Rows(data, groups=groups)
        self._loss: DrawnLoss | ExpectedLoss = DrawnLoss(loss, surrogate)
        self._delta = delta if is_traced(delta) else scalar("delta", delta, OPEN_UNIT)
        self._choices = Ledger.of(0.5, choices=choices).choices
        self._mc_fraction = scalar("mc_fraction", mc_fraction, OPEN_UNIT)
        if isinstance(assumptions, str) or not all(isinstance(a, str) for a in assumptions):
            raise TypeError(f"assumptions must be a list of sentences, got {assumptions!r:.60}")
        bound = _general_bound(bound)
        if theorem_of(bound).of_blocks:
            require_pairs_of_blocks(self._rows)
        self._claim = Claim(
            n=self._rows.n,
            bound=bound,
            side=side or "upper",
            quantity=requested_quantity(bound, quantity, units, loss_range),
            assumptions=tuple(assumptions),
        )
        if side not in (None, self._claim.side):
            raise ValueError(f"side is {side!r}, but the bound has side={self._claim.side!r} set")
        if quantity is None and self._claim.side == "lower" and self._claim.theorem.is_usual:
            self._claim = self._claim.but(quantity=self._claim.quantity._replace(name="reward"))

    @staticmethod
    def exact(
        losses: Loss,
        data: Any,
        prior: Any,
        *,
        delta: float = 0.05,
        loss_range: tuple[float, float] = (0, 1),
        surrogate: Loss | None = None,
        squares: Loss | None = None,
        bound: str | Bound = bounds.seeger,
        side: Side | None = None,
        quantity: str | None = None,
        units: str | None = None,
        groups: Any = None,
        choices: Mapping[str, int] | None = None,
        assumptions: Sequence[str] = (),
    ) -> "Problem":
        """A problem whose expected losses are in closed form. It draws nothing, and needs no key.

        The other arguments are those of `Problem`.

        Args:
            losses: `losses(posterior, rows)` gives each row's mean loss over the posterior, for
                any batch of rows.
            surrogate: A stand-in for `losses` in training, which is called in the same way.
            squares: The same for the squared loss. `empirical_bernstein` and
                `unexpected_bernstein` need it.
        """
        _require_functions(losses=losses, squares=squares)
        problem = Problem(
            losses,
            data,
            prior,
            delta=delta,
            loss_range=loss_range,
            surrogate=surrogate,
            bound=bound,
            side=side,
            quantity=quantity,
            units=units,
            groups=groups,
            choices=choices,
            assumptions=assumptions,
        )
        problem._loss = ExpectedLoss.checked(losses, surrogate, squares, problem._claim)
        return problem

    @property
    def n(self) -> int:
        """The number of independent examples, which are the groups or else the rows."""
        return self._rows.n

    def batch(self, key: Array, size: int = BATCH_SIZE) -> Any:
        """Rows for `objective`, drawn at random so that every example counts the same.

        `objective` may be given the same key.
        """
        examples, rows = jax.random.split(key_for("batch", key))
        picked = jax.random.randint(examples, (count("size", size),), 0, self.n)
        return take(self._rows, one_of_each(self._rows, picked, integers_from(rows)))

    def objective(self, posterior: Any, key: Array | None = None, batch: Any = None) -> Array:
        """The number to minimise. It is a pure function, for `jax.grad` in a loop of your own.

        For the default bound it is −ln(1 − bound), with the surrogate's range mapped to [0, 1].
        That has the bound's minimisers, and keeps its slope where the bound is vacuous.

        Args:
            posterior: A pytree with `sample` and `kl`.
            key: The source of the draws. An exact problem needs none.
            batch: Some rows of the data. By default all are used, a bounded number at a time.
        """
        rows = (self._rows.data, self._rows.weights) if batch is None else (batch, None)
        return self._objective(posterior, self._needed(key), *rows)[0]

    def train(
        self,
        posterior: Any,
        optimizer: optax.GradientTransformation | None = None,
        *,
        key: Array | None = None,
        steps: int = STEPS,
        batch_size: int | None = None,
        devices: Devices = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> Fit:
        """Minimise `objective` with `minimize`. It works under `jit` and `vmap`.

        Args:
            posterior: The start. The prior is a good one, if it has the fields that should train.
            optimizer: Any optax optimiser. The default is Adam, with a rate that warms up to 0.03
                and decays, and that moves a mean in units of the prior's scale. For an exact
                problem without batches it is L-BFGS, in the same units.
            key: The source of the draws and the batches. `certify` may be given the same one.
            steps: The most updates to make.
            batch_size: The examples in one update: by default 250, or all for an exact problem.
            devices: "cpu", "gpu" or a list of JAX devices, which share the rows of each step. By
                default one does. With devices of several processes, each makes the same call.
            checkpoint: A file from which the same call resumes.
            progress: Whether a long run shows a bar.

        Returns:
            A `Fit`, whose `params` is the posterior. Its `traces` has the surrogate's "risk" and
            the "kl" at each step.
        """
        self._trusted(posterior)
        key, steps = self._needed(key), count("steps", steps)
        self._require_slope(posterior)
        is_inner = is_staging() or is_traced((posterior, self.prior, self._rows.data, self._delta))
        if devices is not None and is_inner:
            raise TypeError("devices is for a training outside jit and vmap: sweep takes its own")
        options: Any = {"steps": steps, "checkpoint": checkpoint, "progress": progress}
        with among(devices):
            if batch_size is not None or self._loss.is_sampled:
                size = BATCH_SIZE if batch_size is None else count("batch_size", batch_size)
                # A small sample is repeated, since more draws still cut the gradient's noise.
                options |= {"data": Numbers(self.n, self._loss.is_sampled), "batch_size": size}
                options["key"] = key_for("training", jax.random.key(0) if key is None else key)
                optimizer = optimizer or default_optimizer(posterior, self.prior, steps)
                on_batch = functools.partial(self._on_examples, for_gathering(self._rows))
                return minimize(on_batch, posterior, optimizer, has_aux=True, **options)
            rows = (self._rows.data, self._rows.weights) if is_inner else filled_up(self._rows)
            start, restored = (
                (posterior, lambda x: x) if optimizer else in_prior_units(posterior, self.prior)
            )

            def on_all(point: Any) -> tuple[Array, Any]:
                return self._objective(restored(point), None, *rows)

            fit = minimize(on_all, start, optimizer, has_aux=True, **options)
            return dataclasses.replace(fit, params=restored(fit.params))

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
        """Bound the true mean loss of a posterior, however it was trained, in float64.

        If some rows may be copies, this is the looser of two bounds, as `Rows` describes. The rows
        are read a block at a time, so they may be memory-mapped.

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
        key, draws = self._needed(key), count("draws", draws)
        claim, loss, posterior, kl, ledger = self._prepared(self._claim, posterior, key, compared)

        def certify(claim: Claim, rows: Rows) -> Certificate:
            with among(devices):
                evidence = loss.measure_on_host(posterior, rows, claim, key, draws, progress)
            return claim.certify(dataclasses.replace(evidence, kl=kl), ledger)

        return self._despite_copies(certify, claim)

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
        found = Tail.quantile(self._claim_on_draws(), thresholds, tail)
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
        found = Tail.cvar(self._claim_on_draws(), thresholds, tail)
        return self._certify_tail(found, posterior, key, draws, compared, progress)

    def measure(
        self, posterior: Any, *, key: Array | None = None, draws: int = DRAWS
    ) -> Measurement:
        """The risk and the KL, as `certify` takes them, but under `jit`, `vmap` or `sweep`.

        A sweep whose cells return this certifies its winner. A loss that leaves its range makes
        the risk NaN. The arguments are those of `certify`.
        """
        claim, draws = self._claim_for(posterior), count("draws", draws)
        source: Any = None if self._needed(key) is None else key_for("measurement", key)
        countings, data = self._countings(claim), self._rows.data

        def found(posterior: Any, key: Any, draws: int = 1) -> tuple[list[Any], Any]:
            with jax.default_matmul_precision("highest"):
                kl = self._kl(to_float64(posterior), to_float64(self.prior))
                each = [self._loss.measure(posterior, rows, c, key, draws) for c, rows in countings]
            has_left_range = jnp.array([left for _, left in each]).any()
            return [dataclasses.replace(evidence, kl=kl) for evidence, _ in each], has_left_range

        posterior = self._loss.in_precision(posterior)
        self._require_unseen(self._loss, posterior)
        (evidence, *on_originals), has_left_range = found(posterior, source, draws)
        return Measurement(
            evidence,
            posterior,
            claim,
            tuple(self._choices.items()),
            self._mc_fraction,
            _has_left_range=has_left_range,
            _of_posterior=lambda other: found(other, jax.random.key(0)),
            _on_originals=on_originals[0] if on_originals else None,
            _originals=countings[1][0].n if on_originals else None,
            _traced_rows=(data, self._rows._may_be_copies) if is_traced(data) else None,
        )

    def __repr__(self) -> str:
        kind = "sampled" if self._loss.is_sampled else "exact"
        claim = self._claim
        return (
            f"{type(self).__name__}({claim.side} bound on the {kind} {claim.quantity.name} by "
            f"{claim.theorem.name}, n={self.n:,}, delta={self._delta})"
        )

    def _prepared(
        self, claim: Claim, posterior: Any, key: Array | None, compared: Mapping[str, int] | None
    ) -> tuple[Claim, Any, Any, np.ndarray, Ledger]:
        """The claim with its assumptions, the loss and posterior to measure, the KL and ledger."""
        claim = self._claim_for(posterior, claim)
        if is_traced((posterior, self.prior, self._rows.data, self._delta, key)):
            raise TypeError("certify works outside jit, vmap and sweep: inside them, use measure")
        ledger = Ledger.of(self._delta, choices=self._choices)
        if self._loss.is_sampled:
            ledger = ledger.sampling(self._mc_fraction, compared=compared)
        loss = self._loss.certifiable(posterior, self._rows)
        claim = claim.but(assumptions=[*claim.assumptions, *loss.assumptions])
        posterior = loss.in_precision(posterior)
        with loss.precision():
            self._require_unseen(loss, loss.in_precision(posterior))
        prior, ledger = self._picked_prior(posterior, ledger)
        with float64():
            kl = np.asarray(
                compile_for(lambda: self._kl(to_float64(posterior), to_float64(prior)))()
            )
        scalar("the posterior's KL", kl, KL)
        return claim, loss, posterior, past_rounding(kl, up=True), ledger

    def _claim_on_draws(self) -> Claim:
        """The problem's claim, if the losses of single draws can be certified in its place."""
        own, theorem = self._claim, self._claim.theorem
        if not self._loss.is_sampled:
            need = "the losses of drawn hypotheses: use Problem, and not Problem.exact"
        elif own.side != "upper":
            need = "a loss: negate the reward, and leave out side"
        elif not theorem.is_usual or theorem.is_custom or "size" in theorem.fixed:
            need = (
                f"independent examples and a bound of its own, so it cannot use {theorem.name!r}: "
                "if yours are independent, certify this posterior on a Problem with the default "
                "bound"
            )
        else:
            return own
        raise ValueError(f"a quantile or a CVaR needs {need}")

    def _certify_tail(
        self,
        tail: Tail,
        posterior: Any,
        key: Array,
        draws: int,
        compared: Mapping[str, int] | None,
        progress: bool,
    ) -> Certificate:
        key, draws = self._needed(key), count("draws", draws)
        claim, loss, posterior, kl, ledger = self._prepared(tail.claim, posterior, key, compared)

        def certify(claim: Claim, rows: Rows) -> Certificate:
            evidence = loss.means_on_host(tail.sums, posterior, rows, claim, key, draws, progress)
            return tail.certify(claim, dataclasses.replace(evidence, kl=kl), ledger)

        return self._despite_copies(certify, claim)

    def _countings(self, claim: Claim) -> list[tuple[Claim, Rows]]:
        """The claim on all rows, and on the originals too if copies would make that one false."""
        originals = self._rows.countings[1:] if self._may_count_copies else []
        return [
            (claim, self._rows),
            *((claim.but(n=c.n), self._rows._take(c.rows)) for c in originals),
        ]

    @property
    def _may_count_copies(self) -> bool:
        """If so, they need the second bound. A risk given the past allows for them by itself.

        That fails if it must be the same at every step, or if a split gave the prior their twins.
        """
        drift = inspect.signature(self._claim.bound).parameters.get("drift")
        may_drift = "given the past" in self._claim.theorem.quantity and (
            not drift or drift.default
        )
        is_harmless = may_drift and BY_CONTENT not in self._rows.assumptions
        return not is_harmless and self._rows.is_original is not None

    def _despite_copies(
        self, certify: Callable[[Claim, Rows], Certificate], claim: Claim
    ) -> Certificate:
        if not self._may_count_copies:
            return certify(claim, self._rows)
        return self._rows.certified(lambda c: certify(claim.but(n=c.n), self._rows._take(c.rows)))

    def _on_examples(self, rows: Rows, posterior: Any, examples: Array, key: Array) -> Any:
        """The objective on one row of each of these examples."""
        if rows.groups is not None:
            picks, key = jax.random.split(key)
            examples = one_of_each(rows, examples, integers_from(picks))
        return self._objective(posterior, key, by_rows(take(rows, examples)))

    def _objective(
        self, posterior: Any, key: Any, data: Any, weights: Any = None
    ) -> tuple[Array, dict[str, Array]]:
        """The objective on a batch or on weighted rows, with the figures that a training traces."""
        if weights is None:
            losses = self._loss.for_training(posterior, jax.tree.map(jnp.asarray, data), key)
            weights = np.array(1 / len(losses.first))
        else:

            def part(rows: Any, number: Array) -> Any:
                own: Any = None if key is None else jax.random.fold_in(key, number)
                return self._loss.for_training(posterior, rows, own)

            losses = map_batches(data, part, BATCH_SIZE if self._loss.is_sampled else ROWS_AT_ONCE)
        kl, shares = self._kl(posterior, self.prior), jnp.asarray(weights, losses.first.dtype)
        delta = self._delta * (1 - self._mc_fraction * self._loss.is_sampled)
        delta /= float(Ledger.of(0.5, choices=self._choices).combinations)
        # The bound on the originals is nearly always the looser, so its n weighs the KL.
        n = (
            max(1, int(np.sum(np.asarray(self._rows.is_original))))
            if self._may_count_copies
            else self.n
        )
        value = bound_on(losses, shares, kl, self._claim.but(n=n), delta)
        return value, {"risk": jnp.sum(shares * losses.first), "kl": kl}

    def _kl(self, posterior: Any, prior: Any) -> Array:
        kl = divergence(posterior, prior)
        if jnp.shape(kl) != ():
            raise ValueError(f"the posterior's kl must be one number, got shape {jnp.shape(kl)}")
        return jnp.asarray(kl)

    def _picked_prior(self, posterior: Any, ledger: Ledger) -> tuple[Any, Ledger]:
        """The prior to certify against, and the ledger with anything that picking it costs."""
        return self.prior, ledger

    def _claim_for(self, posterior: Any, claim: Claim | None = None) -> Claim:
        """The problem's own claim, or this one, with all that it assumes."""
        claim, is_sampled = claim or self._claim, self._loss.is_sampled
        if is_sampled and not claim.theorem.bounded_risk:
            raise ValueError(
                f"{claim.theorem.name} needs Problem.exact: no number of draws bounds the mean of "
                "a loss that has no limit"
            )
        options = unwrap(claim.bound)[2]
        assumptions = [
            *self._assumptions(claim),
            *claim.assumptions,
            FRESH_KEY if is_sampled else _EXACT_MOMENTS if claim.theorem.statistics else _EXACT,
            *claim.theorem.assumptions(options, is_sampled=is_sampled, side=claim.side),
            *self._trusted(posterior),
        ]
        return claim.but(assumptions=assumptions, rounding=self._loss.rounding)

    def _assumptions(self, claim: Claim) -> list[str]:
        """Those about the rows, the loss and the prior."""
        theorem, (low, high) = claim.theorem, claim.quantity.ends
        sampling = self._rows.assumptions
        if not theorem.is_usual:
            grouped = _ROW_OF_GROUP if theorem.risk_name else _MEAN_OF_GROUP
            mapped = [mapped_from(claim.quantity)] * ((low, high) != (0, 1))
            # A random split keeps the prior from the bound's rows only if they are independent.
            kept = sampling if BY_CONTENT in sampling else sampling[1:]
            sampling = [
                *kept,
                theorem.sampling,
                *mapped,
                *[grouped] * (self._rows.groups is not None),
            ]
        bounded = f"The loss lies in [{low!r}, {high!r}] for every hypothesis and row, seen or not."
        return [*sampling, *[bounded] * is_bounded(claim.quantity.range), _UNSEEN]

    def _trusted(self, posterior: Any) -> tuple[str, ...]:
        """What is assumed of the posterior's code. It raises if that is no posterior to certify."""
        return assumptions_of_trust(posterior, self.prior, is_sampled=self._loss.is_sampled)

    def _require_unseen(self, loss: DrawnLoss | ExpectedLoss, posterior: Any) -> None:
        """Only a bound on sample compression pays for hypotheses that are built from the rows."""
        if self._claim.theorem.is_custom or not unwrap(self._claim.bound)[2].get("size"):
            require_unseen(loss.program(posterior, self._rows), self._rows)

    def _needed(self, key: Array | None) -> Any:
        if key is None and self._loss.is_sampled:
            raise TypeError("this problem draws hypotheses, so it needs a key: jax.random.key(0)")
        return None if key is None else one_key(key)

    def _require_slope(self, posterior: Any) -> None:
        """Without one, a training would only shrink the KL, and look as if it had converged."""
        leaves, layout = trees.flatten(posterior)
        chosen = np.flatnonzero(layout.are_floating(leaves)).tolist()
        if not chosen:
            raise TypeError(
                f"the {type(posterior).__name__} holds no floating-point leaf to train: a "
                "posterior of your own must be a pytree, such as a NamedTuple, and an Adapter "
                "needs build="
            )

        def losses(floating: list[Array]) -> Array:
            new = dict(zip(chosen, floating, strict=True))
            point = layout.build([new.get(k, leaf) for k, leaf in enumerate(leaves)])
            rows = jax.tree.map(jnp.asarray, take(self._rows, np.arange(min(2, len(self._rows)))))
            return self._loss.for_training(point, rows, jax.random.key(0)).first

        if not has_slope(losses, [leaves[k] for k in chosen]):
            raise ValueError(
                "the loss has no gradient with respect to the posterior, as a 0/1 loss has none: "
                "give the problem a smooth surrogate"
            )


def _require_functions(**functions: Any) -> None:
    """The first must be a function of two arguments, and the others may also be None."""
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


def _general_bound(given: str | Bound) -> Bound:
    bound = as_function(given)
    theorem = theorem_of(bound)
    if theorem.certify_with:
        raise ValueError(
            f"give the bound {theorem.certify_with}, and the problem trains on "
            f"{theorem.name} by itself"
        )
    if theorem.general:
        require_options(bound)
    if not theorem.general or set(statistic_names(bound)) - set(theorem.statistics):
        raise ValueError(
            "a problem needs a bound that holds for any posterior, from its losses on the sample "
            f"and its KL, unlike {theorem.name}: measure that one's figures for pbjax.certify. "
            "For the largest losses, see certify_quantile and certify_cvar"
        )
    return bound
