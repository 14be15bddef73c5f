"""What a posterior is, and what a certificate must say when its code is not pbjax's."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jax import Array

from pbjax.posteriors._adapter import Adapter, distributions_in, library_of
from pbjax.posteriors._mixture import Mixture, Product, mixture_kl


@runtime_checkable
class Posterior(Protocol):
    """The interface of a posterior: `sample` and `kl`. To be trained, it must also be a pytree."""

    def sample(self, key: Array) -> Any:
        """Draw one hypothesis, using no randomness other than `key`."""

    def kl(self, prior: Any) -> Array:
        """KL(self‖prior) in nats, or an upper bound on it, for the law that `sample` draws from."""


def divergence(posterior: Posterior, prior: Any) -> Array:
    """KL(posterior‖prior). It allows a `Mixture` even if a user's `kl` method does not."""
    is_built_in = type(posterior).__module__.startswith("pbjax.posteriors.")
    if isinstance(prior, Mixture) and not is_built_in:
        return mixture_kl(posterior, prior, batch=False)
    return posterior.kl(prior)


def assumptions_of_trust(posterior: Any, prior: Any, *, is_sampled: bool = True) -> tuple[str, ...]:
    """The assumptions that a certificate must state if its KL comes from code outside pbjax.

    There are none if the prior and the posterior are of pbjax's own families. A subclass counts as
    the user's code.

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
    families = dict.fromkeys([*_foreign_families(posterior), *_foreign_families(prior)])
    if not families:
        return ()
    return (
        f"This trusts code that is not pbjax's, that of {' and '.join(families)}: the KL that it "
        "gives must be at least the true one, from the distribution that is drawn to the prior.",
    )


def _foreign_families(distribution: Any) -> Iterator[str]:
    """The names of the classes in a prior or posterior that pbjax did not write."""
    kind = type(distribution)
    is_own = kind.__module__.startswith("pbjax.")  # false for a user's subclass
    if not is_own and not library_of(distribution) and not _is_plain_data(distribution):
        yield f"the user's {kind.__name__}"
    if isinstance(distribution, Mixture):
        for component in distribution.components:
            yield from _foreign_families(component)
        return
    if isinstance(distribution, Product):
        for part in distribution.parts.values():
            yield from _foreign_families(part)
        return
    held = distribution.distribution if isinstance(distribution, Adapter) else distribution
    for part in distributions_in(held):
        library = library_of(part)
        is_own_class = type(part).__module__.partition(".")[0] == library
        owner = f"{library}'s" if is_own_class else f"the user's {library} distribution"
        yield f"{owner} {type(part).__name__}"


def _is_plain_data(prior: Any) -> bool:
    """Whether a prior is only data, such as a number, an array or None, and so holds no code."""
    is_array = isinstance(prior, Array | np.ndarray | np.generic)
    return is_array or prior is None or type(prior) in (int, float, str, tuple, list, dict)
