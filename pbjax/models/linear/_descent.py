"""Moving a Gaussian posterior's mean downhill on a bound, in Nyström coordinates."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from pbjax._jaxpr.compilation import jit_by_size
from pbjax.models.linear._expansion import Basis, Expansion
from pbjax.optimize import minimize


def descend(
    objective: Partial,
    basis: Basis,
    features: np.ndarray,
    starts: np.ndarray,
    *,
    steps: int,
    tol: float,
    settings: Mapping[str, np.ndarray] | None = None,
    together: bool = False,
) -> tuple[Expansion, np.ndarray]:
    """Minimise an objective of a posterior N(w, I) over w, once from each start.

    Args:
        objective: Called with the scores `features @ w`, the KL ½‖w‖², and the run's settings by
            name. Its bound arguments are traced, so data of one shape shares one compilation.
        basis: What w is the coordinates in.
        features: A row of coordinates for each example. Zeros may pad it in both directions.
        starts: A w for each run. It is a vector, or has a column for each class.
        steps: The most steps of a run.
        tol: As in `minimize`.
        settings: Arrays with an entry for each run. One named "intercept" is also the size of a
            constant feature, for which w has one more entry at its end.
        together: Whether the runs advance in step and share each product with the features. That
            pays when those products are most of the work.

    Returns:
        The means, with the runs along their first axis, and the objective's value at each.
    """
    settings = dict(settings or {})
    static = {"steps": steps, "tol": tol, "together": together}
    weights, values = _descend(objective, features, starts, settings, **static)
    by_coordinate = np.asarray(weights, np.float64).swapaxes(0, 1)
    return basis.expansion(by_coordinate, settings.get("intercept")), np.asarray(values)


@jit_by_size(10_000, static_argnames=("steps", "tol", "together"))
def _descend(
    objective: Partial,
    features: Array,
    starts: Array,
    settings: dict[str, Array],
    *,
    steps: int,
    tol: float,
    together: bool,
) -> tuple[Array, Array]:
    def run(start: Array, setting: dict[str, Array]) -> tuple[Array, Array]:
        setting = {name: entry.astype(start.dtype) for name, entry in setting.items()}

        def value(w: Array) -> Array:
            scores = features @ w[: features.shape[1]]
            if "intercept" in setting:
                scores += setting["intercept"] * w[-1]
            return objective(scores, jnp.vdot(w, w) / 2, **setting)

        fit = minimize(value, start, steps=steps, tol=tol)
        return fit.params, fit.value

    if together:
        return jax.vmap(run)(starts, settings)
    return jax.lax.map(lambda arguments: run(*arguments), (starts, settings))
