"""What each bound is about, what it assumes, and how it is called."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from pbjax import bounds
from pbjax._numerics.checks import one_of

Bound = Callable[..., Any]
CUSTOM = "custom: "
_ORDER = ("risk", "kl", "n", "delta")
PREDICTORS = ("deterministic", "gibbs")  # of a posterior over classifiers or regressors

ALIGNED = (
    "Every voter has a negation, whose loss is 1 less its own, and the posterior gives the two "
    "together the weight that the prior does."
)
_INDEPENDENT = "The n examples are independent draws from one distribution"
_TWO_CLASSES = "There are two classes, and every voter's output lies in [−1, 1]."
_SAMPLE_VARIANCE = "The variance is at least the posterior's average of each hypothesis's own."
ANY_TIME = "The sample may have been grown until the bound was small enough."
_ONE_LOOK = "The risk was sampled for one n only: the correction does not cover repeated looks."
_COMPRESSED = "A fixed rule builds each hypothesis from a message and at most size examples."


@dataclasses.dataclass(frozen=True)
class Words:
    """What a certificate says for one theorem.

    Attributes:
        sampling: How the sample must have come about.
        further: Any other assumption.
        fixed: The parameters that the theorem needs fixed before the data. The others are free.
        lower: Whether it also gives a lower bound.
    """

    predictor: str = "gibbs"
    quantity: str = "risk"
    sampling: str = f"{_INDEPENDENT}, and the loss lies in [0, 1]."
    further: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    lower: bool = False

    @property
    def is_usual(self) -> bool:
        """Whether it bounds the true Gibbs risk from independent examples."""
        return dataclasses.replace(self, further=(), fixed=(), lower=False) == Words()

    def assumptions(self, options: Mapping[str, Any], *, is_sampled: bool) -> list[str]:
        """The further ones, and one for each option that must be fixed in advance."""
        further = list(self.further)
        if is_sampled and (ANY_TIME in further or options.get("anytime")):
            further = [*(words for words in further if words != ANY_TIME), _ONE_LOOK]
        if options.get("size") and _COMPRESSED not in further:
            further.append(_COMPRESSED)
        return further + [
            f"{name} was fixed without those examples, or its list is charged."
            for name in sorted(set(self.fixed) & set(options))
        ]


_VOTE = Words("vote", "error rate", f"{_INDEPENDENT}, and each voter casts one vote.")
_MARGIN = Words("vote", "error rate", f"{_INDEPENDENT}.", (_TWO_CLASSES,), ("gamma", "size"))
_SEQUENCE = Words(
    quantity="mean risk given the past",
    sampling="Each loss lies in [0, 1] and may depend on the past. Unless anytime is set, n was "
    "fixed beforehand.",
    fixed=("increment", "lam", "max_variance", "ratio", "width"),
    lower=True,
)
_WORDS = {
    "aligned": Words(further=(ALIGNED,)),
    "aligned_c_bound": dataclasses.replace(_MARGIN, further=(_TWO_CLASSES, ALIGNED)),
    "anytime": Words(further=(ANY_TIME,)),
    "bernstein": Words(
        further=("The variance is at least the posterior's average of the true variances.",),
        fixed=("ratio",),
    ),
    "c_bound": _MARGIN,
    "catoni": Words(fixed=("c",)),
    "chebyshev_cantelli": _VOTE,
    "chromatic": Words(
        sampling="The n loss terms lie in [0, 1] and share one expectation, and there is a graph "
        "on them, with fractional chromatic number at most chi, in which any terms that share no "
        "edge are jointly independent."
    ),
    "coin_betting": Words(further=(ANY_TIME,)),
    "discrepancy": Words(
        "density", "mean discrepancy", f"{_INDEPENDENT}, and every test function lies in [0, 1]."
    ),
    "disintegrated": Words(
        "deterministic",
        further=(
            "The hypothesis is one draw from the posterior, made after training and kept whatever "
            "its risk, but for the choices charged.",
        ),
    ),
    "empirical_bernstein": Words(further=(_SAMPLE_VARIANCE,), fixed=("ratio",)),
    "exponential_loss": _MARGIN,
    "finite_alphabet": Words(fixed=("symbols",)),
    "first_order": _VOTE,
    "hoeffding": Words(fixed=("lam", "ratio")),
    "lever": Words(
        further=(
            "The posterior is exactly proportional to a fixed base times exp(−gamma × empirical "
            "risk), and gamma was fixed without those examples, or its list is charged.",
        )
    ),
    "martingale_bernstein": dataclasses.replace(
        _SEQUENCE,
        further=(
            "The variance is at least the posterior's average of those given the past.",
            "No loss falls more than increment below its expectation given the past, or for a "
            "lower bound rises more above it.",
        ),
    ),
    "martingale_hoeffding": dataclasses.replace(
        _SEQUENCE,
        further=(
            "Given the past, each loss lies in an interval, and width is at least the root mean "
            "square of their widths.",
        ),
    ),
    "martingale_kl": dataclasses.replace(
        _SEQUENCE,
        further=("Unless drift is set, a loss's expectation given the past never changes.",),
    ),
    "mcallester": Words(),
    "mmd": Words(
        "density",
        "MMD over √2",
        f"{_INDEPENDENT}, and the kernel is positive semidefinite and lies in [0, 1].",
        ("kl is −ln of the prior's weight on this one kernel.",),
    ),
    "occam": Words(
        "deterministic", further=("kl is −ln of the prior's weight on this one hypothesis.",)
    ),
    "pac_bayes_lambda": Words(),
    "quadratic": Words(),
    "quadratic_loss": _MARGIN,
    "relaxed_kl": Words(),
    "sample_compression": Words(further=(_COMPRESSED,), fixed=("size",)),
    "seeger": Words(lower=True),
    "seeger_objective": Words(),
    "split_kl": Words(fixed=("pivot",)),
    "tandem": dataclasses.replace(_VOTE, further=("The empirical risk is the tandem loss.",)),
    "test_set": Words("deterministic", sampling=f"{_INDEPENDENT}, and the loss is 0 or 1."),
    "transductive": Words(
        quantity="risk on the unlabelled examples",
        sampling="The n examples were picked uniformly at random from the pool, and the loss is 0 "
        "or 1.",
    ),
    "unexpected_bernstein": Words(),
    "variance": Words(
        quantity="variance of the loss", further=(_SAMPLE_VARIANCE,), fixed=("ratio",)
    ),
}


def words(theorem: str) -> Words:
    """What a certificate says. There is no default, which could claim more than was proved."""
    if theorem.startswith(CUSTOM):
        return Words(further=("The custom function is a valid upper bound.",))
    if theorem not in _WORDS:
        raise ValueError(f"there is no theorem {theorem!r}: pbjax has no record of what it claims")
    return _WORDS[theorem]


def as_function(bound: str | Bound) -> Bound:
    """The function for a `bound=` argument, which may also be a name in `pbjax.bounds`."""
    if isinstance(bound, str):
        one_of("bound", bound, bounds.__all__)
        return getattr(bounds, bound)
    if not callable(bound):
        raise TypeError(f"bound must be a function such as pbjax.bounds.seeger, got {bound!r}")
    return bound


def name_among(bound: str | Bound, names: Collection[str]) -> str:
    """The name for a `bound=` argument that must be one of a few, without options."""
    theorem, _, options = (
        (bound, None, {}) if isinstance(bound, str) else unwrap(as_function(bound))
    )
    one_of("bound", theorem, names)
    if options:
        raise ValueError(f"{theorem} takes no options here, got {min(options)!r}")
    return theorem


def unwrap(bound: Bound) -> tuple[str, Bound, dict[str, Any]]:
    """The theorem's name, the function inside a `functools.partial`, and the options set."""
    options = {}
    if isinstance(bound, functools.partial) and not bound.args:
        options = {name: value for name, value in bound.keywords.items() if value is not None}
        bound = bound.func
    name = getattr(bound, "__name__", type(bound).__name__)
    is_ours = name in bounds.__all__ and getattr(bounds, name) is bound
    return name if is_ours else CUSTOM + name, bound, options


class _Arguments(NamedTuple):
    """The names of a bound's arguments. All are empty if its signature does not tell them.

    Attributes:
        usual: What it calls risk, kl, n and delta.
        needed: The other arguments without a default, which are its statistics.
        optional: The other arguments with one.
    """

    usual: list[str]
    needed: list[str]
    optional: list[str]


def statistic_names(bound: Bound) -> list[str]:
    """What a bound needs beside the usual risk, kl, n and delta."""
    return _arguments(bound).needed


def _arguments(bound: Bound) -> _Arguments:
    """A bound that has its own names for the usual four takes the risk first, and the rest last."""
    every = inspect.signature(bound).parameters.values()
    parameters = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in parameters]
    required = [p.name for p in parameters if p.default is p.empty]
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    if (known := [k for k in positional if k in _ORDER]) != sorted(known, key=_ORDER.index):
        raise ValueError(f"a bound takes {', '.join(_ORDER)} in that order, not {', '.join(known)}")
    if preset := set(_ORDER) & set(unwrap(bound)[2]):
        raise ValueError(f"{min(preset)} is given to a bound, and cannot be set as its option")
    last = _ORDER[2:] if _takes_no_kl(bound) else _ORDER[1:]
    if set(last) <= set(names[1:]):
        usual = ["risk" if "risk" in names else names[0], *last]
    else:
        leading = [name for name in positional if name in _ORDER or name in required]
        if "delta" in leading:
            leading = leading[: leading.index("delta") + 1]
        if len(leading) <= len(last):
            return _Arguments([], [], [])
        usual = [leading[0], *leading[-len(last) :]]
    needed = [name for name in required if name not in usual]
    return _Arguments(usual, needed, [name for name in names if name not in (*usual, *needed)])


def _takes_no_kl(bound: Bound) -> bool:
    return unwrap(bound)[1] in (bounds.aligned, bounds.aligned_c_bound, bounds.disintegrated)


def evaluate(
    bound: Bound, risk: Any, kl: Any, n: Any, delta: Any, statistics: Mapping[str, Any]
) -> Any:
    """Any bound on summary statistics, from the same arguments. For `lever`, `kl` is its γ."""
    (usual, needed, optional), theorem = _arguments(bound), unwrap(bound)[0]
    # One of ours records its options apart, but the user's own may give a statistic a default.
    allowed = needed + optional if theorem.startswith(CUSTOM) else needed
    if not set(needed) <= set(statistics) <= set(allowed):
        wanted = f"the statistics {needed}" if needed else "no further statistics"
        raise ValueError(f"{theorem} needs {wanted}, got {list(statistics)}")
    values = (risk, n, delta) if _takes_no_kl(bound) else (risk, kl, n, delta)
    if not usual:
        return bound(*values)
    call = inspect.signature(bound).bind_partial()
    call.arguments.update(zip(usual, values, strict=True), **statistics)
    return bound(*call.args, **call.kwargs)
