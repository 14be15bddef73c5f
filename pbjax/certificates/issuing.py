"""From statistics and a bound to a certificate, in float64."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr

from pbjax import bounds
from pbjax._numerics.checks import FINITE, NON_NEGATIVE, OPEN_UNIT, UNIT, count, scalar
from pbjax._numerics.precision import float64
from pbjax.certificates.certificate import Certificate
from pbjax.certificates.ledger import BOUND, MONTE_CARLO, Ledger
from pbjax.certificates.verification import CUSTOM, is_vacuous
from pbjax.divergences import kl_inverse, kl_inverse_lower

Bound = Callable[..., Any]

# Parameters that the theorem needs fixed before the data. The others are free.
_FIXED = {"catoni": {"c"}, "hoeffding": {"lam", "ratio"}}
# How the sample must have come about, and what is then bounded.
_INDEPENDENT = (
    "The n examples are independent draws from one distribution, and the loss lies in [0, 1].",
    "risk",
)
_SAMPLING = {
    "chromatic": (
        "The n loss terms lie in [0, 1] and share one expectation, and the graph that joins "
        "dependent terms has fractional chromatic number at most chi.",
        "risk",
    ),
    "transductive": (
        "The n examples were picked uniformly at random from the pool, and the loss is 0 or 1.",
        "risk on the unlabelled examples",
    ),
}


def certify(
    risk: Any,
    kl: Any,
    n: Any,
    delta: Any,
    *,
    bound: Bound = bounds.seeger,
    choices: Mapping[str, int] | None = None,
    draws: int | None = None,
    delta_mc: float | None = None,
    weights: Mapping[str, float] | None = None,
    compared: Mapping[str, int] | None = None,
) -> Certificate:
    """Certify the Gibbs predictor of a posterior, from its statistics.

    The bound is evaluated in float64. Compute `risk` and `kl` in float64 too: they are taken as
    given.

    Args:
        risk: The posterior's mean loss on the sample, for a loss in [0, 1]. Never a surrogate.
        kl: KL(posterior‖prior).
        n: The number of independent examples in `risk`. None may have helped to make the prior.
        delta: The probability that the inequality may fail.
        bound: A function of `(risk, kl, n, delta)`, from `pbjax.bounds` or your own upper bound.
            Set options with `functools.partial`, through which `verify` can still recognise it.
        choices: For each thing that was picked with this sample and changes the prior or the
            bound, its name and the length of the list it came from. δ is divided among them.
        draws: If `risk` was sampled, the number of independent draws from the posterior behind it.
            They must be made after training, and cover every example equally.
        delta_mc: The probability that the correction for sampling may fail. It adds to `delta`.
        weights: For a list in `choices` with unequal weights, the weight of the entry picked. The
            weights must be fixed without this sample, and total at most 1.
        compared: For each list of posteriors whose sampled risks were compared, its name and
            length. `delta_mc` is divided among them too.

    Example:
        >>> certificate = certify(0.1, 5.0, 1000, 0.05, choices={"prior": 10})
        >>> print(f"{certificate.bound:.4f} {certificate.verify().status}")
        0.1575 verified
    """
    if (draws is None) != (delta_mc is None):
        raise ValueError("draws and delta_mc go together: a sampled risk needs its own share of δ")
    if compared and draws is None:
        raise ValueError("compared needs draws: choosing among exact risks of posteriors is free")
    shares = {BOUND: scalar("delta", delta, OPEN_UNIT)}
    function, options = _unwrap(bound)
    sampling, quantity = _SAMPLING.get(_name(function), _INDEPENDENT)
    assumptions = [
        sampling,
        "The prior and the loss were fixed without those examples, but for the choices charged.",
    ]
    if draws is not None:
        shares[MONTE_CARLO] = scalar("delta_mc", delta_mc, OPEN_UNIT)
        assumptions.append(
            "The draws are independent, were made after the posterior was fixed, and cover every "
            "example equally."
        )
    if function is bounds.test_set or function is bounds.occam:
        if draws is not None:
            raise ValueError(f"{_name(function)} is about one hypothesis, which has no draws")
        predictor = "deterministic"
        if function is bounds.occam:
            assumptions.append("kl is −ln of the prior's weight on this one hypothesis.")
    else:
        predictor = "gibbs"
    for name in sorted(_FIXED.get(_name(function), set()) & set(options)):
        assumptions.append(f"{name} was fixed without those examples, or its list is charged.")
    if _name(function).startswith(CUSTOM):
        assumptions.append("The custom function is a valid upper bound.")
    if weights:
        assumptions.append("The weights of a list were fixed in advance, and total at most 1.")
    lists: dict[str, Any] = {"choices": choices, "weights": weights, "compared": compared}
    ledger = Ledger(shares, **{name: given for name, given in lists.items() if given is not None})
    return issue(bound, risk, kl, n, ledger, predictor, quantity, assumptions, draws=draws)


def issue(
    bound: Bound,
    risk: Any,
    kl: Any,
    n: Any,
    ledger: Ledger,
    predictor: str,
    quantity: str,
    assumptions: Sequence[str],
    *,
    draws: int | None = None,
    margin: float | None = None,
    factor: float = 1.0,
) -> Certificate:
    """The one place where certificates are made. Models call it with their own words."""
    risk, kl, n = scalar("risk", risk, UNIT), scalar("kl", kl, NON_NEGATIVE), count("n", n)
    draws = None if draws is None else count("draws", draws)
    function, options = _unwrap(bound)
    theorem = _name(function)
    if theorem.startswith(CUSTOM):
        options = {}
    else:
        options = {k: v if isinstance(v, str) else scalar(k, v, FINITE) for k, v in options.items()}
        bound = functools.partial(function, **options)
    side = options.pop("side", "upper")
    if theorem == "test_set":
        if kl != 0 or draws is not None or abs(risk * n - round(risk * n)) >= 1e-3:
            raise ValueError("test_set needs kl = 0 and a risk that is a count of errors over n")
        bound = _test_set

    with float64():
        corrected = risk
        if draws is not None:
            inverse = kl_inverse if side == "upper" else kl_inverse_lower
            corrected = float(inverse(risk, -math.log(ledger.delta(MONTE_CARLO)) / draws))
        result = bound(*(jnp.float64(x) for x in (corrected, kl, float(n), ledger.delta())))
        value = scalar("the bound's value", result, NON_NEGATIVE)
    if theorem.startswith(CUSTOM):
        _check_custom(result, value, corrected)
    if margin is not None:
        factor = (1 + 1e-14) / float(ndtr(margin))
    value = min(1.0, value * factor)
    return Certificate(
        bound=value,
        delta=ledger.total,
        n=n,
        empirical_risk=risk,
        kl=kl,
        predictor=predictor,
        quantity=quantity,
        units="fraction",
        side=side,
        theorem=theorem,
        parameters=options,
        draws=draws,
        margin=margin,
        factor=factor,
        ledger=ledger,
        assumptions=tuple(assumptions),
        vacuous=is_vacuous(value, side),
    )


def _test_set(risk: Any, kl: Any, n: Any, delta: Any) -> Any:
    return bounds.test_set(jnp.round(risk * n), n, delta)


def _check_custom(result: Any, value: float, risk: float) -> None:
    if value < risk:
        raise ValueError(
            f"the bound's value {value} is below the risk {risk}: is it an upper bound?"
        )
    if np.asarray(result).dtype == np.float32:
        raise ValueError("the bound returned float32, and a certificate needs float64")


def _unwrap(bound: Bound) -> tuple[Bound, dict[str, Any]]:
    """The function inside a `functools.partial`, and the options that are set."""
    if not callable(bound):
        raise TypeError(f"bound must be a function such as pbjax.bounds.seeger, got {bound!r}")
    options = {}
    if isinstance(bound, functools.partial) and not bound.args:
        options = {name: value for name, value in bound.keywords.items() if value is not None}
        bound = bound.func
    if bound is bounds.seeger_objective:
        raise ValueError("seeger_objective is for training: certify with pbjax.bounds.seeger")
    return bound, options


def _name(function: Bound) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return name if name in bounds.__all__ and getattr(bounds, name) is function else CUSTOM + name
