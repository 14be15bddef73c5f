"""What bounds take beside a risk and a KL: how it is measured, and corrected for sampling."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pbjax._numerics.rounding import pad

Named = Mapping[str, Any]
_PIVOT = _STAKE = 0.5  # the defaults of `bounds.split_kl` and `bounds.fixed_stake`


class Statistic(NamedTuple):
    """One number that a bound takes, for a loss in [0, 1].

    Attributes:
        round_up: Whether a larger value gives a safer bound.
        term: A function of one hypothesis's loss on a row, its loss on another row picked at
            random, and the bound's options. The statistic is its mean. None if there is no such.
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
SECOND_MOMENT = Statistic(
    round_up=True, term=lambda loss, other, _: loss**2, of_moments=lambda risk, square, n: square
)
EXCESS = Statistic(
    round_up=True, term=lambda loss, other, options: (loss - options.get("pivot", _PIVOT)).clip(0)
)
CURVATURE = Statistic(
    round_up=True,
    term=lambda loss, other, options: curvature_of(loss, options.get("lam", _STAKE)),
    of_moments=lambda risk, square, n: square,
)
# Those that a bound of any origin may take in training, by the name of its argument.
OF_LOSSES = {"excess": EXCESS, "second_moment": SECOND_MOMENT, "variance": SAMPLE_VARIANCE}


def curvature_of(loss: Any, lam: Any) -> Any:
    """ψ(λ·loss)/ψ(λ), in the loss's own kind of array."""
    xp = loss.__array_namespace__()
    return xp.clip((xp.log1p(-lam * loss) + lam * loss) / (xp.log1p(-lam) + lam), 0, 1)


# A correction turns a sampled risk and statistics into ones that are safe to give to the bound. It
# gets a function that raises a sampled mean of numbers in [0, 1] past its error, and may call that
# once for the risk and once for each statistic.
Raise = Callable[[Any], Any]
Corrected = tuple[Any, dict[str, Any]]
Correction = Callable[[Raise, Any, Named, Named], Corrected]


def correct_each(raised: Raise, risk: Any, statistics: Named, _: Named) -> Corrected:
    """For statistics that are means of numbers in [0, 1], and in which the bound increases."""
    return raised(risk), {name: raised(value) for name, value in statistics.items()}


def correct_variance(raised: Raise, risk: Any, statistics: Named, _: Named) -> Corrected:
    """Half the squared difference of two losses lies in [0, ½]."""
    return raised(risk), {"variance": raised(2 * statistics["variance"]) / 2}


def correct_ratio(raised: Raise, risk: Any, statistics: Named, _: Named) -> Corrected:
    """The bound increases in the mistakes, and decreases in the hits."""
    return raised(risk), {"hits": (1 - raised(1 - statistics["hits"]) - 2.0**-52).clip(0)}


def correct_split(raised: Raise, risk: Any, statistics: Named, options: Named) -> Corrected:
    """The bound increases in the parts of the loss below and above the pivot. Both are raised."""
    pivot, excess = options.get("pivot", _PIVOT), statistics["excess"]
    below, above = pivot * raised((risk - excess) / pivot), raised(excess / (1 - pivot))
    excess = (1 - pivot) * above
    return pad(below + excess), {"excess": excess}
