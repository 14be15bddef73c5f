"""`Problem.anneal`, and the certificates of hypotheses that come with importance weights."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from pbjax import bounds
from pbjax._jaxpr.compilation import digest
from pbjax._jaxpr.programs import has_gradient
from pbjax._numerics.arrays import generator_for, key_for, one_key
from pbjax._numerics.checks import count, is_traced, one_of
from pbjax._numerics.precision import float64, on_accelerator
from pbjax._numerics.sharing import among, mesh
from pbjax._rows import Counted
from pbjax.certificates import EXACT, Certificate, Claim, Evidence, Ledger
from pbjax.certificates._record import is_bounded
from pbjax.posteriors._densities import Chart
from pbjax.predictors import Predictor
from pbjax.problems._base import Devices, of_losses
from pbjax.problems._certified import Certified
from pbjax.problems._certifying import Certifying, _is_zero_one
from pbjax.problems._draws import Fixed, purpose_of, take
from pbjax.problems._ensemble import Ensemble
from pbjax.problems._losses import DrawnLoss, shortfall
from pbjax.problems._sampler import Sampler
from pbjax.problems._training import weighted_rows

Keep = Literal["draw", "best", "ensemble"]

STAGES = 300
_CPU_BLOCK, _ACCELERATOR_BLOCK = 256, 2**14  # rows. A CPU wants their outputs in its cache.
_ANY_C = np.geomspace(1e-3, 12, 300)
# Times 1/√n, these suit a log ratio of up to about 100 nats. Beyond that, ξ(n) hardly matters.
_LISTED_C = 8 * 1.5 ** np.arange(7)
_TRUSTED_WEIGHTS = (
    "This trusts the weights, which are from a sampler that is not pbjax's: they must be proper "
    "for this prior, and nothing in that run may have adapted to its own draws."
)


class Annealing(Certifying):
    """The methods of `Problem` that certify weighted hypotheses."""

    def anneal(
        self,
        posterior: Any,
        *,
        key: Array,
        stages: int = STAGES,
        particles: int | None = None,
        keep: Keep = "draw",
        most_rows: int | None = None,
        devices: Devices = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> Certified:
        """Move draws from a trained posterior towards the Gibbs posterior, and certify one of them.

        The draw's importance weight replaces the KL in `bounds.weighted_draws`, which holds whether
        or not the chain has mixed. A pilot run sets the temperature and the step sizes. Keep the
        result whatever it is: the best of several calls must be charged in `choices`.

        Args:
            posterior: The start. It and the prior need `log_prob`, a density on real numbers.
            key: The source of the pilot's and the run's random numbers.
            stages: The number of temperatures. Each takes six gradients on all rows.
            particles: The number of chains. The default is up to 32 for a small problem, and 1 for
                a large one, or one for each device.
            keep: "draw" picks one particle at random, by weights that favour a low bound. "best"
                takes the one with the least bound, which pays for that choice and is seldom as
                tight. "ensemble" keeps all, and predicts with a random one for each row.
            most_rows: Steer by at most this many rows, picked at random. The bound counts all.
            devices: "cpu", "gpu" or a list of JAX devices, which share the particles.
            checkpoint: A file from which the same call resumes, once the pilot is over.
            progress: Whether a long run shows a bar.
        """
        loss, key, stages = self._drawn_loss(keep, posterior), one_key(key), count("stages", stages)
        prior, ledger = self.picked_prior(posterior, self.ledger)
        rows, shares = weighted_rows(self._countings()[-1], None, most_rows)
        identity = purpose_of(f"annealing {stages} {particles} {most_rows}", posterior)
        key, n = key_for(identity, key), self._countings()[-1].n
        chart = Chart(posterior, prior, key_for("chart", key))
        self._require_unseen(loss, Fixed(chart.hypothesis(np.zeros(chart.size))))
        energy = _energy(loss, self._claim, chart, rows.data, shares)

        def evaluate(position: Array) -> tuple[Array, Array]:
            parts = [jax.value_and_grad(chart.log_density)(position, of) for of in (0, 1)]
            return jax.tree.map(lambda *xs: jnp.stack(xs), *parts, energy(position))

        def temperature(risk: float, log_ratio: float) -> float:
            drawn = np.array([-max(0, log_ratio)]), np.clip([risk], 0, 1)
            return n * _best_c(self._forms(n), *drawn, n, ledger)

        with float64(), among(devices):
            if particles is None:
                particles = int(np.clip(2**22 // (len(rows) * chart.size), 1, 32))
            shared = mesh()
            particles = count("particles", particles) + -particles % (shared.size if shared else 1)
            draw = functools.partial(chart.draw, count=particles)
            identity = digest([identity, key, *jax.tree.leaves(rows.data)]) if checkpoint else ""
            positions, log_weights = Sampler(evaluate, draw, temperature, key).run(
                stages, identity, checkpoint, progress
            )
        hypotheses = [*map(chart.hypothesis, positions)]
        found = self._weighted(hypotheses, log_weights, ledger, chart.assumptions, keep, key)
        return found if keep == "ensemble" else dataclasses.replace(found, posterior=posterior)

    def certify_weighted(
        self, hypotheses: Any, log_weights: Any, *, key: Array, keep: Keep = "draw"
    ) -> Certified:
        """Certify the weighted draws of your own sampler, such as an SMC run with a fixed schedule.

        The certificate trusts the weights. For every function g ≥ 0, the mean over the draws of
        weight × g(hypothesis) must have an expectation of at most the prior's mean of g.

        Args:
            hypotheses: A pytree whose arrays have an entry for each of m draws.
            log_weights: Their log importance weights against the prior, never normalised. After SMC
                towards prior × exp(−U), with an evidence Z and shares w, that is ln(m·Z·w) + U.
            key: The source of the pick among the draws.
            keep: As in `anneal`.
        """
        self._drawn_loss(keep, (hypotheses, log_weights))
        log_weights = np.array(log_weights, np.float64)
        each = Ensemble(hypotheses, log_weights, log_weights).members()
        ledger = self.picked_prior(None, self.ledger)[1]
        key = key_for(purpose_of("weighted draws", hypotheses, log_weights), key)
        return self._weighted(each, log_weights, ledger, (_TRUSTED_WEIGHTS,), keep, key)

    def _drawn_loss(self, keep: Keep, given: Any) -> DrawnLoss:
        """Return the loss of one hypothesis. Raise if weighted draws cannot certify it."""
        one_of("keep", keep, get_args(Keep))
        if not isinstance(self._loss, DrawnLoss):
            raise ValueError(
                "weighted draws need the loss of one hypothesis: use Problem, and not an exact one"
            )
        if not is_bounded(self._claim.quantity.range):
            raise ValueError("weighted draws need a loss_range with two finite ends")
        if self._claim.predictor.uses == "mean":
            raise ValueError("weighted draws are certified themselves: leave out predictor")
        if is_traced((given, self.prior, self._rows.data, self._traced_delta)):
            raise TypeError("weighted draws are made and certified outside jit, vmap and sweep")
        self._require_independent("a certificate of weighted draws")
        return self._loss

    def _weighted(
        self,
        hypotheses: list[Any],
        log_weights: np.ndarray,
        ledger: Ledger,
        trusted: tuple[str, ...],
        keep: Keep,
        key: Array,
    ) -> Certified:
        """Score hypotheses that have proper weights, and certify one of them or their ensemble."""
        rows, claim, counted = self._rows, self._claim, self._rows.countings[-1]
        # Proper weights have a mean of at most 1, so by Markov's inequality this is no chance.
        if (excess := special.logsumexp(log_weights) - math.log(len(log_weights))) > 30:
            raise ValueError(
                f"the weights average e^{excess:.0f}, so they are not proper: check any that were "
                "given, and that the prior's log_prob is a density of the whole hypothesis"
            )
        first: Any = Fixed(hypotheses[log_weights.argmax()])
        loss: Any = self._loss.certifiable(first, rows)
        with loss.precision():
            self._require_unseen(loss, loss.in_precision(first))
        losses = self._scored(loss, hypotheses, log_weights)
        ledger, forms = self._paying(ledger, None, is_estimated=False), self._forms(counted.n)
        if not any(self._own_forms):  # which the problem has charged
            ledger = ledger.charging({"form of the bound": len(forms)})

        def shortfall_of(risk: Any) -> Any:
            return risk if claim.side == "upper" else 1 - risk

        risks = counted.mean(shortfall_of(losses))
        most = 1000.0 * rows.n  # nats, at which a bound is vacuous
        log_masses = np.where(log_weights > -np.inf, log_weights, -2 * most) - math.log(len(risks))
        beta = counted.n * _best_c(forms, log_masses, risks, counted.n, ledger)
        logits = log_masses - beta * risks
        log_shares = special.log_softmax(logits)
        shares, ratios = np.exp(log_shares), (log_shares if keep != "best" else 0) - log_masses
        predictor, kept = Predictor("deterministic", uses="one draw"), None
        if keep == "ensemble":
            predictor = claim.predictor if claim.predictor.uses == "average" else Predictor()
        else:
            # A particle that is picked with the probability a has the proper weight mass/a.
            drawn = generator_for("the pick", key).choice(len(shares), p=shares)
            kept = drawn if keep == "draw" else logits.argmax()
            shares = np.eye(len(shares))[kept]
        ratio = min(most, shares @ ratios + 1e-11 * (1 + shares @ (abs(ratios) + abs(log_masses))))

        is_count = rows.groups is None and kept is not None
        is_count = is_count and _is_zero_one(loss, first, rows, claim)
        claim = claim.but(rounding=EXACT if is_count else loss.rounding(claim))

        def certify(counted: Counted) -> Certificate:
            risk = min(1, counted.mean(losses @ shares))
            c = _tightest_form(self._forms(counted.n), shortfall_of(risk), ratio, counted.n, ledger)
            bound = functools.partial(bounds.weighted_draws, c=c)
            own = dataclasses.replace(predictor, bound=bound)
            worded = claim.but(n=counted.n, bound=bound, predictor=own)
            said = [*of_losses(worded, rows, is_sampled=True), *trusted, *loss.assumptions]
            said += self._frozen.assumptions
            evidence = Evidence(risk, max(0, ratio), {"log_ratio": ratio})
            return worded.but(assumptions=said).certify(evidence, ledger)

        certificate = rows.certified(certify)
        ensemble = Ensemble.of(hypotheses, log_weights, log_shares)
        return self._as_result(ensemble, certificate, None if kept is None else hypotheses[kept])

    def _scored(
        self, loss: DrawnLoss, hypotheses: list[Any], log_weights: np.ndarray
    ) -> np.ndarray:
        """The losses in [0, 1], as rows × hypotheses. A hypothesis of weight 0 gets the worst."""
        is_live, worst = log_weights > -np.inf, float(self._claim.side == "upper")
        if not is_live.any():
            return np.full((len(self._rows), len(hypotheses)), worst)
        # One of weight 0 may not be finite, so another stands in for it.
        places = np.where(is_live, np.arange(len(is_live)), log_weights.argmax())
        stack = Ensemble.of([hypotheses[k] for k in places], *np.zeros((2, len(places))))
        found = loss.of_hypothesis(stack, self._rows, self._claim.but(bound=bounds.seeger))
        return np.where(is_live, found, worst)

    @property
    def _own_forms(self) -> list[float | None]:
        """For each of the problem's bounds, its C if it is Catoni's, and else None."""
        return [x.options.get("c") if x.theorem.name == "catoni" else None for x in self._claims]

    def _forms(self, n: int) -> list[float | None]:
        """List the values of Catoni's C that compete on n examples, with None for the kl form."""
        listed = [None, *(_LISTED_C / math.sqrt(n)).tolist()]
        return self._own_forms if any(self._own_forms) else listed


def _catoni(c: np.ndarray, log_evidence: Any, n: int, delta: float) -> np.ndarray:
    """Catoni's bound at each C, from ln Σ mass·exp(−nC·risk). It guides, and never certifies."""
    return np.expm1(np.minimum(log_evidence + math.log(delta), 0) / n) / np.expm1(-c)


def _best_c(
    forms: list[float | None], log_masses: np.ndarray, risks: np.ndarray, n: int, ledger: Ledger
) -> float:
    """The C at which Catoni's bound for weighted hypotheses is least. The kl form allows any C."""
    c = _ANY_C if None in forms else np.array(forms)
    evidence = special.logsumexp(log_masses - n * c[:, None] * risks, axis=1)
    return float(c[_catoni(c, evidence, n, ledger.delta()).argmin()])


def _tightest_form(
    forms: list[float | None], risk: float, log_ratio: float, n: int, ledger: Ledger
) -> float | None:
    """The form with the least bound. The kl form is Catoni's at any C, at the cost of ξ(n)."""

    def bound(form: float | None) -> float:
        c, factor = (np.array([form]), 1) if form else (_ANY_C, 1 + math.sqrt(math.pi * n / 2))
        return _catoni(c, -log_ratio - n * c * risk, n, ledger.delta() / factor).min()

    return min(forms, key=bound)


def _energy(
    loss: DrawnLoss, claim: Claim, chart: Chart, data: Any, shares: np.ndarray
) -> Callable[[Array], tuple[Array, Array]]:
    """Build the function from a position to the mean surrogate loss in [0, 1], and its gradient.

    It works on a block of rows at a time, in the precision of training.
    """
    is_wide = jax.enable_x64.value
    blocks = -(-len(shares) // (_ACCELERATOR_BLOCK if on_accelerator() else _CPU_BLOCK))
    size = -(-len(shares) // (64 * blocks)) * 64  # so that like tables share their compiled code
    numbers = np.arange(blocks * size).reshape(blocks, size)
    stacked = jax.device_put(
        (
            take(data, numbers % len(shares)),
            np.pad(shares, (0, numbers.size - len(shares)))[numbers],
        )
    )

    def of_block(arrays: list[Array], block: Any) -> Array:
        losses = loss.smooth(chart.built(arrays), block[0])
        return block[1] @ shortfall(losses, claim)

    first = jax.tree.map(lambda x: x[0], stacked)
    if not has_gradient(lambda arrays: of_block(arrays, first), chart.blanks):
        raise ValueError(
            "the loss has no gradient, as a 0/1 loss has none: give the problem a smooth surrogate"
        )

    def energy(position: Array) -> tuple[Array, Array]:
        arrays, pull_back = jax.vjp(chart.arrays, position)

        def add(gradient: list[Array], block: Any) -> tuple[list[Array], Array]:
            value, own = jax.value_and_grad(of_block)(arrays, block)
            return [*map(jnp.add, gradient, own)], value

        with jax.enable_x64(is_wide):
            gradient, values = lax.scan(add, [*map(jnp.zeros_like, arrays)], stacked)
        return values.astype(float).sum(), pull_back(gradient)[0]

    return energy
