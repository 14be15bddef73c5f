"""From statistics and a bound to a certificate, in float64."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr

from pbjax import bounds
from pbjax._numerics.checks import FINITE, KL, NON_NEGATIVE, OPEN_UNIT, RISK, count, scalar
from pbjax._numerics.precision import float64, is_narrow
from pbjax._numerics.rounding import float_above, float_below
from pbjax.bounds._localised import lever_kl
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._ledger import BOUND, MONTE_CARLO, Ledger
from pbjax.certificates._summaries import summarised
from pbjax.certificates._theorems import CUSTOM, Bound, as_function, evaluate, unwrap, words
from pbjax.certificates._verification import is_vacuous
from pbjax.divergences import kl_inverse, kl_inverse_lower

NARROW = "Part of the statistics is in float32 or less, and its rounding is not covered."
MEAN_OF_BOOLEANS = (
    "JAX takes the mean of booleans or 32-bit integers in float32 even with float64 enabled: write "
    "mean(dtype=float)."
)


def certify(
    risk: Any,
    kl: Any,
    n: Any,
    delta: Any,
    *,
    bound: str | Bound = bounds.seeger,
    choices: Mapping[str, int] | None = None,
    draws: int | None = None,
    delta_mc: float | None = None,
    weights: Mapping[str, float] | None = None,
    compared: Mapping[str, int] | None = None,
    statistics: Mapping[str, Any] | None = None,
) -> Certificate:
    """Certify a posterior's Gibbs predictor, or with a bound on votes its vote, from statistics.

    The bound is evaluated in float64. Compute `risk` and `kl` in float64 too: they are taken as
    given, and a narrower type draws a warning.

    Args:
        risk: The posterior's mean loss on the sample, for a loss in [0, 1]. Never a surrogate.
        kl: KL(posterior‖prior). For `lever` it is γ.
        n: The number of independent examples in `risk`. None may have helped to make the prior.
        delta: The probability that the inequality may fail.
        bound: A function of `(risk, kl, n, delta)`, from `pbjax.bounds` or your own upper bound,
            or the name of one of ours. Set options with `functools.partial`, through which
            `verify` can still recognise it.
        choices: For each thing that was picked with this sample and changes the prior or the
            bound, its name and the length of the list it came from. δ is divided among them.
        draws: If `risk` was sampled, the number of independent draws from the posterior behind it.
            They must be made after training, and cover every example equally.
        delta_mc: The probability that the correction for sampling may fail. It adds to `delta`.
        weights: For a list in `choices` with unequal weights, the weight of the entry picked. The
            weights must be fixed without this sample, and total at most 1.
        compared: For each list of posteriors whose sampled risks were compared, its name and
            length. `delta_mc` is divided among them too.
        statistics: What the bound takes beside these, by name, such as `{"variance": 0.01}`.

    Example:
        >>> certificate = certify(0.1, 5.0, 1000, 0.05, choices={"prior": 10})
        >>> print(f"{certificate.bound:.4f} {certificate.verify().status}")
        0.1575 verified
    """
    if hasattr(risk, "predict"):
        raise TypeError("certify takes statistics: for a fitted model, see certify_holdout")
    if (draws is None) != (delta_mc is None):
        raise ValueError("draws and delta_mc go together: a sampled risk needs its own share of δ")
    if compared and draws is None:
        raise ValueError("compared needs draws: choosing among exact risks of posteriors is free")
    shares = {BOUND: scalar("delta", delta, OPEN_UNIT)}
    bound = as_function(bound)
    theorem, _, options = unwrap(bound)
    said = words(theorem)
    assumptions = [
        said.sampling,
        "The prior and the loss were fixed without those examples, but for the choices charged.",
        *said.assumptions(options, is_sampled=draws is not None),
    ]
    if draws is not None:
        shares[MONTE_CARLO] = scalar("delta_mc", delta_mc, OPEN_UNIT)
        assumptions.append(
            "The draws are independent, were made after the posterior was fixed, and cover every "
            "example equally."
        )
    if weights:
        assumptions.append("The weights of a list were fixed in advance, and total at most 1.")
    lists: dict[str, Any] = {"choices": choices, "weights": weights, "compared": compared}
    ledger = Ledger(shares, **{name: given for name, given in lists.items() if given is not None})
    about = said.predictor, said.quantity, assumptions
    certificate = issue(bound, risk, kl, n, ledger, *about, draws=draws, statistics=statistics)
    for name, x in {"risk": risk, "kl": kl, **(statistics or {})}.items():
        if is_narrow(x) and np.any(x):
            cause = f"{name} is in {x.dtype}. Compute it inside `with jax.enable_x64(True):`."
            return with_caveat(certificate, NARROW, f"Here {cause} {MEAN_OF_BOOLEANS}")
    return certificate


def with_caveat(certificate: Certificate, caveat: str, remedy: str) -> Certificate:
    """Warn of something that the guarantee does not cover, and list it among the assumptions."""
    warnings.warn(f"{caveat} {remedy}", RuntimeWarning, stacklevel=3)
    return dataclasses.replace(certificate, assumptions=(*certificate.assumptions, caveat))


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
    statistics: Mapping[str, Any] | None = None,
    loss_range: tuple[float, float] = (0.0, 1.0),
    units: str = "fraction",
    averaged: bool = False,
) -> Certificate:
    """The one place where certificates are made. Models call it with their own words.

    The risk and the statistics are those of the loss mapped from `loss_range` to [0, 1].
    """
    theorem, function, options = unwrap(bound)
    if theorem == "seeger_objective":
        raise ValueError("seeger_objective is for training: certify with pbjax.bounds.seeger")
    is_of_margins = function in (bounds.exponential_loss, bounds.quadratic_loss)
    risk = min(1.0, scalar("risk", risk, NON_NEGATIVE if is_of_margins else RISK))
    kl, n = scalar("kl", kl, KL), count("n", n)
    draws = None if draws is None else count("draws", draws)
    if draws and words(theorem).predictor == "deterministic":
        raise ValueError(f"{theorem} is about one hypothesis, which has no draws")
    if draws and (statistics or is_of_margins):
        raise ValueError(f"{theorem} needs exact statistics: only a risk in [0, 1] may be sampled")
    if theorem.startswith(CUSTOM):
        options = {}
    else:
        options = {k: v if isinstance(v, str) else scalar(k, v, FINITE) for k, v in options.items()}
        bound = functools.partial(function, **options)
    side = options.pop("side", "upper")

    with float64():
        bound, statistics = summarised(bound, risk, kl, n, ledger.delta(), statistics or {})
        corrected = risk
        if draws is not None:
            inverse = kl_inverse if side == "upper" else kl_inverse_lower
            corrected = float(inverse(risk, -math.log(ledger.delta(MONTE_CARLO)) / draws))
        q, divergence, size, share = map(jnp.float64, (corrected, kl, float(n), ledger.delta()))
        result = evaluate(bound, q, divergence, size, share, statistics)
        value = scalar("the bound's value", result, NON_NEGATIVE)
        if theorem == "lever":
            options["gamma"] = scalar("gamma", kl, FINITE)
            kl = float(lever_kl(options["gamma"], n, share))
    if theorem.startswith(CUSTOM):
        _check_custom(result, value, corrected)
    if margin is not None:
        factor = (1 + 1e-14) / float(ndtr(margin))
    low, high = map(Fraction, loss_range)
    rounded = float_above if side == "upper" else float_below
    value = rounded(low + (high - low) * Fraction(min(1.0, value * factor)))
    return Certificate(
        bound=value,
        delta=ledger.total,
        n=n,
        empirical_risk=float(low + (high - low) * Fraction(risk)),
        kl=kl,
        predictor=predictor,
        quantity=quantity,
        units=units,
        side=side,
        theorem=theorem,
        parameters=options,
        draws=draws,
        margin=margin,
        factor=factor,
        ledger=ledger,
        assumptions=tuple(assumptions),
        vacuous=is_vacuous(value, side, theorem, loss_range),
        statistics=statistics,
        loss_range=loss_range,
        averaged=averaged,
    )


def _check_custom(result: Any, value: float, risk: float) -> None:
    if value < risk:
        raise ValueError(
            f"the bound's value {value} is below the risk {risk}: is it an upper bound?"
        )
    if np.asarray(result).dtype == np.float32:
        raise ValueError("the bound returned float32, and a certificate needs float64")
