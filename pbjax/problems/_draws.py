"""Evaluate a function on batches of rows, with a fresh posterior draw for each row.

Given the sample, the results are then independent, so the correction for sampling counts every one.
A certificate takes a few passes over the rows, where shared draws would take one pass for each.
"""

import copy
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._jaxpr.compilation import compile_for, digest
from pbjax._jaxpr.drawing import RowProgram, Weight, standard_normals, without_gradient
from pbjax._jaxpr.programs import Program
from pbjax._numerics import trees
from pbjax._numerics.arrays import floats, is_key, nth_key
from pbjax._numerics.checks import POSITIVE, count, is_traced, scalar
from pbjax._numerics.precision import on_accelerator
from pbjax._numerics.reduction import capacity, count_rows, padded
from pbjax._numerics.sharing import by_rows, is_first_process, mesh, placed
from pbjax._progress import progress_bar
from pbjax._rows import Rows
from pbjax.posteriors import (
    FullGaussian,
    Gaussian,
    Laplace,
    LowRankGaussian,
    Product,
    RandomCoordinates,
)

# For an array of limits, an independent whole number from 0 up to each.
Integers = Callable[[Any], Any]

_SMALL = 2**18  # numbers
DRAWS = 150_000
CORRELATED = (FullGaussian, LowRankGaussian)
_NOISES: dict[type, Callable[..., Array]] = {
    Gaussian: standard_normals,
    Laplace: jax.random.laplace,
}
# The most floats and the most rows in one batch. A CPU wants them in its cache.
_CPU_BATCH, _ACCELERATOR_BATCH = (2**22, 500), (2**28, 2**15)
_NARROW_BATCH = 2**16, 4096  # the same for a CPU, where rows are so narrow that more fit
_SLOW_TO_DRAW, _WORTH_SHARING = 2**16, 2**14  # weights
_MOST_SHARED = 6  # passes


@dataclasses.dataclass(frozen=True)
class Subsample:
    """As `draws=`: score only `size` examples, picked at random with replacement.

    The certificate still counts all n examples, and pays for the sampling error. With the bound
    `bet` or `kl_variance`, that error shrinks with the spread of the loss.
    """

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", count("size", self.size))


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """As `draws=`: make as many draws as keep their correction to the bound near `gap`.

    `gap` is in the units of the loss. Pilot draws settle the number beforehand, and are then
    discarded. If fewer than n are enough, they are a `Subsample`.
    """

    gap: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "gap", scalar("gap", self.gap, POSITIVE))


def take(data: Any, numbers: Any) -> Any:
    """The rows of `data` at these positions. Unless those are traced, they stay on the host."""
    return jax.tree.map(lambda leaf: _at(leaf, numbers), data)


def one_of_each(rows: Rows, examples: Any, integers: Integers) -> Any:
    """Pick a random row index from each example's group. Without groups, return `examples`."""
    if rows.groups is None:
        return examples
    order, starts, sizes = rows.members
    return _at(order, _at(starts, examples) + integers(_at(sizes, examples)))


def others(rows: Rows, examples: Any, integers: Integers) -> Any:
    """For each example index, pick a different one at random, or the same one if n is 1."""
    return (examples + 1 + integers(np.full(examples.shape, max(1, rows.n - 1)))) % rows.n


def for_gathering(rows: Rows) -> Rows:
    """Put the rows on the devices, padded so that a similar row count needs no recompilation."""
    ready = copy.copy(rows)
    if not is_traced(rows.data):
        ready.data = placed(by_rows(jax.tree.map(padded, rows.data)))
    if rows.groups is not None:
        ready.members = jax.tree.map(padded, rows.members)
    return ready


def filled_up(data: Any, shares: np.ndarray) -> tuple[Any, np.ndarray]:
    """Pad the data and put them on the devices. Return them with row weights, 0 for the padding.

    A small table is padded to a power of 2, so that tables of about one size share their compiled
    code. For them, compiling is most of the work.
    """
    length, leaves = len(shares), jax.tree.leaves(data)
    if not is_traced(leaves) and sum(leaf.size for leaf in leaves) <= _SMALL:
        length = capacity(length)
    length += -length % (shared.size if (shared := mesh()) else 1)
    if length > len(shares):
        data = take(data, np.arange(length) % len(shares))
    return by_rows(data), np.pad(shares, (0, length - len(shares)))


def map_batches(data: Any, fn: Callable[[Any, Array], Any], size: int) -> Any:
    """Apply `fn(batch, batch_number)` to one batch at a time, and join the per-row results."""
    if (length := count_rows(data)) <= size:
        return fn(jax.tree.map(jnp.asarray, data), jnp.array(0))

    def batch(number: Array) -> Any:
        numbers = (number * size + jnp.arange(size)) % length
        return by_rows(take(data, numbers))

    # Traced apart, so that its constants stay outside the loop, and new ones compile nothing.
    program = Program.of(lambda number: fn(batch(number), number), 0)
    one = jax.checkpoint(lambda number: program(number), prevent_cse=False)  # in the gradient too
    results = lax.map(one, jnp.arange(-(-length // size)))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length], results)


def require_pairs_of_blocks(rows: Rows) -> None:
    """Raise unless the groups are runs of consecutive rows of one length, as β-mixing needs."""
    stretches = np.arange(len(rows)) // (len(rows) // rows.n)
    if rows.groups is None or not np.array_equal(rows.groups, stretches):
        raise ValueError(
            "this bound counts pairs of neighbouring blocks, all of one length: pass "
            "groups=np.arange(steps) // (2 * length), and leave out any steps beyond the last "
            "whole pair"
        )


def integers_from(key: Array) -> Integers:
    """Return a jittable, single-use function from limits to a random integer below each."""
    return lambda limits: jax.random.randint(key, limits.shape, 0, limits)


def _at(array: Any, numbers: Any) -> Any:
    return jnp.asarray(array)[numbers] if is_traced(numbers) else array[np.asarray(numbers)]


class Draws:
    """A callable that evaluates `fn(hypothesis, row)` with a new posterior draw for each row.

    It uses the local reparameterisation trick wherever that gives the same distribution.

    Args:
        fn: A function, such as the loss, that returns one array.
        posterior: Only its `sample` is used, unless it is of a built-in family.
        like: A batch of rows, for their shapes and types.
        checked: Whether a result is NaN where a draw or a product has overflowed.
    """

    def __init__(
        self, fn: Callable[[Any, Any], Array], posterior: Any, like: Any, *, checked: bool = False
    ) -> None:
        self._fn, self._posterior, self._checked = fn, posterior, checked
        self._noise = _NOISES.get(type(posterior))
        row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], jax.typeof(x).dtype), like)

        def of_draw(hypothesis: Any, row: Any) -> Array:
            result = fn(hypothesis, row)
            if not checked:
                return result
            is_finite = [jnp.isfinite(x).all() for x in numbers_in(hypothesis)]
            return jnp.where(jnp.array(is_finite, bool).all(), floats(result)[0], jnp.nan)

        if type(posterior) in CORRELATED:  # one array of noise compiles faster than many keys
            coordinates, self._noise = RandomCoordinates(posterior.mean), standard_normals

            def of_noise(noise: list[Array], row: Any) -> Array:
                drawn = posterior._normal(coordinates).from_noise(*noise)
                return of_draw(coordinates.tree(coordinates.split(drawn)), row)

            blank = jax.eval_shape(lambda: posterior._normal(coordinates).mean)
            standard = Weight(*np.zeros((2, blank.size), blank.dtype))
            self.program = RowProgram.of(of_noise, [standard], row, is_gaussian=False)
            return
        if self._noise is None:

            def with_key(_: Any, given: tuple[Any, Array]) -> Array:
                return of_draw(posterior.sample(given[1]), given[0])

            self.program = RowProgram.of(with_key, [], (row, jax.random.key(0)), is_gaussian=False)
            return
        coordinates = RandomCoordinates(posterior.mean)
        means = coordinates.read(posterior.mean, "mean")
        fields = zip(means, coordinates.read(posterior.log_scale, "log_scale"), strict=True)
        self.program = RowProgram.of(
            lambda arrays, row: fn(coordinates.tree(arrays), row),
            [Weight(mean, log_scale.astype(mean.dtype)) for mean, log_scale in fields],
            row,
            is_gaussian=type(posterior) is Gaussian,
        )

    def __call__(self, rows: Any, key: Array, *, shared: bool = False) -> Array:
        """Apply `fn` to each row under a new draw. With `shared`, for training, rows share one."""
        if self._noise is not None:
            return self.program.run(rows, key, self._noise, shared=shared, checked=self._checked)
        if shared:
            hypothesis = self._posterior.sample(key)
            return jax.vmap(lambda row: self._fn(hypothesis, row))(rows)
        keys = jax.random.split(key, len(jax.tree.leaves(rows)[0]))
        return self.program.run((rows, keys), key, jax.random.normal, checked=self._checked)

    @property
    def real_draws(self) -> int:
        """Estimate how many numbers per hypothesis are drawn without local reparameterisation."""
        if self._noise is not None:
            return self.program.real_draws
        drawn = jax.eval_shape(lambda k: numbers_in(self._posterior.sample(k)), jax.random.key(0))
        return sum(math.prod(leaf.shape) for leaf in drawn)

    @property
    def batch_size(self) -> int:
        """How many rows fit in a fixed amount of memory."""
        most, rows = _ACCELERATOR_BATCH if on_accelerator() else _CPU_BATCH
        width = self.program.floats_per_row
        return max(1, min(most // width, rows), min(_NARROW_BATCH[0] // width, _NARROW_BATCH[1]))

    @property
    def local_names(self) -> dict[int, str]:
        """Map the index of each locally reparameterised weight to its path in the pytree."""
        if not self.program.local:
            return {}
        mean = self._posterior.mean
        paths = trees.flatten(mean)[1].distinct(trees.paths(mean))
        names = np.array(paths)[RandomCoordinates(mean).are_random].tolist()
        return {number: names[number] for number in self.program.local}

    def is_faithful(self) -> Array:
        """Whether rounding error is well below the noise in each locally reparameterised weight."""
        return jnp.all(jnp.array([*map(self.program.is_faithful, self.program.local)], bool))

    def made_faithful(self) -> Self:
        """Return a copy that draws weights explicitly where local reparameterisation is unsafe.

        It is unsafe where a matrix product's rounding error could rival the posterior's noise.
        """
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
    """List the JAX arrays in a hypothesis, leaving out random keys."""
    return [x for x in jax.tree.leaves(hypothesis) if isinstance(x, Array) and not is_key(x)]


def purpose_of(name: str, *posteriors: Any) -> str:
    """Return a label for deriving a random key, made of `name` and a hash of the posteriors.

    So a posterior that was changed after its draws were seen gets new draws.
    """
    leaves = jax.tree.leaves(posteriors)
    arrays = [x for x in leaves if isinstance(x, Array | np.ndarray | np.generic | float)]
    return f"{name} {digest(arrays)}"


def total_draws(draws: int | Subsample, n: int) -> int:
    """A subsample's size, or else `draws` rounded up to whole passes over n examples."""
    if isinstance(draws, Tolerance):
        raise TypeError("a Tolerance is for certify, certified and fit: give a number of draws")
    return draws.size if isinstance(draws, Subsample) else -(-count("draws", draws) // n) * n


def in_passes(
    draws: Draws,
    data: Any,
    n: int,
    total: int,
    key: Array,
    progress: bool,
    *,
    rows_for: Callable[[np.ndarray], np.ndarray] | None = None,
    convert: Callable[[Any], Any] = lambda batch: batch,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (row indices, results) batch by batch, for `total` evaluations of `draws` on `data`.

    Every example is covered equally often. Call it at JAX's highest matmul precision. Only one
    batch at a time is moved to the device.

    Args:
        n: The number of examples, which one pass covers.
        key: From `key_for`.
        rows_for: Picks the rows for some examples, if an example is not simply its row.
        convert: Makes a batch of the data into one for `draws`.
    """
    draws, passes = draws.made_faithful(), total // n
    # Draws that meet one row share the products of that row with the first weights.
    shares = rows_for is None and draws.program.local_weights > _WORTH_SHARING
    rounds = -(-passes // _MOST_SHARED) if shares else passes
    together, run = -(-passes // rounds), None
    size = min(max(1, draws.batch_size // together), rounds * n)

    def results(batch: Any, numbers: Array) -> Array:
        return jax.vmap(lambda k: draws(by_rows(batch), nth_key(key, k)))(numbers)

    shown = progress and is_first_process()
    with progress_bar(total, shown=shown, unit="draw", unit_scale=True) as bar:
        for number, start in enumerate(range(0, rounds * n, size)):
            # The last batch and the last round are filled up, and cut below.
            done, examples = np.divmod(np.arange(start, start + size), n)
            picked = rows_for(examples) if rows_for else examples
            own = np.arange(together, dtype=np.uint32)
            given = convert(take(data, picked)), own + np.uint32(number * together)
            run = run or compile_for(results, *given)
            counts = done * together + own[:, None] < passes
            yield np.stack([picked] * together)[counts], np.asarray(run(*given))[counts]
            bar.update(int(counts.sum()))


class Fixed(NamedTuple):
    """A point mass: a posterior that always draws the same hypothesis."""

    hypothesis: Any

    def sample(self, key: Array) -> Any:
        """Return the fixed hypothesis, whatever the key."""
        return self.hypothesis


def with_score_gradient(
    fn: Callable[[Any, Any], Array], posterior: Any, batch: Any, key: Array
) -> Array | None:
    """Sample each row's loss with a score-function gradient, or None if draws are differentiable.

    Each array of the posterior gets one of two gradients, either of which has the right mean: that
    through the draw if it can, and else the score function's.
    """
    if type(posterior) in (Gaussian, Laplace, *CORRELATED):
        return None
    floating, having = trees.partition(posterior)

    def stepped(of_draw: Callable[[Any], list[Array]]) -> set[int]:
        def results(arrays: list[Array]) -> list[Array]:
            drawn = having(dict(zip(floating, arrays, strict=True))).sample(key)
            return [x.real.astype(float) for x in of_draw(drawn)]

        places = without_gradient(results, [*map(jnp.asarray, floating.values())])
        return {[*floating][k] for k in places}

    if not floating or not (scored := stepped(numbers_in)):
        return None
    scored |= stepped(lambda h: [fn(h, jax.tree.map(lambda x: x[0], batch))])  # as for a 0/1 loss
    fixed = {k: lax.stop_gradient(x) for k, x in floating.items()}
    drawing = having({k: fixed[k] for k in scored})
    scoring = having({k: fixed[k] for k in fixed.keys() - scored})
    leaves, layout = trees.flatten(posterior)
    marks = layout.build([k in scored for k in range(len(leaves))])

    def with_log_prob(hypothesis: Any, row: Any) -> Array:
        held = jax.tree.map(
            lambda x: lax.stop_gradient(x) if isinstance(x, Array) else x, hypothesis
        )
        return jnp.stack(floats(fn(hypothesis, row), _log_prob(scoring, marks, held)))

    losses, log_probs = Draws(with_log_prob, drawing, batch)(batch, key).T
    # Less the other rows' mean, which cuts the noise and leaves the gradient's mean as it is.
    advantage = losses - (losses.sum() - losses) / max(1, len(losses) - 1)
    scores = jnp.where(jnp.isfinite(log_probs), log_probs - lax.stop_gradient(log_probs), 0)
    return losses + lax.stop_gradient(advantage) * scores


def _log_prob(posterior: Any, marks: Any, hypothesis: Any) -> Any:
    """The log probability of `hypothesis`, counting only posterior parts flagged in `marks`."""
    if not any(jax.tree.leaves(marks)):
        return 0.0
    if type(posterior) is Product:
        return sum(_log_prob(posterior[k], marks[k], hypothesis[k]) for k in posterior.parts)
    if not hasattr(posterior, "log_prob"):
        raise ValueError(
            f"some array of the {type(posterior).__name__} gets no gradient through its draws, as "
            "a discrete part's does not: give it a method log_prob(hypothesis) to train by"
        )
    return posterior.log_prob(hypothesis)
