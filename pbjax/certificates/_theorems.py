"""One record for each bound: what it claims, what it assumes, and the statistics that it needs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from pbjax.certificates._record import REAL_LINE, UNIT_RANGE

Named = Mapping[str, Any]
PIVOT = STAKE = 0.5  # the defaults of `bounds.split_kl`, `bounds.fixed_stake` and `bounds.bet`
Bound = Callable[..., Any]
CUSTOM = "custom: "

ALIGNED = (
    "Every voter has a negation, whose loss is 1 less its own, and the posterior gives the two "
    "together the weight that the prior does."
)
INDEPENDENT = "The n examples are independent draws from one distribution"
_USUAL_SAMPLING = f"{INDEPENDENT}, and the loss lies in [0, 1]."
_TWO_CLASSES = "There are two classes, and every voter's output lies in [−1, 1]."
_SAMPLE_VARIANCE = "The variance is at least the posterior's average of each hypothesis's own."
ANY_TIME = "The sample may have been grown until the bound was tight enough."
_ONE_LOOK = "The risk was sampled for one n only: the correction does not cover repeated looks."
_COMPRESSED = "A fixed rule builds each hypothesis from a message and at most size examples."


class Statistic(NamedTuple):
    """How to estimate and round a statistic that a bound takes, such as a [0, 1] loss's variance.

    Attributes:
        round_up: Whether a larger value gives a safer bound.
        term: A function of one hypothesis's loss on a row, its loss on another row picked at
            random, and the bound's options. The statistic is its mean. Without one, a sampled
            statistic comes from `of_moments`.
        needs_pairs: Whether `term` reads the second loss.
        of_moments: A safe value from the mean loss, the mean squared loss and n, if those give one.
    """

    round_up: bool
    term: Callable[[Any, Any, Named], Any] | None = None
    needs_pairs: bool = False
    of_moments: Callable[[Any, Any, int], Any] | None = None


SMALLER_IS_BETTER, LARGER_IS_BETTER = Statistic(round_up=True), Statistic(round_up=False)
SAMPLE_VARIANCE = Statistic(
    round_up=True,
    term=lambda loss, other, _: (loss - other) ** 2 / 2,
    needs_pairs=True,
    # By Jensen's inequality, the mean of the hypotheses' squared risks is at least risk².
    of_moments=lambda risk, square, n: ((square - risk**2) * n / max(1, n - 1)).clip(0, 1),
)
TOTAL_VARIANCE = Statistic(
    # The factor covers the rounding in both moments, which stays when they cancel.
    round_up=True,
    of_moments=lambda risk, square, n: (square * (1 + 4e-9) - risk**2).clip(0),
)
SECOND_MOMENT = Statistic(
    round_up=True, term=lambda loss, other, _: loss**2, of_moments=lambda risk, square, n: square
)
EXCESS = Statistic(
    round_up=True, term=lambda loss, other, options: (loss - options.get("pivot", PIVOT)).clip(0)
)
CURVATURE = Statistic(
    round_up=True,
    term=lambda loss, other, options: curvature_of(loss, options.get("lam", STAKE)),
    of_moments=lambda risk, square, n: square,
)
# Those that a bound of any origin may take in training, by the name of its argument.
OF_LOSSES = {"excess": EXCESS, "second_moment": SECOND_MOMENT, "variance": SAMPLE_VARIANCE}


def curvature_of(loss: Any, lam: Any) -> Any:
    """Return `fixed_stake`'s curvature ψ(λ·loss)/ψ(λ), ψ(x) = −x − ln(1 − x), in NumPy or JAX."""
    xp = loss.__array_namespace__()
    return xp.clip((xp.log1p(-lam * loss) + lam * loss) / (xp.log1p(-lam) + lam), 0, None)


def tilted(loss: Any, lam: Any) -> Any:
    """Return ln(1 − λ·loss)/ln(1 − λ), the term of a bet that is at most 1, in NumPy or JAX."""
    xp = loss.__array_namespace__()
    return xp.log1p(-lam * loss) / xp.log1p(-lam)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Theorem:
    """A bound's metadata: what it claims, assumes and takes. Code reads this, never the name.

    Attributes:
        name: The function's name in `pbjax.bounds`, or "custom: " and the name of a user's own.
        predictor: What the bound is about.
        quantity: What it bounds.
        risk_name: What it takes as its risk, if that is no mean loss.
        range: Where the quantity lies, unless the user gives a range.
        sides: The sides that can be asked for.
        sampling: How the sample must have come about.
        further: Any other assumption.
        fixed: The options that must be fixed before the data. The others are free.
        in_loss_units: The options that state facts about the loss mapped to [0, 1].
        lower: Whether it takes `side="lower"`.
        general: Whether it holds for any posterior and loss, from the losses on the sample alone.
        reflects: Whether, although not general, it bounds 1 − score as well as any loss.
        anytime: Whether the sample may be grown until the bound is small enough.
        subset: Whether the sample may also be drawn from a finite population without replacement.
        of_blocks: Whether an example is a stretch of a series, and no single row.
        statistics: The single numbers that it takes beside the risk and the KL, by name.
        kl_argument: What it takes in the place of the KL, if anything.
        bounded_risk: Whether its risk lies in [0, 1].
        one_limit: Whether the loss needs a limit only at its worst end.
        rescalable: Whether its statement follows a change in the units of the loss.
        trivial: The upper bound that says nothing.
        objective: The name of a function with the same minimisers that is better to train on.
        certify_with: For a function that serves only to train, the bound to use in its place.
        summary: For a bound with other arguments, the entry of `SUMMARIES` that makes them numbers.
        takes_counts_or_arrays: Whether it cannot be called with a risk, a KL, n and δ.
        takes_losses: Whether it takes every hypothesis's losses, and the posterior's weights.
        correction: If its statistics may be sampled, the entry of `CORRECTIONS` that pays for that.
        is_custom: Whether the function is a user's own.
    """

    name: str = ""
    predictor: str = "gibbs"
    quantity: str = "risk"
    risk_name: str | None = None
    range: tuple[float, float] = UNIT_RANGE
    sides: tuple[Literal["upper", "lower"], ...] = ("upper", "lower")
    sampling: str = _USUAL_SAMPLING
    further: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    in_loss_units: tuple[str, ...] = ()
    lower: bool = False
    general: bool = False
    reflects: bool = False
    anytime: bool = False
    subset: bool = False
    of_blocks: bool = False
    statistics: Mapping[str, Statistic] = dataclasses.field(default_factory=dict)
    kl_argument: str | None = "kl"
    bounded_risk: bool = True
    one_limit: bool = False
    rescalable: bool = True
    trivial: float = 1.0
    objective: str | None = None
    certify_with: str | None = None
    summary: str | None = None
    takes_counts_or_arrays: bool = False
    takes_losses: bool = False
    correction: str | None = None
    is_custom: bool = False

    @property
    def is_usual(self) -> bool:
        """Whether the theorem bounds the true Gibbs risk from independent examples."""
        about = self.predictor, self.quantity, self.sampling
        return about == (Theorem.predictor, Theorem.quantity, Theorem.sampling)

    @property
    def gives_lower_bound(self) -> bool:
        """Whether the theorem's function gives a lower bound directly, without using 1 − loss."""
        return self.lower or self.sides == ("lower",)

    @property
    def can_be_reflected(self) -> bool:
        """Whether the theorem can bound a score from below, by bounding 1 − score from above."""
        return (self.general or self.reflects) and len(self.sides) == 2

    def assumptions(
        self, options: Mapping[str, Any], *, is_sampled: bool, side: str = "upper"
    ) -> list[str]:
        """List the theorem's extra assumptions, and one for each option to be fixed in advance."""
        further = list(self.further)
        if self.is_custom:
            further.append(f"The custom function is a valid {side} bound.")
        if is_sampled and (self.anytime or options.get("anytime")):
            further.append(_ONE_LOOK)
        elif self.anytime:
            further.append(ANY_TIME)
        if options.get("size") and _COMPRESSED not in further:
            further.append(_COMPRESSED)
        return further + [
            f"{name} was fixed without those examples, or its list is charged."
            for name in sorted(set(self.fixed) & set(options))
        ]


_general = functools.partial(Theorem, general=True)
_one_limit = functools.partial(_general, one_limit=True, anytime=True)
_vote = functools.partial(
    Theorem,
    predictor="vote",
    quantity="error rate",
    sampling=f"{INDEPENDENT}, and each voter casts one vote.",
    rescalable=False,
)
_margin = functools.partial(
    _vote, sampling=f"{INDEPENDENT}.", further=(_TWO_CLASSES,), fixed=("gamma", "size")
)
_sequence = functools.partial(
    Theorem,
    quantity="mean risk given the past",
    sampling="Each loss lies in [0, 1] and may depend on the past. Unless anytime is set, n was "
    "fixed beforehand.",
    fixed=("increment", "lam", "max_variance", "ratio", "width"),
    in_loss_units=("increment", "max_variance", "width"),
    lower=True,
)
_density = functools.partial(Theorem, predictor="density", rescalable=False)

_RECORDS = {
    "aligned": Theorem(further=(ALIGNED,), kl_argument=None),
    "aligned_c_bound": _margin(
        further=(_TWO_CLASSES, ALIGNED),
        statistics={"disagreement": LARGER_IS_BETTER},
        kl_argument=None,
    ),
    "anytime": _general(anytime=True),
    "bernstein": Theorem(
        further=("The variance is at least the posterior's average of the true variances.",),
        fixed=("ratio",),
        statistics={"variance": SMALLER_IS_BETTER},
    ),
    "bet": _one_limit(
        statistics={"curvature": CURVATURE._replace(of_moments=None)}, correction="bet"
    ),
    "beta_mixing": _general(
        sampling="The data are one stationary series, whose loss lies in [0, 1]. It was cut into "
        "2n blocks of one length, and each pair of neighbouring blocks is an example.",
        further=(
            "beta is at least the series' β-mixing coefficient at that length, which no sample can "
            "show. The length was fixed without the series, or its list is charged.",
            "The prior and the loss are independent of the whole series, its past included.",
        ),
        fixed=("beta",),
        of_blocks=True,
    ),
    "c_bound": _margin(statistics={"disagreement": LARGER_IS_BETTER}),
    "catoni": _general(fixed=("c",)),
    "chebyshev_cantelli": _vote(statistics={"tandem": SMALLER_IS_BETTER}),
    "chromatic": _general(
        sampling="The n loss terms lie in [0, 1] and share one expectation, and there is a graph "
        "on them, with fractional chromatic number at most chi, in which any terms that share no "
        "edge are jointly independent."
    ),
    "coin_betting": Theorem(
        reflects=True,
        anytime=True,
        summary="bet",
        takes_counts_or_arrays=True,
        takes_losses=True,
    ),
    "confusion_ratio": Theorem(
        quantity="share of mistakes among the examples counted",
        risk_name="mistakes",
        sampling=f"{INDEPENDENT}, and each falls in one cell of a 2 × 2 confusion matrix.",
        further=("The mistakes and the hits are shares of all n, and have no cell in common.",),
        reflects=True,
        rescalable=False,
        statistics={"hits": LARGER_IS_BETTER},
        correction="ratio",
    ),
    "cvar": Theorem(
        quantity="CVaR of the loss",
        risk_name="mean excess",
        sides=("upper",),
        further=("The mean excess is that of max(0, loss − threshold), for the loss in [0, 1].",),
        fixed=("threshold",),
        in_loss_units=("threshold",),
    ),
    "dirichlet_margin": _vote(
        further=(
            "The vote's weights are the mean of a Dirichlet with the concentration shown. The "
            "empirical risk is how often weights drawn from it miss the margin: against the voters "
            "that err together, or against each class if they can name no more than those shown.",
        ),
        fixed=("classes", "margin"),
        statistics={"concentration": LARGER_IS_BETTER},
    ),
    "discrepancy": _density(
        quantity="mean discrepancy",
        sampling=f"{INDEPENDENT}, and every test function lies in [0, 1].",
    ),
    "disintegrated": Theorem(
        reflects=True,
        predictor="deterministic",
        further=(
            "The hypothesis is one draw from the posterior, made after training and kept whatever "
            "its risk, but for the choices charged.",
        ),
        statistics={"log_ratio": SMALLER_IS_BETTER},
        kl_argument=None,
    ),
    "empirical_bernstein": _general(
        further=(_SAMPLE_VARIANCE,),
        fixed=("ratio",),
        statistics={"variance": SAMPLE_VARIANCE},
        correction="variance",
    ),
    "exponential_loss": _margin(bounded_risk=False),
    "finite_alphabet": Theorem(fixed=("symbols",), summary="alphabet", takes_counts_or_arrays=True),
    "first_order": _vote(),
    "fixed_stake": _general(
        fixed=("lam",),
        statistics={"curvature": CURVATURE},
        correction="each",
    ),
    "hoeffding": _general(fixed=("lam", "ratio")),
    "kl_variance": _one_limit(
        further=("The variance is at least that over the examples and the hypotheses together.",),
        subset=True,
        statistics={"variance": TOTAL_VARIANCE},
        correction="two points",
    ),
    "lever": Theorem(
        reflects=True,
        further=(
            "The posterior is exactly proportional to a fixed base times exp(−gamma × empirical "
            "risk), with the opposite sign for a lower bound. gamma was fixed without those "
            "examples, or its list is charged.",
        ),
        kl_argument="gamma",
        rescalable=False,
        summary="localised",
    ),
    "log_smoothing": Theorem(
        quantity="mean reward",
        risk_name="smoothed mean",
        range=(0.0, math.inf),
        sides=("lower",),
        sampling="Each reward Z is at least 0, and may depend on the past. The mean that is "
        "bounded is that of its expectations given the past.",
        further=("The smoothed mean is the posterior's average of ln(1 + lam·Z)/lam.",),
        fixed=("lam",),
        anytime=True,
        bounded_risk=False,
        rescalable=False,
    ),
    "martingale_bernstein": _sequence(
        further=(
            "The variance is at least the posterior's average of those given the past.",
            "No loss falls more than increment below its expectation given the past, or for a "
            "lower bound rises more above it.",
        ),
        statistics={"variance": SMALLER_IS_BETTER},
    ),
    "martingale_fixed_stake": Theorem(
        quantity="mean risk given the past",
        sampling="Each loss may depend on the past, and none can exceed largest. Its expectation "
        "given the past lies in [0, 1].",
        further=("The second moment is at least the posterior's average of the squared losses.",),
        fixed=("lam", "largest"),
        anytime=True,
        rescalable=False,
        statistics={"second_moment": SMALLER_IS_BETTER},
    ),
    "martingale_hoeffding": _sequence(
        further=(
            "Given the past, each loss lies in an interval, and width is at least the root mean "
            "square of their widths.",
        ),
        general=True,
    ),
    "martingale_kl": _sequence(
        further=("Unless drift is set, a loss's expectation given the past never changes.",),
        general=True,
    ),
    "mcallester": _general(),
    "meta_learning": Theorem(
        quantity="risk on a new task",
        sampling="The n tasks are independent draws from one distribution. Each has the given "
        "number of independent rows, as a new task will, and the loss lies in [0, 1].",
        further=(
            "A rule that was fixed beforehand turns a drawn prior and one task's rows into that "
            "task's posterior. The risk and task_kl are averaged over tasks and drawn priors.",
        ),
        fixed=("rows",),
        rescalable=False,
        statistics={"task_kl": SMALLER_IS_BETTER},
    ),
    "mmd": _density(
        quantity="MMD over √2",
        sampling=f"{INDEPENDENT}, and the kernel is positive semidefinite and lies in [0, 1].",
        further=("kl is −ln of the prior's weight on this one kernel.",),
    ),
    "occam": Theorem(
        reflects=True,
        predictor="deterministic",
        further=("kl is −ln of the prior's weight on this one hypothesis.",),
    ),
    "pac_bayes_lambda": _general(),
    "pick_to_learn": Theorem(
        predictor="deterministic",
        quantity="error rate",
        sampling=f"{INDEPENDENT}.",
        further=(
            "The model was trained on picked rows alone, and each round picked the worst of its "
            "errors. The empirical risk is the share of rows that are picked or still wrong.",
        ),
        rescalable=False,
        summary="picks",
        takes_counts_or_arrays=True,
    ),
    "quadratic": _general(),
    "quadratic_loss": _margin(bounded_risk=False),
    "quantile": Theorem(
        quantity="quantile of the loss",
        risk_name="share above",
        range=REAL_LINE,
        sides=("upper",),
        sampling=f"{INDEPENDENT}.",
        further=("The share above is how often a loss on the sample exceeds the threshold.",),
        fixed=("threshold",),
        rescalable=False,
    ),
    "relaxed_kl": _general(),
    "sample_compression": _general(further=(_COMPRESSED,), fixed=("size",)),
    "seeger": _general(lower=True, subset=True, objective="seeger_objective"),
    "seeger_objective": Theorem(certify_with="seeger"),
    "split_kl": _general(
        fixed=("pivot",),
        statistics={"excess": EXCESS},
        correction="split",
    ),
    "sub_gamma": _general(
        range=REAL_LINE,
        sides=("upper",),
        sampling=f"{INDEPENDENT}.",
        further=(
            "Every hypothesis that the prior can draw has ln E exp(λ(true risk − loss)) at most "
            "λ²·variance/(2(1 − scale·λ)), for 0 < λ < 1/scale. No sample can show this.",
        ),
        fixed=("scale", "variance"),
        bounded_risk=False,
        rescalable=False,
    ),
    "tandem": _vote(
        further=(
            "The empirical risk is the tandem loss. Two voters that name different wrong classes "
            "may count a half.",
        ),
        fixed=("grid",),
    ),
    "test_set": Theorem(
        reflects=True,
        predictor="deterministic",
        sampling=f"{INDEPENDENT}, and the loss is 0 or 1.",
        further=("kl is −ln of the prior's weight on this one hypothesis.",),
        summary="errors",
        takes_counts_or_arrays=True,
    ),
    "transductive": Theorem(
        quantity="risk on the unlabelled examples",
        sampling="The n examples were picked uniformly at random from the pool, and the loss is 0 "
        "or 1.",
    ),
    "u_statistic": Theorem(
        reflects=True,
        sampling=f"{INDEPENDENT}. The loss scores a tuple of them, and lies in [0, 1].",
        further=(
            "The empirical risk is the mean over all ordered tuples of distinct examples. A tuple "
            "holds as many as the order, which is 2 unless it is shown.",
        ),
        fixed=("order",),
    ),
    "unexpected_bernstein": _general(
        statistics={"second_moment": SECOND_MOMENT},
        correction="each",
    ),
    "variance": Theorem(
        quantity="variance of the loss",
        further=(_SAMPLE_VARIANCE,),
        fixed=("ratio",),
        rescalable=False,
        trivial=0.25,
    ),
    "weighted_draws": Theorem(
        reflects=True,
        predictor="deterministic",
        further=(
            "log_ratio is −ln of a proper importance weight against the prior. The sampler's "
            "settings were fixed before its run, which was kept whatever it gave, but for the "
            "choices charged.",
        ),
        fixed=("c",),
        statistics={"log_ratio": SMALLER_IS_BETTER},
        kl_argument=None,
    ),
}
THEOREMS = {name: dataclasses.replace(record, name=name) for name, record in _RECORDS.items()}


def theorem_named(name: str) -> Theorem:
    """Look up a `Theorem` by name. An unknown name raises, as a default could claim too much."""
    if name.startswith(CUSTOM):
        return Theorem(name=name, general=True, is_custom=True)
    if name not in THEOREMS:
        raise ValueError(f"there is no theorem {name!r}: pbjax has no record of what it claims")
    return THEOREMS[name]
