"""The `Posterior` protocol, an adapter for distrax and numpyro, and assumptions on outside code."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

from pbjax._jaxpr.programs import Program
from pbjax._numerics.arrays import floats, one_key, poison
from pbjax._numerics.checks import KL, is_traced
from pbjax._numerics.precision import float64
from pbjax._numerics.trees import comes_from
from pbjax.posteriors._gaussians import AnyGaussian, any_gaussian
from pbjax.posteriors._libraries import (
    are_gaussians,
    broadcasts_to,
    distributions_in,
    flatten,
    held,
    library_of,
    summed_log_prob,
    widened,
)
from pbjax.posteriors._mixture import Mixture, Product, mixture_kl

# The distributions whose KL the library computes correctly, each with the parameters that must not
# be negative. The libraries understate the KL of point masses and of masked distributions, and
# distrax's Joint broadcasts its parts together.
_LAWS: dict[str | None, dict[str, tuple[str, ...]]] = {
    "distrax": {
        **dict.fromkeys(["Bernoulli", "Categorical", "Gumbel", "Laplace", "Normal", "Uniform"], ()),
        **dict.fromkeys(["Independent", "Transformed"], ()),
        **dict.fromkeys(["Dirichlet", "Gamma", "VonMises"], ("concentration",)),
        "Beta": ("alpha", "beta"),
    },
    "numpyro": {
        **dict.fromkeys(["CirculantNormal", "MultivariateNormal", "Normal"], ()),
        **dict.fromkeys(["ExpandedDistribution", "Independent"], ()),
        **dict.fromkeys(["Dirichlet", "Gamma", "Weibull"], ("concentration",)),
        "Beta": ("concentration0", "concentration1"),
        "CategoricalProbs": ("probs",),
    },
}


class Adapter:
    """A distribution of distrax or numpyro, or a pytree of them, as a prior or a posterior.

    Batch dimensions, and the distributions in a pytree, are independent factors. Any two
    Gaussians have a KL, whichever library each is from. Any other KL is the library's closed form,
    summed over the factors. A pair without one is refused, never estimated.

    Args:
        source: The distribution, which then stays fixed: a gradient step could take its parameters
            out of their range. With `build`, a pytree of unconstrained parameters to train.
        build: A function from those parameters to the distribution.

    Attributes:
        params: The parameters, or None without `build`.
    """

    def __init__(self, source: Any, *, build: Callable[[Any], Any] | None = None) -> None:
        if build is None:
            _factors(source)
            source, build = None, _Fixed(source)
        elif not callable(build):
            raise TypeError(f"build must be a function, got {type(build).__name__}")
        self.params, self._build = source, build

    def __repr__(self) -> str:
        return f"Adapter({self.params!r}, build={self._build!r})"

    @property
    def distribution(self) -> Any:
        """The wrapped distrax or numpyro distribution, or the pytree of them."""
        return self._build(self.params)

    def sample(self, key: Array) -> Any:
        """One draw, differentiable in `params` where the library reparameterises it."""
        factors, structure = _factors(self.distribution)
        keys = jax.random.split(one_key(key), len(factors))
        return structure.unflatten(
            factor.sample(seed=k) if library_of(factor) == "distrax" else factor.sample(k)
            for factor, k in zip(map(widened, factors), keys, strict=True)
        )

    def log_prob(self, value: Any) -> Array:
        """The log density at one hypothesis."""
        return summed_log_prob(self.distribution, value)

    def kl(self, prior: Any) -> Array:
        """KL(self‖prior), for a library's prior, in an `Adapter` or not, or a Gaussian of pbjax.

        The prior may be broadcast over the batch, and one distribution stands for a whole pytree.
        """
        if isinstance(prior, Mixture):
            return mixture_kl(self, prior, batch=False)
        if isinstance(prior, AnyGaussian):
            return any_gaussian(self, "the posterior of a Gaussian prior").kl(prior)
        factors, structure = _factors(self.distribution)
        priors, prior_structure = _factors(given := held(prior), "the prior")
        if library_of(given):
            priors *= len(factors)
        elif prior_structure != structure:
            raise ValueError(f"the prior is a {prior_structure}, but the posterior a {structure}")
        return jnp.stack([_kl(*pair) for pair in zip(factors, priors, strict=True)]).sum()


jax.tree_util.register_pytree_with_keys(
    Adapter,
    lambda adapter: ([(GetAttrKey("params"), adapter.params)], adapter._build),
    lambda build, children: Adapter(*children, build=build),
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Fixed:
    """A callable that returns a fixed distribution, for an `Adapter` with nothing to train."""

    distribution: Any

    def __call__(self, params: None) -> Any:
        return self.distribution


def with_visible_arrays(posterior: Any) -> Any:
    """Rewrite a traced posterior so that every traced array in it is a leaf of its pytree.

    An `Adapter` whose `build` closes over traced arrays could not be rebuilt after the trace. So it
    is replaced by one whose parameters are its whole distribution.
    """

    def opened(part: Any) -> Any:
        if not _is_adapter(part):
            return part
        program = Program.of(lambda params: jax.tree.leaves(part._build(params)), part.params)
        return Adapter(part.distribution, build=_itself) if is_traced(program.constants) else part

    if not any(map(_is_adapter, jax.tree.leaves(posterior, _is_adapter))):
        return posterior
    return jax.tree.map(opened, posterior, is_leaf=_is_adapter)


def require_buildable(posterior: Any) -> None:
    """Call each `Adapter`'s `build` on concrete values, to run the checks that tracing skips."""
    for part in filter(_is_adapter, jax.tree.leaves(posterior, _is_adapter)):
        with float64():
            _factors(part.distribution)


def _itself(distribution: Any) -> Any:
    return distribution


def _is_adapter(thing: Any) -> bool:
    return isinstance(thing, Adapter)


def _factors(tree: Any, role: str = "what an Adapter holds") -> tuple[list[Any], Any]:
    factors, structure = flatten(tree)
    if not factors or not all(map(library_of, factors)):
        raise TypeError(
            f"{role} must be a distribution of distrax or numpyro, or a pytree of them, "
            f"got {type(tree).__name__}"
        )
    return factors, structure


def _kl(posterior: Any, prior: Any) -> Array:
    if are_gaussians([posterior, prior]):
        return any_gaussian(posterior, "the posterior").kl(prior)
    library, batch = library_of(posterior), posterior.batch_shape
    pair = f"from {type(posterior).__name__} to {type(prior).__name__}"
    if library_of(prior) != library:
        raise TypeError(f"the posterior is {library}'s, but the prior is {library_of(prior)}'s")
    _require_shared_bijectors(posterior, prior)
    if not broadcasts_to(prior.batch_shape, batch) or prior.event_shape != posterior.event_shape:
        raise ValueError(
            f"the prior has the batch shape {prior.batch_shape} and the event shape "
            f"{prior.event_shape}, but the posterior has {batch} and {posterior.event_shape}"
        )
    posterior, prior = widened(posterior), widened(prior)
    try:
        if library == "distrax":
            kls = posterior.kl_divergence(prior)
        else:
            kls = importlib.import_module("numpyro.distributions").kl_divergence(posterior, prior)
    except NotImplementedError as error:
        raise TypeError(
            f"{library} has no closed form for the KL {pair}, and an estimate from draws "
            "would not give a valid bound"
        ) from error
    kls = jnp.broadcast_to(kls, batch)
    is_true = jnp.array([*map(_has_true_kl, distributions_in([posterior, prior]))]).all()
    return poison(jnp.where(kls < 0, 0, kls), KL.contains(kls) & is_true).sum()


def _has_true_kl(law: Any) -> Array:
    """Whether a distribution's parameters satisfy what the library's KL formula assumes.

    Neither library checks that under a trace. A class that is not known to be safe raises.
    """
    library = library_of(law)
    names = [c.__name__ for c in type(law).__mro__ if c.__module__.partition(".")[0] == library]
    known = [name for name in names if name in _LAWS[library]]
    if not known and names[0] != "Distribution":  # a user's class is a stated assumption
        raise TypeError(
            f"{library}'s KL for a {names[0]} cannot be certified, as it may be below the true "
            f"one. Use any of {', '.join(sorted(_LAWS[library]))}, or a dict or list of them"
        )
    checks = [jnp.all(getattr(law, x) >= 0) for name in known for x in _LAWS[library][name]]
    if "MultivariateNormal" in known:
        checks.append(jnp.all(jnp.triu(law.scale_tril, 1) == 0))
    if "CategoricalProbs" in known:
        (probs,) = floats(law.probs)
        slack = 1e-6 + probs.shape[-1] * jnp.finfo(probs.dtype).eps
        checks.append(jnp.all(abs(probs.sum(-1) - 1) < slack))
    return jnp.array(checks, bool).all()


def _require_shared_bijectors(posterior: Any, prior: Any) -> None:
    """distrax takes two bijectors for equal if their programs are, whatever arrays they hold."""
    for pair in zip(distributions_in(posterior), distributions_in(prior), strict=False):
        are_transformed = all(comes_from(part, "distrax", "Transformed") for part in pair)
        are_normal = all(comes_from(p, "distrax", "MultivariateNormalFromBijector") for p in pair)
        if are_transformed and not are_normal:
            own, other = (part.bijector for part in pair)
            if own is not other and not own.same_as(other):
                raise TypeError(
                    "the KL between two Transformed distributions is known only if they share "
                    "their bijector: give both the same object, and train the distribution inside"
                )


@runtime_checkable
class Posterior(Protocol):
    """The interface of a posterior: `sample` and `kl`. To be trained, it must also be a pytree."""

    def sample(self, key: Array) -> Any:
        """Draw one hypothesis, using no randomness other than `key`."""

    def kl(self, prior: Any) -> Array:
        """KL(self‖prior) in nats, or an upper bound on it, for the law that `sample` draws from."""


def assumptions_of_trust(posterior: Any, prior: Any, *, is_sampled: bool = True) -> tuple[str, ...]:
    """The assumptions that a certificate must state if its KL comes from code outside pbjax.

    There are none if the prior and the posterior are of pbjax's own families. A subclass counts as
    the user's code. A library's Gaussian prior adds none, since pbjax only reads its parameters.

    Raises:
        TypeError: If `posterior` lacks `kl`, or `sample` if it is to be sampled.
    """
    needed = ("sample", "kl") if is_sampled else ("kl",)
    missing = [name for name in needed if not callable(getattr(posterior, name, None))]
    if missing:
        hint = ""
        if isinstance(posterior, Mixture):
            hint = ": a Mixture can only be a prior"
        elif distributions_in(posterior):
            hint = ": wrap it in pbjax.posteriors.Adapter"
        elif isinstance(getattr(posterior, "params", None), Posterior):
            hint = ": give its params"
        elif isinstance(posterior, dict) and any(
            isinstance(part, Posterior) for part in posterior.values()
        ):
            hint = ": join its parts in pbjax.posteriors.Product"
        raise TypeError(
            f"a posterior needs sample(key) and kl(prior), but {type(posterior).__name__} has no "
            f"{' and no '.join(missing)}{hint}"
        )
    for part in posterior.parts.values() if isinstance(posterior, Product) else ():
        assumptions_of_trust(part, None, is_sampled=is_sampled)
    families = dict.fromkeys([*_foreign_families(posterior), *_foreign_families(prior, True)])
    if not families:
        return ()
    return (
        f"This trusts code that is not pbjax's, that of {' and '.join(families)}: the KL that it "
        "gives must be at least the true one, from the distribution that is drawn to the prior.",
    )


def _foreign_families(distribution: Any, is_prior: bool = False) -> Iterator[str]:
    """The names of the classes in a prior or posterior that pbjax did not write."""
    kind = type(distribution)
    is_own = kind.__module__.startswith("pbjax.")  # false for a user's subclass
    if not is_own and not library_of(distribution) and not _is_plain_data(distribution):
        yield f"the user's {kind.__name__}"
    if isinstance(distribution, Mixture | Product):
        whole = distribution
        for part in whole.components if isinstance(whole, Mixture) else whole.parts.values():
            yield from _foreign_families(part, is_prior)
        return
    laws = held(distribution)
    for part in () if is_prior and are_gaussians(laws) else distributions_in(laws):
        library = library_of(part)
        is_own_class = type(part).__module__.partition(".")[0] == library
        owner = f"{library}'s" if is_own_class else f"the user's {library} distribution"
        yield f"{owner} {type(part).__name__}"


def _is_plain_data(prior: Any) -> bool:
    """Whether a prior is only data, such as a number, an array or None, and so holds no code."""
    is_array = isinstance(prior, Array | np.ndarray | np.generic)
    return is_array or prior is None or type(prior) in (int, float, str, tuple, list, dict)
