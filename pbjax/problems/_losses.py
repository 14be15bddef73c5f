"""The two kinds of loss: one that scores drawn hypotheses, and one whose mean is in closed form.

Each gives a batch's losses for training, and the evidence for a certificate. Evidence comes in two
ways: `measure` may be traced, and `measure_on_host` names the row that is at fault.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._jaxpr.compilation import compile_for
from pbjax._jaxpr.programs import Program, is_staging
from pbjax._numerics import trees
from pbjax._numerics.arrays import floats, generator_for, key_for, past_rounding, poison
from pbjax._numerics.checks import is_traced
from pbjax._numerics.precision import float64, is_narrow
from pbjax._numerics.reduction import capacity
from pbjax._numerics.sharing import by_rows
from pbjax._rows import Rows
from pbjax.certificates._claim import PRODUCTS, SUMS, Claim, Evidence, Rounding
from pbjax.problems._draws import (
    Draws,
    Fixed,
    Integers,
    Subsample,
    in_passes,
    integers_from,
    map_batches,
    one_of_each,
    others,
    purpose_of,
    take,
    total_draws,
    with_score_gradient,
)
from pbjax.problems._ensemble import Ensemble

Loss = Callable[[Any, Any], Any]
Measured = tuple[Evidence, Array]  # without the KL, and whether a loss was seen outside its range

ROWS_AT_ONCE = 4096
OVERFLOW = "keep the draws, their products with the row and each step of the loss finite"
_SLACK = 1e-6  # the share of its range by which rounding may take a loss outside it
_CHEAP_TO_DRAW = 1024  # numbers. In training, a larger hypothesis is drawn once for a batch.


class Losses(NamedTuple):
    """Each row's loss (`first`) and squared loss (`second`), or their means over the posterior."""

    first: Any
    second: Any


def to_float64(tree: Any) -> Any:
    """The tree with its floating-point arrays in float64, if that is enabled."""
    return trees.mapped(_widened, tree, where=_is_float) if jax.enable_x64.value else tree


def _widened(x: Any) -> Any:
    """A float64 copy of an array. Given the original, JAX could reuse a float32 copy of it."""
    if isinstance(x, Array) and not is_traced(x) and not is_staging():
        return jax.device_put(np.asarray(x, np.float64))  # which compiles nothing
    return x.astype(np.float64)


def _is_float(x: Any) -> bool:
    return isinstance(x, Array | np.ndarray | np.generic) and jnp.issubdtype(x.dtype, jnp.floating)


def shortfall(losses: Any, claim: Claim) -> Any:
    """Rescale losses, or rewards for a lower bound, to [0, 1] with 0 as the best value."""
    low, high = claim.quantity.ends
    return (losses - low if claim.side == "upper" else high - losses) / (high - low)


def least_shortfall(claim: Claim) -> float:
    """The least value of `shortfall`, which is 0 unless the loss has no limit at its best end."""
    return 0 if claim.risk_limits == (0, 1) else -math.inf


def is_unlimited(claim: Claim) -> bool:
    """Whether the theorem takes the losses as they are, with no limit at their worst end."""
    return claim.risk_limits != (0, 1) and not claim.theorem.one_limit


def squared_shortfall(losses: Losses, claim: Claim) -> Any:
    """Each row's expected square of `shortfall`, clipped to the values that it can take."""
    low, high = claim.quantity.ends
    best = low if claim.side == "upper" else high
    square = (losses.second - 2 * best * losses.first + best**2) / (high - low) ** 2
    return square.clip(0, 1 - least_shortfall(claim))


class DrawnLoss:
    """A loss that is estimated by drawing hypotheses, with more options than `Problem` has for it.

    Give it to `Problem` in place of the loss's function.

    Args:
        loss: `loss(hypothesis, row)`. For `on_rows` it may be any such function.
        surrogate: A smooth stand-in for training, which is called in the same way.
        outputs: If the surrogate needs a whole batch, `outputs(hypothesis, row)` gives one row's
            scores. The call is then `surrogate(scores, batch)`, with a loss for each row.
        sharper: A surrogate that is closer to the loss, for `Problem.anneal`.
        dtype: The name of the floating-point type in which a certificate draws and scores, as for
            a model that is deployed in it. The loss must then give a NaN its worst value itself.
            The default is float64, or float32 if the loss runs in nothing wider.
    """

    is_sampled, rows_at_once = True, 250
    assumptions: tuple[str, ...] = ()

    def __init__(
        self,
        loss: Loss,
        *,
        surrogate: Loss | None = None,
        outputs: Loss | None = None,
        sharper: Loss | None = None,
        dtype: str | None = None,
    ) -> None:
        self.loss, self.surrogate, self.outputs, self.dtype = loss, surrogate, outputs, dtype
        self.sharper = sharper or surrogate

    def on_rows(
        self,
        posterior: Any,
        rows: Rows,
        *,
        key: Array,
        passes: int = 1,
        picks: np.random.Generator | None = None,
        checked: bool = False,
        progress: bool = False,
    ) -> np.ndarray:
        """Evaluate `loss` on each row `passes` times with new draws, as a rows × passes array.

        Args:
            posterior: What draws the hypotheses. `Fixed` always draws one.
            picks: A NumPy generator. If given, each group of rows is scored once per pass, on a row
                picked at random, and the result is groups × passes.
            checked: Whether a result is NaN where a draw or a product has overflowed.
        """
        options: Any = {}
        n, convert = len(rows), self.in_precision
        if picks is not None and rows.groups is not None:
            n, options = rows.n, {"rows_for": lambda x: one_of_each(rows, x, picks.integers)}
        with self.precision():
            like = convert(take(rows.data, [0]))
            draws = Draws(self.loss, convert(posterior), like, checked=checked)
            key, options = key_for("rows", key), options | {"convert": convert}
            batches = [*in_passes(draws, rows.data, n, n * passes, key, progress, **options)]
        numbers, results = map(np.concatenate, zip(*batches, strict=True))
        examples = numbers if picks is None or rows.groups is None else rows.groups[numbers]
        order = np.argsort(examples, kind="stable")
        return results[order].reshape(n, passes, *results.shape[1:])

    def _wrapped(self, wrap: Callable[[Any], Any]) -> Self:
        """Return a copy with `wrap` applied to each function of a hypothesis, or to its None."""
        own = copy.copy(self)
        own.loss, own.outputs = wrap(self.loss), wrap(self.outputs)
        if not self.outputs:
            own.surrogate, own.sharper = wrap(self.surrogate), wrap(self.sharper)
        return own

    def rounding(self, claim: Claim) -> Rounding:
        """Return limits on the rounding error in the sampled risk, the statistics and the KL."""
        if least_shortfall(claim) < 0:  # terms of both signs can cancel
            return PRODUCTS
        return SUMS._replace(absolute_kl=0) if self.dtype else PRODUCTS._replace(absolute=0)

    def certifiable(self, posterior: Any, rows: Rows) -> "DrawnLoss":
        """Return the loss to certify with: this one, or a float32 version if float64 fails."""
        if self.dtype:
            return self
        try:
            with float64():
                like = to_float64(take(rows.data, np.zeros(1, int)))
                Draws(_one_number("loss", self.loss), to_float64(posterior), like)
        except TypeError:  # one that has another cause comes again in float32
            with jax.enable_x64(False):
                Rows(rows.data)  # what was checked with 64-bit types may overflow without them
            return NarrowLoss(self.loss)
        return self

    def program(self, posterior: Any, rows: Rows) -> Program:
        """Trace the loss on one row into a `Program` that takes the hypothesis as an argument."""
        row, found = self.in_precision(take(rows.data, 0)), []
        jax.eval_shape(
            lambda: found.append(_program(self.loss, posterior.sample(jax.random.key(0)), row))
        )
        return found[0]

    def precision(self) -> contextlib.AbstractContextManager:
        """Return a context manager that sets the precision of a certificate's losses."""
        return jax.default_matmul_precision("highest") if self.dtype else float64()

    def in_precision(self, tree: Any) -> Any:
        """Cast a posterior or a batch to the precision in which a certificate's losses are found.

        The KL is then that of the very numbers from which hypotheses are drawn.
        """
        if self.dtype is None:
            return to_float64(tree)
        return trees.mapped(
            lambda x: x.astype(self.dtype),
            tree,
            where=lambda x: _is_float(x) and x.itemsize > np.dtype(self.dtype).itemsize,
        )

    def for_training(self, posterior: Any, batch: Any, key: Array) -> Losses:
        """Return each row's surrogate loss under a posterior draw, with an unbiased gradient."""
        fn = _one_number("surrogate" if self.surrogate else "loss", self.surrogate or self.loss)
        losses, outputs, surrogate = None, self.outputs, self.surrogate
        if outputs and surrogate:
            scores = Draws(outputs, posterior, batch)(batch, key, shared=True)
            losses = _for_each_row("surrogate", surrogate, scores, batch)

            def fn(hypothesis: Any, row: Any) -> Array:
                """Compute one row's loss under a surrogate that also reads the batch's scores."""
                own, others = (outputs(hypothesis, row), row), (lax.stop_gradient(scores), batch)
                joined = jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), own, others)
                return surrogate(*joined)[0]

        if (scored := with_score_gradient(fn, posterior, batch, key)) is not None:
            losses = scored
        elif losses is None:
            draws = Draws(fn, posterior, batch)
            is_costly = draws.real_draws > _CHEAP_TO_DRAW or draws.program.has_convolution
            (losses,) = floats(draws(batch, key, shared=is_costly))
        return Losses(losses, losses**2)

    def smooth(self, hypothesis: Any, batch: Any) -> Array:
        """Return each row's loss under one hypothesis, by the sharpest surrogate that it has."""
        if self.outputs and self.sharper:
            scores = jax.vmap(functools.partial(self.outputs, hypothesis))(batch)
            return _for_each_row("surrogate", self.sharper, scores, batch)
        fn = _one_number("surrogate" if self.sharper else "loss", self.sharper or self.loss)
        return floats(jax.vmap(lambda row: fn(hypothesis, row))(batch))[0]

    def measure(
        self, posterior: Any, rows: Rows, claim: Claim, key: Array, least: int | Subsample
    ) -> Measured:
        """Sample the risk under `jit`, and flag any loss out of range, which makes it NaN."""
        draws, total = self._draws(posterior, rows, claim), total_draws(least, rows.n)
        size = min(draws.batch_size, total)
        batches, last = -(-total // size), (total - 1) % size + 1

        def add_batch(number: Array, carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
            first, sums, has_left = carry
            keys = jax.random.split(jax.random.fold_in(key, number), 4)
            examples = (first + jnp.arange(size)) % rows.n
            if isinstance(least, Subsample):
                examples = jax.random.randint(key_for("examples", keys[3]), (size,), 0, rows.n)
            numbers = _rows_for(examples, rows, claim, *map(integers_from, keys[:3]))
            (losses,) = floats(draws(self.in_precision(take(rows.data, numbers)), keys[3]))
            terms = terms_of(jnp.where(_is_within(losses, claim), losses, jnp.nan), claim)
            counts = jnp.arange(size) < jnp.where(number == batches - 1, last, size)
            sums = jax.tree.map(lambda s, x: s + jnp.sum(x, where=counts, dtype=float), sums, terms)
            return (first + size) % rows.n, sums, has_left | _has_left_range(losses, claim)

        zeros = {name: jnp.zeros(()) for name in ("risk", *claim.theorem.statistics)}
        start = jnp.array(0), zeros, jnp.array(False)
        _, sums, has_left = lax.fori_loop(0, batches, add_batch, start)
        # Real draws cannot take over inside a trace, and only a run in float64 gives a certificate.
        is_sound = draws.is_faithful() if jax.enable_x64.value else True
        means = {name: poison(x / float(total), is_sound) for name, x in sums.items()}
        return sampled_evidence(means, total, claim), has_left

    def measure_on_host(
        self,
        posterior: Any,
        rows: Rows,
        claim: Claim,
        key: Array,
        least: int | Subsample,
        progress: bool,
        sums_of: Callable[[np.ndarray, np.ndarray], dict[str, Any]] | None = None,
    ) -> Evidence:
        """Sample the risk and statistics for a certificate. Raise if a loss is out of range.

        `sums_of(losses, row_numbers)` may give one batch's total for each of them, by name. It
        then checks the losses itself.
        """

        def usual(losses: np.ndarray, numbers: np.ndarray) -> dict[str, Any]:
            require_within(losses, numbers, claim)
            return {name: x.sum() for name, x in terms_of(losses, claim).items()}

        purpose, total = purpose_of("the posterior", posterior), total_draws(least, rows.n)
        integers = generator_for(f"rows of {purpose}", key).integers
        key, sums = key_for(f"draws 0 of {purpose}", key), collections.Counter[str]()
        one_pass = total if (is_some := isinstance(least, Subsample)) else rows.n

        def rows_for(examples: np.ndarray) -> np.ndarray:
            examples = integers(rows.n, size=len(examples)) if is_some else examples
            return _rows_for(examples, rows, claim, integers, integers, integers)

        is_random = is_some or rows.groups is not None or _needs_pairs(claim)
        options: Any = {"rows_for": rows_for if is_random else None, "convert": self.in_precision}
        with self.precision():
            draws = self._draws(self.in_precision(posterior), rows, claim)
            for numbers, found in in_passes(
                draws, rows.data, one_pass, total, key, progress, **options
            ):
                sums.update((sums_of or usual)(found.astype(np.float64), rows.index[numbers]))
        return sampled_evidence({name: x / total for name, x in sums.items()}, total, claim)

    def of_hypothesis(self, hypothesis: Any, rows: Rows, claim: Claim) -> np.ndarray:
        """Return one hypothesis's loss on each row, mapped to [0, 1]. Raise if out of range.

        For an `Ensemble`, there is a column for each of its hypotheses.
        """
        one, fn = copy.copy(self), _one_number("loss", self.loss)
        is_stack = isinstance(hypothesis, Ensemble)
        one.loss = (lambda stack, row: stack.each(fn, row)) if is_stack else fn
        options: Any = {"key": jax.random.key(0), "checked": self._hides_nan}
        losses = one.on_rows(Fixed(hypothesis), rows, **options)[:, 0].astype(np.float64)
        require_within(losses, np.broadcast_to(rows.index, losses.T.shape).T, claim)
        return terms_of(losses, claim)["risk"]

    @property
    def _hides_nan(self) -> bool:
        """Whether the loss function might turn a NaN among its inputs into a loss of 0."""
        return self.dtype is None

    def _draws(self, posterior: Any, rows: Rows, claim: Claim) -> Draws:
        """Build the `Draws` that samples the loss: on row pairs if the bound needs a variance."""
        fn, first = _one_number("loss", self.loss), np.zeros((1, 2) if _needs_pairs(claim) else 1)
        like = self.in_precision(take(rows.data, first.astype(int)))

        def of_pair(hypothesis: Any, pair: Any) -> Array:
            return jax.vmap(lambda row: fn(hypothesis, row))(pair)

        scored = of_pair if _needs_pairs(claim) else fn
        return Draws(scored, posterior, like, checked=self._hides_nan)


class NarrowLoss(DrawnLoss):
    """A loss that runs only in float32, so that the certificate is about the float32 predictor."""

    assumptions = (
        "Hypotheses are drawn and scored in float32, as the loss runs in no wider type.",
    )

    @contextlib.contextmanager
    def precision(self) -> Iterator[None]:
        with jax.enable_x64(False), jax.default_matmul_precision("highest"):
            yield

    def in_precision(self, tree: Any) -> Any:
        floating, rebuilt = trees.partition(tree)
        return rebuilt(
            {k: np.asarray(x, np.float32) for k, x in floating.items() if not is_narrow(x)}
        )


@dataclasses.dataclass(frozen=True)
class ExpectedLoss:
    """A loss whose posterior mean has a closed form, with an optional surrogate and mean square."""

    losses: Loss
    surrogate: Loss | None
    squares: Loss | None
    rows_at_once: int = ROWS_AT_ONCE

    is_sampled = False
    assumptions = ()

    def _wrapped(self, wrap: Callable[[Any], Any]) -> Self:
        """Return a copy with `wrap` applied to each function of a posterior, or to its None."""
        functions = {k: wrap(getattr(self, k)) for k in ("losses", "surrogate", "squares")}
        return dataclasses.replace(self, **functions)

    def require_statistics(self, claim: Claim) -> None:
        """Raise unless the expected loss and squared loss give every statistic the bound needs."""
        theorem = claim.theorem
        for name, statistic in theorem.statistics.items():
            if statistic.of_moments is None:
                raise ValueError(f"{theorem.name} needs {name}, which no expected loss gives")
            if self.squares is None:
                raise ValueError(f"{theorem.name} needs squares, each row's expected squared loss")

    def rounding(self, claim: Claim) -> Rounding:
        """Return limits on the rounding error in the exact risk, the statistics and the KL."""
        # A range far from 0 costs digits. So does a variance, which is a difference of moments.
        low, high = claim.quantity.ends
        offset = max(1.0, abs(low) / (high - low), abs(high) / (high - low))
        has_moments = bool(claim.theorem.statistics)
        return PRODUCTS._replace(
            absolute=4e-9 * offset**2 if has_moments else PRODUCTS.absolute * offset
        )

    def certifiable(self, posterior: Any, rows: Rows) -> Self:
        """Return the loss to certify with: this one, as a closed form has no float32 fallback."""
        return self

    def program(self, posterior: Any, rows: Rows) -> Program:
        """Trace the expected losses and squares into a `Program` of the posterior's arrays."""
        batch = to_float64(take(rows.data, np.arange(min(len(rows), ROWS_AT_ONCE))))
        return _program(self._expected, posterior, batch)

    def precision(self) -> contextlib.AbstractContextManager:
        """Return a context manager that enables float64, for computing a certificate's losses."""
        return float64()

    def in_precision(self, tree: Any) -> Any:
        """Cast a posterior or a batch to float64."""
        return to_float64(tree)

    def for_training(self, posterior: Any, batch: Any, key: Array | None = None) -> Losses:
        """Each row's expected surrogate loss."""
        if self.surrogate is None:
            return Losses(*floats(*self._expected(posterior, batch)))
        (losses,) = floats(_for_each_row("surrogate", self.surrogate, posterior, batch))
        return Losses(losses, losses**2)

    def measure(self, posterior: Any, rows: Rows, claim: Claim, *_: Any) -> Measured:
        """Compute the exact risk in `jit`, and flag any loss out of range, which makes it NaN."""
        found = map_batches(
            rows.data, lambda x, _: self._safe(posterior, x, claim), self.rows_at_once
        )
        within = found._replace(
            first=jnp.where(_is_within(found.first, claim), found.first, jnp.nan)
        )
        evidence = _exact_evidence(within, jnp.asarray(rows.weights), claim)
        return evidence, _has_left_range(found.first, claim)

    def measure_on_host(self, posterior: Any, rows: Rows, claim: Claim, *_: Any) -> Evidence:
        """Compute the exact risk and statistics in float64. Raise if a loss is out of range."""
        with float64():
            # The last block is filled up, so that all have one shape, as have like tables.
            size = min(self.rows_at_once, ROWS_AT_ONCE, capacity(len(rows)))
            starts, posterior = range(0, len(rows), size), to_float64(posterior)

            def block(start: int) -> Any:
                return to_float64(take(rows.data, np.arange(start, start + size) % len(rows)))

            run = compile_for(lambda x: self._safe(posterior, by_rows(x), claim), block(0))
            parts = zip(*(jax.device_get(run(block(start))) for start in starts), strict=True)
            found = Losses(*(np.concatenate(x, dtype=np.float64)[: len(rows)] for x in parts))
            require_within(found.first, rows.index, claim)
            if self.squares and (short := ~_could_be_square(found, claim)).any():
                raise ValueError(
                    f"squares is {found.second[short][0]} in row {rows.index[short][0]}, which is "
                    f"no expected square of a loss whose mean is {found.first[short][0]}"
                )
            return jax.tree.map(float, _exact_evidence(found, rows.weights, claim))

    def _safe(self, posterior: Any, batch: Any, claim: Claim) -> Losses:
        """Return a batch's expected `Losses`, rounding low-precision ones to loosen the bound."""
        first, second = found = self._expected(posterior, to_float64(batch))
        if claim.theorem.statistics and jax.enable_x64.value and any(map(is_narrow, found)):
            raise ValueError(
                f"{claim.theorem.name} takes a difference of moments, which needs float64: let "
                "losses and squares follow the type of their arguments, with dtype=float"
            )
        limits = claim._limits_on(claim.quantity.ends)
        return Losses(
            *floats(past_rounding(first, up=claim.side == "upper", limits=limits), second)
        )

    def _expected(self, posterior: Any, batch: Any) -> Losses:
        first = _for_each_row("losses", self.losses, posterior, batch)
        if self.squares is None:
            return Losses(first, floats(first)[0] ** 2)
        return Losses(first, _for_each_row("squares", self.squares, posterior, batch))


def _program(fn: Loss, tree: Any, rows: Any) -> Program:
    """Trace `fn(tree, rows)` into a `Program`, with the float and traced arrays as arguments."""
    leaves, layout = trees.flatten(tree)
    free = {k: x for k, x in enumerate(leaves) if _is_float(x) or is_traced(x)}
    shapes = {k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in free.items()}

    def with_arrays(arrays: dict[int, Array], rows: Any) -> Any:
        return fn(layout.build([arrays.get(k, x) for k, x in enumerate(leaves)]), rows)

    return Program.of(with_arrays, shapes, rows)


def _exact_evidence(losses: Losses, weights: Any, claim: Claim) -> Evidence:
    """Compute the empirical risk and the bound's statistics from each row's expected losses.

    Rows are averaged with `weights`. That is safe for the squared losses too, since the square of a
    group's mean loss is at most the mean of its rows' squared losses.
    """
    if is_unlimited(claim):
        return Evidence(_mean_rounded_up(losses.first, weights))
    mean = (weights * shortfall(losses.first, claim).clip(least_shortfall(claim), 1)).sum()
    squares = squared_shortfall(losses, claim)
    square = poison((weights * squares).sum(), _could_be_square(losses, claim).all())
    statistics = {
        name: of_moments(mean, square, claim.n)
        for name, statistic in claim.theorem.statistics.items()
        if (of_moments := statistic.of_moments)
    }
    return Evidence(mean if claim.side == "upper" else 1 - mean, statistics=statistics)


def _mean_rounded_up(losses: Any, weights: Any) -> Any:
    """The weighted mean of unbounded losses, rounded up to cover cancellation between signs."""
    return (weights * (losses + PRODUCTS.relative * abs(losses))).sum()


def _could_be_square(losses: Losses, claim: Claim) -> Any:
    slack = _SLACK * max(map(abs, claim.quantity.ends)) ** 2
    return losses.second >= losses.first**2 * (1 - _SLACK) - slack


def terms_of(losses: Any, claim: Claim) -> dict[str, Any]:
    """Compute the per-draw terms that average to the empirical risk and the bound's statistics."""
    first, second = losses.T if _needs_pairs(claim) else (losses, losses)
    low, high = claim.quantity.ends
    own, other = (shortfall(x, claim).clip(least_shortfall(claim), 1) for x in (first, second))
    statistics = claim.theorem.statistics.items()
    terms = {k: s.term(own, other, claim.options) if s.term else own**2 for k, s in statistics}
    return {"risk": ((first - low) / (high - low)).clip(*claim.risk_limits), **terms}


def sampled_evidence(means: dict[str, Any], draws: int, claim: Claim) -> Evidence:
    """Turn the means of `terms_of` over so many draws into `Evidence`."""
    statistics = dict(means)
    risk = statistics.pop("risk")
    for name, statistic in claim.theorem.statistics.items():
        if statistic.of_moments and not statistic.term:
            mean = risk if claim.side == "upper" else 1 - risk
            statistics[name] = statistic.of_moments(mean, means[name], draws)
    return Evidence(risk, statistics=statistics, draws=draws)


def _needs_pairs(claim: Claim) -> bool:
    return any(statistic.needs_pairs for statistic in claim.theorem.statistics.values())


def _rows_for(examples: Any, rows: Rows, claim: Claim, *integers: Integers) -> Any:
    """Return a random row index from each of `examples`, which index independent groups of rows.

    If the bound takes a variance, each is paired with a row of another group. Using one row in
    place of its group's mean can only raise a statistic, by Jensen's inequality.
    """
    numbers = one_of_each(rows, examples, integers[0])
    if not _needs_pairs(claim):
        return numbers
    beside = one_of_each(rows, others(rows, examples, integers[1]), integers[2])
    return (jnp if is_traced(beside) else np).stack([numbers, beside], axis=1)


def _is_within(losses: Any, claim: Claim) -> Any:
    (low, high), (least, most) = claim.quantity.ends, claim.risk_limits
    mapped = (losses - low) / (high - low)
    return (mapped >= least - _SLACK) & (mapped <= most + _SLACK) & (abs(mapped) < math.inf)


def _has_left_range(losses: Array, claim: Claim) -> Array:
    return jnp.any(~_is_within(losses, claim) & ~jnp.isnan(losses))


def require_within(losses: np.ndarray, numbers: np.ndarray, claim: Claim) -> None:
    """Raise unless the losses lie in their range, and name the row of one that does not."""
    if (outside := ~_is_within(losses, claim)).any():
        value, row = losses[outside][0], numbers[outside][0]
        low, high = claim._limits_on(claim.quantity.ends)
        remedy = OVERFLOW if math.isnan(value) else "clip it, or widen the range"
        raise ValueError(
            f"the loss is {value} in row {row}, outside loss_range, [{low}, {high}]: {remedy}"
        )


def _one_number(name: str, fn: Loss) -> Callable[[Any, Any], Array]:
    def checked(hypothesis: Any, row: Any) -> Array:
        value = fn(hypothesis, row)
        if value is None or isinstance(value, tuple | list | dict) or jnp.size(value) != 1:
            shape = jax.tree.map(jnp.shape, value)
            raise ValueError(f"{name} gets one row, and must return one number, got shape {shape}")
        return jnp.reshape(value, ())

    return checked


def _for_each_row(name: str, fn: Loss, posterior: Any, batch: Any) -> Array:
    values, rows = fn(posterior, batch), len(jax.tree.leaves(batch)[0])
    if getattr(values, "shape", None) != (rows,):
        shape = jax.tree.map(jnp.shape, values)
        raise ValueError(f"{name} must give one number for each of {rows} rows, got shape {shape}")
    return jnp.asarray(values)
