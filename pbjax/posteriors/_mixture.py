"""Distributions that are built from others: a mixture of priors, and a product of factors."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from pbjax._numerics import trees
from pbjax._numerics.arrays import floats, one_key, poison
from pbjax._numerics.checks import FINITE_NON_NEGATIVE, KL, is_traced, require
from pbjax.posteriors._libraries import prior_log_prob

_NEGLIGIBLE = 1e4  # a component whose KL exceeds the least by this much contributes exactly 0


@dataclasses.dataclass(frozen=True, init=False)
class Mixture:
    """A prior Σ π_k·P_k, with which one training run covers a list of priors.

    `posterior.kl(mixture)` is the upper bound −ln Σ π_k·exp(−KL(posterior‖P_k)). That is never
    above min_k KL(posterior‖P_k) + ln(1/π_k), which choosing one of the priors would cost.

    Attributes:
        components: Priors over one space of hypotheses. They may be mixtures themselves.
        weights: The π_k, equal by default, and scaled to sum to 1. Like the components, they must
            be fixed without the bound's data. They are static in the pytree, and are never trained.

    Example:
        >>> from pbjax.posteriors import Gaussian
        >>> prior = Mixture([Gaussian.isotropic(0.0, scale=scale) for scale in (0.1, 1, 10)])
        >>> print(f"{Gaussian(jnp.ones(4)).kl(prior):.4f}")
        3.0934
    """

    components: tuple[Any, ...]
    weights: tuple[float, ...]

    def __init__(self, components: Sequence[Any], weights: ArrayLike | None = None) -> None:
        if not isinstance(components, Sequence | Iterator) or isinstance(components, str):
            raise TypeError(f"components must be a list of priors, got {type(components).__name__}")
        if not (components := tuple(components)):
            raise ValueError("components is empty")
        vars(self).update(components=components, weights=_normalised(weights, len(components)))

    def sample(self, key: Array) -> Any:
        """One draw from a component that is picked by weight."""
        log_weights, components = _parts(self)
        picking, drawing = jax.random.split(one_key(key))
        picked = jax.random.categorical(picking, jnp.asarray(log_weights))
        draws = [component.sample(drawing) for component in components]
        shapes = [jax.tree.map(np.shape, draw) for draw in draws]
        leaves, layouts = zip(*map(trees.flatten, draws), strict=True)
        if len({(layout.structure, layout.numbers) for layout in layouts}) > 1 or any(
            [*map(np.shape, each)] != [*map(np.shape, leaves[0])] for each in leaves
        ):
            raise ValueError(f"the components must draw hypotheses of one shape, got {shapes}")
        return layouts[0].build([_pick(picked, each) for each in zip(*leaves, strict=True)])

    def log_prob(self, value: Any) -> Array:
        """The log density at one hypothesis."""
        log_weights, components = _parts(self)
        densities = jnp.stack([prior_log_prob(component, value) for component in components])
        return jax.nn.logsumexp(densities + log_weights.astype(densities.dtype))


def _flatten(mixture: Mixture) -> tuple[list[tuple[Any, Any]], tuple[float, ...]]:
    return [(GetAttrKey("components"), mixture.components)], mixture.weights


def _unflatten(weights: tuple[float, ...], children: Any) -> Mixture:
    mixture = object.__new__(Mixture)  # scaling the weights again could move their last digits
    vars(mixture).update(components=children[0], weights=weights)
    return mixture


jax.tree_util.register_pytree_with_keys(Mixture, _flatten, _unflatten)


def divergence(posterior: Any, prior: Any) -> Array:
    """KL(posterior‖prior). It allows a `Mixture` even if a user's `kl` method does not."""
    is_built_in = type(posterior).__module__.startswith("pbjax.posteriors.")
    if isinstance(prior, Mixture) and not is_built_in:
        return mixture_kl(posterior, prior, batch=False)
    return posterior.kl(prior)


def mixture_kl(posterior: Any, mixture: Mixture, *, batch: bool = True) -> Array:
    """An upper bound on KL(posterior‖mixture): −ln Σ π_k·exp(−KL(posterior‖P_k)).

    It follows from Jensen's inequality for the convex log-sum-exp. It is NaN if any component's KL
    is NaN or negative.

    Args:
        batch: Whether neighbouring components of one shape share a `vmap`, so that a long list
            compiles as fast as a short one. That needs a `posterior.kl` written in JAX.
    """
    log_weights, components = _parts(mixture)
    runs = itertools.groupby(components, _form if batch else lambda _: object())
    groups = [[*group] for _, group in runs]
    kls = jnp.concatenate([_kls(posterior, group) for group in groups])
    least = lax.stop_gradient(kls.min())
    matters = kls - least < _NEGLIGIBLE
    if is_traced(kls):
        # A KL that overflows has an infinite gradient, and 0 times that is NaN. So the KLs are
        # computed again, with the gradients of the negligible components stopped.
        gates = jnp.split(matters, np.cumsum([*map(len, groups)])[:-1])
        kls = jnp.concatenate([_kls(posterior, *pair) for pair in zip(groups, gates, strict=True)])
    gaps = jnp.where(matters, kls - least, _NEGLIGIBLE)
    log_weights = log_weights.astype(kls.dtype)
    # `lost` is 1 − Σ π_k·exp(−gap_k). While it is small, log1p keeps its digits.
    lost = -jnp.sum(jnp.exp(log_weights) * jnp.expm1(-gaps))
    near = -jnp.log1p(-jnp.where(lost < 0.25, lost, 0))
    excess = jnp.where(lost < 0.25, near, -jax.nn.logsumexp(log_weights - gaps))
    return poison(least + excess, KL.contains(kls).all())


def _parts(mixture: Mixture) -> tuple[np.ndarray, list[Any]]:
    """The log weights and components, with nested mixtures flattened and zero weights dropped."""
    log_weights, components = [], []
    for weight, component in zip(mixture.weights, mixture.components, strict=True):
        if weight > 0:
            inner, parts = (
                _parts(component) if isinstance(component, Mixture) else ([0], [component])
            )
            log_weights += [math.log(weight) + each for each in inner]
            components += parts
    return np.array(log_weights), components


def _normalised(weights: ArrayLike | None, size: int) -> tuple[float, ...]:
    if is_traced(weights):
        raise TypeError("weights must be concrete numbers: a prior's weights cannot be trained")
    weights = np.ones(size) if weights is None else weights
    require("weights", weights, FINITE_NON_NEGATIVE)
    array, wanted = np.asarray(weights, np.float64), "weights must hold one for each component"
    chex.assert_shape(array, (size,), custom_message=wanted, exception_type=ValueError)
    if not array.any():
        raise ValueError("weights are all 0")
    array = array / array.max()
    return tuple((array / math.fsum(array)).tolist())


def _form(component: Any) -> Any:
    """A key that is equal for two components if their arrays can be stacked for `vmap`."""
    leaves, layout = trees.flatten(component)
    kinds = [(np.shape(x), jnp.result_type(x)) if _is_numeric(x) else id(x) for x in leaves]
    return layout.structure, layout.numbers, kinds


def _kls(posterior: Any, group: list[Any], gates: Array | None = None) -> Array:
    """The KL to each of a group of stackable components. Gradients flow where `gates` is true."""

    def kl(component: Any, is_open: Array | None) -> Array:
        pair = posterior, component
        own, component = pair if is_open is None else _gated(pair, is_open)
        (value,), wanted = floats(own.kl(component)), "kl must return one number"
        chex.assert_rank(value, 0, custom_message=wanted, exception_type=ValueError)
        return value

    if len(group) == 1:
        return kl(group[0], None if gates is None else gates[0])[None]
    leaves, layouts = zip(*map(trees.flatten, group), strict=True)
    stacks = {
        k: jnp.stack(values) if any(isinstance(x, Array) for x in values) else np.stack(values)
        for k, values in enumerate(zip(*leaves, strict=True))
        if any(value is not values[0] for value in values)
    }

    def stacked_kl(row: dict[int, Any], is_open: Array | None) -> Array:
        return kl(layouts[0].build([row.get(k, x) for k, x in enumerate(leaves[0])]), is_open)

    return jax.vmap(stacked_kl, axis_size=len(group))(stacks, gates)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float)


def _gated(tree: Any, is_open: Array) -> Any:
    """A copy of `tree` through which gradients flow only if `is_open`."""
    return trees.mapped(
        lambda leaf: jnp.where(is_open, leaf, lax.stop_gradient(leaf)),
        tree,
        where=lambda leaf: is_traced(leaf) and trees.is_floating(leaf),
    )


def _pick(index: Array, options: tuple[Any, ...]) -> Any:
    """Select the value that the component at `index` drew for one leaf."""
    if all(_is_numeric(option) and type(option) is not float for option in options):
        return jnp.stack(options)[index]
    if any(option != options[0] for option in options):
        raise ValueError(f"the components differ in a leaf that is no array: {options}")
    return options[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """Independent parts, of any families. A draw is a dictionary of their draws, and their KLs add.

    Attributes:
        parts: A posterior or a prior for each name. `product[name]` is short for `parts[name]`.

    Example:
        >>> from pbjax.posteriors import Categorical, Gaussian
        >>> prior = Product({"slope": Gaussian(0.0), "column": Categorical.uniform(4)})
        >>> sure = Product({"slope": Gaussian(1.0), "column": Categorical(jnp.eye(4)[0] * 50)})
        >>> print(f"{sure.kl(prior):.4f}")
        1.8863
    """

    parts: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.parts[name]

    def sample(self, key: Array) -> dict[str, Any]:
        """Draw from each part independently, and return the draws by name."""
        names = self._names()
        keys = jax.random.split(one_key(key), len(names))
        return {name: self[name].sample(own) for name, own in zip(names, keys, strict=True)}

    def log_prob(self, value: Mapping[str, Any]) -> Array:
        """The sum of the parts' log densities."""
        if sorted(value) != self._names():
            raise ValueError(f"the Product has the parts {self._names()}, not {sorted(value)}")
        return jnp.asarray(sum(prior_log_prob(self[k], value[k]) for k in self._names()))

    def kl(self, prior: "Product | Mixture") -> Array:
        """KL(self‖prior). A `Mixture` may stand for the whole prior, or for any part of it."""
        if isinstance(prior, Mixture):
            return mixture_kl(self, prior, batch=False)
        if not isinstance(prior, Product):
            raise TypeError(f"the prior must be a Product, got {type(prior).__name__}")
        if (names := self._names()) != prior._names():
            raise ValueError(f"the prior has the parts {prior._names()}, and the posterior {names}")
        return jnp.asarray(sum(divergence(self[name], prior[name]) for name in names))

    def _names(self) -> list[str]:
        """The parts' names, sorted as JAX sorts them, so that a key draws the same under `jit`."""
        if not isinstance(self.parts, dict) or not self.parts:
            raise TypeError(f"a Product needs a dictionary of parts, got {self.parts!r:.60}")
        return sorted(self.parts)
