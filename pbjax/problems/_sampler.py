"""Sequential Monte Carlo from a posterior Q to prior × exp(−β·energy), with proper weights.

The stage at heat b aims at Q^(1−b)·(prior·e^(−β·energy))^b. It reweights the particles, resamples
them if few hold the weight, and moves each by Hamiltonian steps with a Metropolis test. Only a
pilot run adapts: the weights are proper because the run that counts has fixed settings.

The energy is free, so it may be computed in float32. Positions, densities, weights and Metropolis
tests are in float64. A point at which any of them is not finite has the density 0.
"""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics.sharing import by_rows, is_first_process
from pbjax._progress import progress_bar
from pbjax.storage import Format, RawArray

_FORMAT = Format("pbjax annealing", 1, "annealing", opener="anneal(checkpoint=its path)")
_LEAPS, _ACCEPTANCE, _LONGEST_STEP = 6, 0.85, 0.4
_FRICTION, _POWER = 0.5, 1.2
_SECONDS_PER_CHECKPOINT = 30.0


class Particles(NamedTuple):
    """The sampler's state. Each array has an entry for each particle.

    Attributes:
        terms: ln Q, ln prior and the energy at the position.
        gradients: Those of the three terms.
        log_weight: Its mean exponential estimates the mass of the current target.
    """

    position: RawArray
    momentum: RawArray
    terms: RawArray
    gradients: RawArray
    log_weight: RawArray

    def importance(self, beta: float) -> np.ndarray:
        """Each particle's log importance weight against the prior, once the heat has reached 1."""
        with np.errstate(invalid="ignore"):
            found = np.asarray(self.log_weight) + beta * np.asarray(self.terms)[:, 2]
        return np.where(np.isfinite(found), found, -np.inf)


@dataclasses.dataclass(frozen=True)
class _Run:
    """A run's fixed settings and its state after `done` stages, as a checkpoint stores them."""

    identity: str
    beta: float
    steps: np.ndarray
    done: int
    particles: Particles


class Sampler:
    """Anneals particles from a posterior towards the Gibbs posterior. Use it inside `float64`.

    Args:
        evaluate: Maps a position to ln Q, ln prior and the energy, and to their three gradients.
        draw: Maps a key to independent positions from Q, which should have a scale of about 1.
        temperature: Maps an energy and a log ratio to the β that would minimise the bound.
    """

    def __init__(
        self,
        evaluate: Callable[[Array], tuple[Array, Array]],
        draw: Callable[[Array], np.ndarray],
        temperature: Callable[[float, float], float],
        key: Array,
    ) -> None:
        self._draw, self._temperature = draw, temperature
        self._pilot_key, self._key = jax.random.split(key)
        self._stage = compile_for(
            lambda *given: _stage(evaluate, *given), _blank(draw(key)), key, np.zeros(5)
        )

    def run(
        self, stages: int, identity: str, checkpoint: str | os.PathLike[str] | None, progress: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run the pilot and then `stages` stages. Return the positions and their log weights.

        `identity` is a digest of the call, which a checkpoint must share.
        """
        file = None if checkpoint is None else Path(checkpoint)
        pilot = int(np.clip(stages // 8, 25, 200))
        with progress_bar(pilot + stages, shown=progress and is_first_process()) as bar:
            if file and file.exists():
                run = self._resumed(file, identity)
                bar.update(pilot + run.done)
            else:
                beta, trend = self._pilot(pilot, bar)
                steps = np.exp(np.polyval(trend, np.linspace(0, 1, stages))).clip(0, _LONGEST_STEP)
                run = _Run(identity, beta, steps, 0, self._start(self._key))
            saved = -math.inf
            try:
                for run in self._continued(run):  # noqa: B020
                    if time.monotonic() - saved > _SECONDS_PER_CHECKPOINT:
                        saved = _write(file, run)
                    bar.update()
            finally:
                _write(file, run)
        return np.asarray(run.particles.position), run.particles.importance(run.beta)

    def _continued(self, run: _Run) -> Iterator[_Run]:
        """Yield the run after each of its remaining stages."""
        heats, particles = _heats(len(run.steps)), run.particles
        for t in range(run.done, len(run.steps)):
            settings = np.array([t + 1, *heats[t : t + 2], run.beta, run.steps[t]])
            particles, _ = jax.block_until_ready(self._stage(particles, self._key, settings))
            yield dataclasses.replace(run, done=t + 1, particles=particles)

    def _start(self, key: Array) -> Particles:
        return self._evaluated(self._draw(jax.random.fold_in(key, 0)), key)

    def _evaluated(self, positions: np.ndarray, key: Array) -> Particles:
        """Particles of weight 1 at these positions, with fresh momenta."""
        return self._stage(_blank(positions), key, np.zeros(5))[0]

    def _pilot(self, stages: int, bar: Any) -> tuple[float, np.ndarray]:
        """Run briefly with adaptation. Return β, and the log step size as a line over the run."""
        particles, heats = self._start(self._pilot_key), _heats(stages)
        own, prior, energy = np.asarray(particles.terms).T
        ratio = _typical(own, -prior)
        beta = self._temperature(_typical(energy), ratio)
        log_steps = [math.log(min(_LONGEST_STEP, particles.position.shape[1] ** -0.25))]
        for t in range(stages):
            settings = np.array([t + 1, *heats[t : t + 2], beta, math.exp(log_steps[-1])])
            particles, accepted = self._stage(particles, self._pilot_key, settings)
            rate = 0.4 + 8 / (t + 3)
            change = rate * (float(accepted) - _ACCEPTANCE)
            log_steps.append(min(log_steps[-1] + change, math.log(_LONGEST_STEP)))
            bar.update()
        ratio = min(ratio, _typical(-particles.importance(beta)))
        beta = self._temperature(_typical(np.asarray(particles.terms)[:, 2]), ratio)
        settled = slice(stages // 5, None)
        return beta, np.polyfit(np.linspace(0, 1, stages + 1)[settled], log_steps[settled], 1)

    def _resumed(self, file: Path, identity: str) -> _Run:
        """Read a checkpoint. Raise unless it is of this call, and has this prior and energy."""
        run: _Run = _FORMAT.read(file, _Run)
        shapes = jax.tree.map(np.shape, (run.particles, _blank(self._draw(self._key))))
        if run.identity == identity and shapes[0] == shapes[1] and 0 <= run.done <= len(run.steps):
            again = self._evaluated(run.particles.position, self._key).terms
            if np.allclose(again, run.particles.terms, [1e-9, 1e-9, 1e-5], 1e-9, equal_nan=True):
                return run
        raise ValueError(
            f"{file} is the checkpoint of another run, which differs in its rows, loss, prior, "
            "posterior, key or options: name another checkpoint, or delete this one"
        )


def _write(file: Path | None, run: _Run) -> float:
    """Save the run if there is a file, and return the time."""
    if file and is_first_process():
        file.parent.mkdir(parents=True, exist_ok=True)
        _FORMAT.write(file, run)
    return time.monotonic()


def _heats(stages: int) -> np.ndarray:
    return np.linspace(0, 1, stages + 1) ** _POWER


def _typical(*terms: np.ndarray) -> float:
    """The median over the particles of a sum of terms, where that is finite, or else 0."""
    finite = np.isfinite(terms).all(axis=0)
    return float(np.median(np.array(terms)[:, finite].sum(axis=0))) if finite.any() else 0.0


def _blank(positions: np.ndarray) -> Particles:
    count, size = positions.shape
    shapes = (count, size), (count, 3), (count, 3, size), count
    return Particles(positions, *map(np.zeros, shapes))


def _stage(
    evaluate: Callable[[Array], tuple[Array, Array]], particles: Any, key: Array, settings: Array
) -> tuple[Particles, Array]:
    """Reweight, resample and move the particles. Also return their mean chance of acceptance.

    `settings` holds the stage's number, the heats before and after, β and the step size. Stage 0
    only evaluates the terms and draws the momenta, so that the energy is compiled once.
    """
    number, before, heat, beta, step = settings
    is_first, (count, size) = number == 0, particles.position.shape
    keys = jax.random.split(jax.random.fold_in(key, number.astype(int) + 1))
    noise = jax.random.normal(keys[0], (count, size))
    offsets, jitter, coins = jax.random.uniform(keys[1], (3, count))

    rise = particles.terms @ jnp.array([-1, 1, -beta]) * (heat - before)
    particles = particles._replace(
        log_weight=particles.log_weight + jnp.where(jnp.isfinite(rise), rise, -jnp.inf)
    )
    particles = by_rows(_resampled(particles, offsets[0]) if count > 1 else particles)

    kept = jnp.where(is_first, 0, jnp.exp(-_FRICTION * _LEAPS * step))
    here = particles._replace(momentum=kept * particles.momentum + (1 - kept**2) ** 0.5 * noise)
    mix, steps = jnp.array([1 - heat, heat, -heat * beta]), step * (0.7 + jitter[:, None] / 2)

    def leap(_: Any, at: Any) -> Any:
        momentum = at.momentum + steps / 2 * (mix[:, None] * at.gradients).sum(axis=1)
        position = by_rows(at.position + steps * momentum)
        terms, gradients = jax.vmap(evaluate)(position)
        gradients = jnp.where(jnp.isfinite(gradients), gradients, 0)
        momentum += steps / 2 * (mix[:, None] * gradients).sum(axis=1)
        return at._replace(position=position, momentum=momentum, terms=terms, gradients=gradients)

    there = lax.fori_loop(0, jnp.where(is_first, 1, _LEAPS), leap, here)
    gain = (there.terms - here.terms) @ mix + (here.momentum**2 - there.momentum**2).sum(axis=1) / 2
    chance = jnp.where(jnp.isfinite(gain), jnp.exp(jnp.minimum(gain, 0)), 0)
    is_accepted = is_first | (coins < chance)
    # A rejection reverses the momentum, which keeps the target invariant.
    moved = jax.tree.map(
        lambda new, old: jnp.where(is_accepted, new.T, old.T).T,
        there,
        here._replace(momentum=-here.momentum),
    )
    return moved, chance.mean()


def _resampled(particles: Any, offset: Array) -> Particles:
    """Resample systematically if the effective sample size is under half. The mean weight stays."""
    count, total = len(particles.log_weight), jax.nn.logsumexp(particles.log_weight)
    shares = jnp.exp(particles.log_weight - total)
    is_due = jnp.sum(shares**2) * count > 2  # false if all weights are 0
    points = (offset + jnp.arange(count)) / count
    picked = jnp.sum(jnp.cumsum(shares)[:-1] <= points[:, None], axis=1)
    found = jax.tree.map(lambda x: x[jnp.where(is_due, picked, jnp.arange(count))], particles)
    return found._replace(log_weight=jnp.where(is_due, total - math.log(count), found.log_weight))
