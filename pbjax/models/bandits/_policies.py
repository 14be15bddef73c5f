"""A softmax policy on features, and any policy with its certificates."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._numerics.arrays import floats
from pbjax._numerics.checks import (
    FINITE,
    count,
    require,
)
from pbjax._numerics.special import unit_vector
from pbjax._rows import in_order
from pbjax.certificates import Certificate
from pbjax.certificates._display import figure
from pbjax.posteriors import Gaussian
from pbjax.problems import WithCertificate
from pbjax.storage import (
    Stored,
    Variants,
    require_match,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SoftmaxPolicy:
    """Draw weights from a Gaussian, and then an action from the softmax of its scores.

    The features get a constant 1 at their end, and are scaled to length 1. An action's score is
    their product with its weights.

    Attributes:
        posterior: Isotropic, with a mean of shape (features + 1) × actions.
        columns: The names that the features had, by which a new table's are matched, or None.
    """

    posterior: Gaussian
    columns: tuple[str, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    def act(self, key: Array, features: Any) -> Array:
        """One action for each row of features, with weights of its own."""
        scoring, choosing = jax.random.split(key)
        return jax.random.categorical(choosing, self._draw_scores(scoring, self._scores(features)))

    def probabilities(self, key: Array, features: Any, *, draws: int = 1000) -> Array:
        """An unbiased estimate of each action's probability, for each row of features."""
        return _mean_softmax(self, key, self._scores(features), count("draws", draws))

    def _scores(self, features: Any) -> Array:
        require("features", features := in_order(features, self.columns), FINITE)
        features, mean = floats(features, self.posterior.mean)
        if features.shape[-1:] != (len(mean) - 1,):
            raise ValueError(f"each row needs {len(mean) - 1} features, got shape {features.shape}")
        return jnp.matmul(directions(features), mean, precision="highest")

    def _draw_scores(self, key: Array, scores: Array) -> Array:
        # On a row of length 1 the scores are independent, with the weights' own deviation.
        return Gaussian(scores, self.posterior.log_scale).sample(key)

    def _check_loaded(self) -> None:
        mean, log_scale = self.posterior.mean, self.posterior.log_scale
        require("its weights", np.append(mean, log_scale), FINITE)
        require_match(mean.ndim == 2 and mean.size and np.ndim(log_scale) == 0, "weights and scale")


@jax.jit
def _mean_softmax(policy: SoftmaxPolicy, key: Array, scores: Array, draws: int) -> Array:
    def add(draw: Array, total: Array) -> Array:
        return total + jax.nn.softmax(policy._draw_scores(jax.random.fold_in(key, draw), scores))

    return lax.fori_loop(0, draws, add, jnp.zeros_like(scores)) / draws


def directions(features: Array) -> Array:
    """The rows with a constant 1 at their end, scaled to length 1."""
    ones = jnp.ones((*features.shape[:-1], 1), features.dtype)
    return unit_vector(jnp.concatenate([features, ones], axis=-1))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CertifiedPolicy(WithCertificate, Stored, format="pbjax policy"):
    """A policy, and what a log proves about it.

    Attributes:
        policy: A table of states × actions probabilities, or a `SoftmaxPolicy`.
        certificate: A lower bound on its value: the expected reward per round.
        gain: With `compare=True`, a lower bound on that value less the logging policy's average
            value. Its parts are `certificate` and an upper bound on the latter, with δ/2 each.
    """

    policy: Annotated[Any, Variants(table=np.ndarray, softmax=SoftmaxPolicy)]
    certificate: Certificate
    gain: Certificate | None = None

    @property
    def beats_logging(self) -> bool:
        """Whether the policy is proved to be better than the logging policy was on average."""
        if self.gain is None:
            raise ValueError("pass compare=True: the comparison needs its own share of δ")
        return self.gain.bound > 0

    def _remarks(self) -> Iterator[str]:
        if self.gain is not None:
            yield f"Its gain over the logging policy is at least {figure(self.gain)}."

    def _certificates_by_name(self) -> dict[str, Any]:
        return {"certificate": self.certificate, "gain": self.gain}
