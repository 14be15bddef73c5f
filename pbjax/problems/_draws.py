"""A function of a hypothesis and a row, with a fresh hypothesis for every row.

Given the sample, the results are then independent, so the correction for sampling counts every one.
A certificate takes a few passes over the rows, where shared draws would take one pass for each.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._jaxpr.compilation import compile_for
from pbjax._jaxpr.digests import digest
from pbjax._jaxpr.drawing import RowProgram, Weight
from pbjax._numerics import trees
from pbjax._numerics.arrays import floats, is_key
from pbjax._numerics.devices import on_accelerator
from pbjax._progress import progress_bar
from pbjax._rows import Rows
from pbjax.posteriors import Gaussian, Laplace
from pbjax.posteriors._coordinates import Coordinates

DRAWS = 150_000
_NOISES: dict[type, Callable[..., Array]] = {
    Gaussian: jax.random.normal,
    Laplace: jax.random.laplace,
}
# The most floats and the most rows in one batch. A CPU wants them in its cache.
_CPU_BATCH, _ACCELERATOR_BATCH = (2**22, 500), (2**28, 2**15)
_SLOW_TO_DRAW = 2**16  # weights


class Draws:
    """`fn(hypothesis, row)` for each row of a batch, with local draws where those are exact.

    Args:
        fn: It returns one array.
        posterior: Only its `sample` is used, unless it is exactly a `Gaussian` or a `Laplace`.
        like: A batch of rows, for their shapes and types.
        checked: Whether a result is NaN where a draw or a product has overflowed.
    """

    def __init__(
        self, fn: Callable[[Any, Any], Array], posterior: Any, like: Any, *, checked: bool = False
    ) -> None:
        self._fn, self._posterior, self._checked = fn, posterior, checked
        self._noise = _NOISES.get(type(posterior))
        row = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), like)
        if self._noise is None:

            def with_key(_: Any, given: tuple[Any, Array]) -> Array:
                result = fn(hypothesis := posterior.sample(given[1]), given[0])
                if not checked:
                    return result
                is_finite = [jnp.isfinite(x).all() for x in numbers_in(hypothesis)]
                return jnp.where(jnp.array(is_finite, bool).all(), floats(result)[0], jnp.nan)

            self.program = RowProgram.of(with_key, [], (row, jax.random.key(0)), is_gaussian=False)
            return
        coordinates = Coordinates(posterior.mean)
        means = coordinates.read(posterior.mean, "mean")
        fields = zip(means, coordinates.read(posterior.log_scale, "log_scale"), strict=True)
        self.program = RowProgram.of(
            lambda arrays, row: fn(coordinates.tree(arrays), row),
            [Weight(mean, log_scale.astype(mean.dtype)) for mean, log_scale in fields],
            row,
            is_gaussian=type(posterior) is Gaussian,
        )

    def __call__(self, rows: Any, key: Array, *, shared: bool = False) -> Array:
        """With `shared`, which is only for training, the rows share what is really drawn."""
        if self._noise is not None:
            return self.program.run(rows, key, self._noise, shared=shared, checked=self._checked)
        if shared:
            hypothesis = self._posterior.sample(key)
            return jax.vmap(lambda row: self._fn(hypothesis, row))(rows)
        keys = jax.random.split(key, len(jax.tree.leaves(rows)[0]))
        return self.program.run((rows, keys), key, jax.random.normal, checked=self._checked)

    @property
    def real_draws(self) -> int:
        """About how many numbers are really drawn for one hypothesis."""
        if self._noise is not None:
            return self.program.real_draws
        drawn = jax.eval_shape(lambda k: numbers_in(self._posterior.sample(k)), jax.random.key(0))
        return sum(math.prod(leaf.shape) for leaf in drawn)

    @property
    def batch_size(self) -> int:
        """How many rows fit in a fixed amount of memory."""
        most, rows = _ACCELERATOR_BATCH if on_accelerator() else _CPU_BATCH
        return int(np.clip(most // self.program.floats_per_row, 1, rows))

    @property
    def local_names(self) -> dict[int, str]:
        """The path of each weight that is drawn locally, by its number."""
        if not self.program.local:
            return {}
        mean = self._posterior.mean
        paths = trees.flatten(mean)[1].distinct(trees.paths(mean))
        names = np.array(paths)[Coordinates(mean).are_random].tolist()
        return {number: names[number] for number in self.program.local}

    def is_faithful(self) -> Array:
        """Whether no local draw's rounding could rival its noise. It may be traced."""
        return jnp.all(jnp.array([*map(self.program.is_faithful, self.program.local)], bool))

    def made_faithful(self) -> Self:
        """The same, with real draws wherever rounding could rival the noise."""
        kept = [number for number in self.program.local if self.program.is_faithful(number)]
        for number, name in self.local_names.items():
            if number not in kept and self.program.weights[number].mean.size > _SLOW_TO_DRAW:
                warnings.warn(
                    f"{name!r} is drawn weight by weight, which is far slower, as the rounding in "
                    "its product could rival its noise: widen its scale, or drop a low precision=",
                    RuntimeWarning,
                    stacklevel=2,
                )
        faithful = copy.copy(self)
        faithful.program = self.program.keeping_local(kept)
        return faithful


def numbers_in(hypothesis: Any) -> list[Array]:
    """The arrays of numbers in one draw."""
    return [x for x in jax.tree.leaves(hypothesis) if isinstance(x, Array) and not is_key(x)]


def purpose_of(name: str, *posteriors: Any) -> str:
    """A name for some draws. A posterior that changed after seeing them gets new ones."""
    leaves = jax.tree.leaves(posteriors)
    arrays = [x for x in leaves if isinstance(x, Array | np.ndarray | np.generic | float)]
    return f"{name} {digest(arrays)}"


def whole_passes(draws: int, n: int) -> int:
    """The fewest draws, and at least `draws`, that cover each of n examples equally often."""
    return -(-draws // n) * n


def in_passes(
    draws: Draws,
    take: Callable[[np.ndarray], Any],
    rows: Rows,
    total: int,
    key: Array,
    progress: bool,
) -> Iterator[np.ndarray]:
    """The results of `total` draws that go through the examples in turn, a batch at a time.

    Call it at the highest matrix precision. The rows stay on the host but for one batch.

    Args:
        take: Gives the batch for an array of the examples' numbers.
    """
    draws = draws.made_faithful()
    size, run = min(draws.batch_size, total), None

    def results(batch: Any, number: Array) -> Array:
        return draws(batch, jax.random.fold_in(key, number))

    with progress_bar(total, shown=progress, unit="draw", unit_scale=True) as bar:
        for number, start in enumerate(range(0, total, size)):
            # The last batch is filled up, and cut below.
            batch = take(np.arange(start, start + size) % rows.n), np.uint32(number)
            run = run or compile_for(results, *batch)
            yield (found := np.asarray(run(*batch))[: total - start])
            bar.update(len(found))
