"""Evaluating a function of weights and a row, with fresh random weights for every row of a batch.

Most weights need not be drawn. If Gaussian weights W enter one row's computation only through one
product x·W with a vector x, then given x its entries are independent Gaussians with mean x·E[W] and
variance x²·Var[W], and those are drawn in their place. This local reparameterisation is wrong for a
weight that is used twice, as in a convolution, a recurrence, a tied layer or a layer applied to
each token. So the traced program decides, leaf by leaf, and every other leaf is really drawn.

The local form rounds x·E[W] before adding the noise, where a real draw adds the noise first. Unless
that rounding is far below the noise, a posterior can steer it, and so memorise labels at no KL.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.extend import core
from jax.extend.random import threefry_2x32

from pbjax._jaxpr import programs
from pbjax._jaxpr.compilation import channels_last, compile_for
from pbjax._jaxpr.programs import Program, Step, type_of
from pbjax._numerics.arrays import floats
from pbjax._numerics.precision import on_accelerator
from pbjax._numerics.special import safe_sqrt

_REARRANGEMENTS = ("copy", "reshape", "squeeze", "transpose")
_PRODUCTS = (lax.conv_general_dilated_p, lax.dot_general_p)
_DECISIONS = (lax.argmax_p, lax.argmin_p)
_COMPARISONS = (lax.ge_p, lax.gt_p, lax.le_p, lax.lt_p)
_LOG_SCALES = (-18, 9)  # of the scales whose squares float32 can multiply and add
_HIGHEST = lax.Precision.HIGHEST
_MOST_ROUNDING = 2.0**-7  # of a product, in standard deviations of its noise
_MOST_NOISE = 40  # which no standard draw in float64 exceeds


class Weight(NamedTuple):
    """An array of independent random entries: mean + exp(log_scale) × standard noise."""

    mean: Array
    log_scale: Array


class _Undrawn(NamedTuple):
    mean: Array
    variance: Array


@dataclasses.dataclass(frozen=True)
class RowProgram:
    """A function of random weights and one data row, traced so that each row can get its own draw.

    The inputs of `jaxpr` are `constants`, the weights, and the row.

    Attributes:
        local: For each weight that is never drawn, by position, the product drawn in its place.
    """

    jaxpr: core.Jaxpr
    constants: list[Any]
    weights: list[Weight]
    local: dict[int, core.Var]

    @classmethod
    def of(
        cls, fn: Callable[..., Array], weights: list[Weight], row: Any, *, is_gaussian: bool
    ) -> Self:
        """Trace `fn(arrays, row)`, which gets one array for each weight, for rows like this one."""
        program = Program.of(fn, [weight.mean for weight in weights], row).flat().only(lambda x: x)
        local = _dense(program.jaxpr, program.arguments[: len(weights)]) if is_gaussian else {}
        return cls(program.jaxpr, program.one_by_one, weights, local)

    def keeping_local(self, numbers: Collection[int]) -> Self:
        """A copy that uses local reparameterisation only for the weights at these positions."""
        local = {k: product for k, product in self.local.items() if k in numbers}
        return dataclasses.replace(self, local=local)

    def is_faithful(self, number: int) -> Array:
        """Whether sampling x·W in place of weight W = `number` has negligible rounding, for any x.

        A sum of d terms is off by about √d·u·Σ|x·mean|, where u is the unit of rounding. By
        Cauchy-Schwarz, that Σ is at most the noise times the norm of the d ratios mean/scale.
        A certificate needs this, with the function traced at the highest matrix precision.
        """
        (mean, log_scale), product = self.weights[number], self.local[number]
        weight = self.jaxpr.invars[len(self.constants) + number]
        steps = programs.steps_needed_for([product], self.jaxpr.eqns)
        steps = programs.steps_reading([weight], steps)
        if steps[-1].params["precision"] not in (_HIGHEST, (_HIGHEST, _HIGHEST)):
            return jnp.array(False)  # a GPU would round the operands to three digits
        (x,) = set(programs.operands(steps[-1:])).difference([weight], *(s.outvars for s in steps))
        summed = programs.evaluator(self.jaxpr, steps, [weight, x], [product])
        terms = mean.size / max(1, math.prod(type_of(product).shape))
        unit, (low, high) = float(jnp.finfo(mean.dtype).eps) / 2, _LOG_SCALES

        def test(mean: Array, log_scale: Array) -> Array:
            ones = jnp.ones(type_of(x).shape, type_of(x).dtype)
            norm = jnp.sqrt(summed((mean * jnp.exp(-log_scale)) ** 2, ones)[0].max(initial=0))
            is_in_range = jnp.all((low < log_scale) & (log_scale < high))
            return is_in_range & (math.sqrt(terms) * unit * norm < _MOST_ROUNDING)

        return compile_for(test, mean, log_scale)(mean, log_scale)

    def run(
        self,
        rows: Any,
        key: Array,
        standard: Callable[..., Array],
        *,
        shared: bool = False,
        checked: bool = False,
    ) -> Array:
        """Evaluate the function on each row of a batch, with randomly drawn weights.

        Args:
            standard: Draws the weights' noise, as `jax.random.normal` does.
            shared: Whether the rows share the real draws, which is good only for training.
            checked: Whether the result is NaN where a draw or a product has overflowed. A
                comparison would otherwise hide that, and could score it as no loss.
        """
        means, scales = [w.mean for w in self.weights], [jnp.exp(w.log_scale) for w in self.weights]
        real = {k: mean for k, mean in enumerate(means) if k not in self.local}
        products = {product: type_of(product) for product in self.local.values()}
        common, each = (real, products) if shared else ({}, real | products)
        noises = _noises(standard, key, len(jax.tree.leaves(rows)[0]), common, each)
        # With a kernel for each row a convolution becomes a grouped one, which is slow on a CPU.
        row_by_row = not shared and not on_accelerator()

        def one(row: Any, own: list[Array]) -> Array:
            noise = dict(zip([*real, *products], [*noises[0], *own], strict=True))
            weights: dict[int, Any] = {k: _Undrawn(means[k], scales[k] ** 2) for k in self.local}
            weights |= {k: means[k] + scales[k] * noise[k] for k in real}
            arguments = [*(weights[k] for k in sorted(weights)), *jax.tree.leaves(row)]
            result, is_sound = self._run(arguments, noise, row_by_row, checked)
            if not checked:
                return result
            reaches = (abs(m) + _MOST_NOISE * s for m, s in zip(means, scales, strict=True))
            is_sound += [jnp.isfinite(reach).all() for reach in reaches]
            return jnp.where(jnp.array(is_sound, bool).all(), floats(result)[0], jnp.nan)

        return jax.vmap(one)(rows, noises[1])

    @property
    def has_convolution(self) -> bool:
        """Whether the function has a convolution, which rules out gradients of per-row draws."""
        return any(step.primitive.name == "conv_general_dilated" for step in self.jaxpr.eqns)

    @property
    def real_draws(self) -> int:
        """The number of weights that are sampled directly, without local reparameterisation."""
        return sum(w.mean.size for k, w in enumerate(self.weights) if k not in self.local)

    @property
    def local_weights(self) -> int:
        """The number of scalar weights handled by local reparameterisation, and so never drawn."""
        return sum(self.weights[k].mean.size for k in self.local)

    @property
    def floats_per_row(self) -> int:
        """Estimate the floats that one row needs: its sampled weights plus its largest array."""
        rows = self.jaxpr.invars[len(self.constants) + len(self.weights) :]
        made = (v for step in programs.steps_reading(rows, self.jaxpr.eqns) for v in step.outvars)
        return self.real_draws + max(1, *(programs.size(v) // 4 for v in (*rows, *made)))

    def _run(
        self, arguments: list[Any], noise: dict[Any, Array], row_by_row: bool, checked: bool
    ) -> tuple[Array, list[Array]]:
        """Return one row's result and, if `checked`, flags that are false on overflow."""
        is_sound = []
        values = dict(zip(self.jaxpr.invars, [*self.constants, *arguments], strict=True))
        for step in self.jaxpr.eqns:
            inputs = programs.variables(step.invars)
            run = programs.evaluator(self.jaxpr, [step], inputs, step.outvars)
            given = [values[v] for v in inputs]
            if row_by_row and step.primitive.name == "conv_general_dilated" and len(given) == 2:
                run = sequential_vmap(functools.partial(channels_last, step.params))
            if not any(isinstance(x, _Undrawn) for x in given):
                results = run(*given)
            elif step.outvars[0] in noise:
                results = [_product(run, given, noise[step.outvars[0]])]
            else:
                results = [_Undrawn(*(run(moment)[0] for moment in given[0]))]
            if checked and any(product in noise for product in step.outvars):
                is_sound.append(jnp.isfinite(results[0]).all())
            elif checked and step.primitive in _PRODUCTS:
                is_sound.append(~jnp.isnan(results[0]).any())
            elif checked and (
                step.primitive in _DECISIONS
                or (step.primitive in _COMPARISONS and results[0].size == 1)
            ):
                is_sound += [~jnp.isnan(x).any() for x in given]
            values.update(zip(step.outvars, results, strict=True))
        (result,) = self.jaxpr.outvars
        value = jnp.asarray(result.val) if isinstance(result, core.Literal) else values[result]
        return value, is_sound


def standard_normals(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Standard normal draws. In float32 they use both words of each output, for twice the speed."""
    if dtype != jnp.float32 or not (size := math.prod(shape)):
        return jax.random.normal(key, shape, dtype)
    words = jax.random.key_data(key)
    bits = threefry_2x32((words[0], words[1]), jnp.arange(size, dtype=jnp.uint32))
    uniform = ((bits >> 9).astype(dtype) + 0.5) * 2.0**-22 - 1  # the midpoints of 2²³ intervals
    return (math.sqrt(2) * lax.erf_inv(uniform)).reshape(shape)


def without_gradient(fn: Callable[[list[Any]], list[Array]], leaves: list[Any]) -> set[int]:
    """Return the indices of leaves that affect a result of `fn` but get no gradient from it.

    The logits of a discrete draw are an example.
    """
    program = Program.of(lambda x, t: jax.jvp(fn, (x,), (t,)), leaves, leaves)
    read, count = program.flat().dependencies(), len(leaves)
    pairs = zip(read[: len(read) // 2], read[len(read) // 2 :], strict=True)
    return {k for value, tangent in pairs for k in value if k < count and k + count not in tangent}


def _product(dot: Callable[..., list[Array]], operands: list[Any], noise: Array) -> Array:
    """Sample x·W for Gaussian W by local reparameterisation, scaling x so x² cannot underflow."""
    (x,) = (x.astype(noise.dtype) for x in operands if not isinstance(x, _Undrawn))
    largest = lax.stop_gradient(jnp.max(abs(x), initial=0))
    square = (x / jnp.where(largest > 0, largest, 1)) ** 2
    (mean,) = dot(*(w.mean if isinstance(w, _Undrawn) else w for w in operands))
    (variance,) = dot(*(w.variance if isinstance(w, _Undrawn) else square for w in operands))
    return mean + largest * (safe_sqrt(variance) * noise)


def _noises(
    standard: Callable[..., Array], key: Array, rows: int, common: dict, each: dict
) -> list[list[Array]]:
    """Draw one array of noise for each of `common`, and one per row for each of `each`.

    All are cut from one array, since every call of the generator is slow to compile.
    """
    blanks = [*common.values(), *each.values()]
    if not blanks:
        return [[], []]
    shapes = [x.shape for x in common.values()] + [(rows, *x.shape) for x in each.values()]
    sizes = [*map(math.prod, shapes)]
    dtype = jnp.result_type(jnp.float32, *(x.dtype for x in blanks))
    pieces = lax.split(lax.optimization_barrier(standard(key, (sum(sizes),), dtype)), sizes)
    arrays = [p.reshape(s).astype(x.dtype) for p, s, x in zip(pieces, shapes, blanks, strict=True)]
    return [arrays[: len(common)], arrays[len(common) :]]


def _dense(jaxpr: core.Jaxpr, weights: list[core.Var]) -> dict[int, core.Var]:
    """Find the weights that allow local reparameterisation, as {index: product's variable}.

    Each is used only in one product with a vector. Of two in one product, the larger is kept.
    """
    uses: dict[Any, list[Step | None]] = collections.defaultdict(list)
    for step, operands in [*((s, s.invars) for s in jaxpr.eqns), (None, jaxpr.outvars)]:
        for operand in operands:
            if isinstance(operand, core.Var):
                uses[operand].append(step)
    products = {}
    for number, weight in sorted(enumerate(weights), key=lambda item: programs.size(item[1])):
        while len(uses[weight]) == 1 and (step := uses[weight][0]):
            if step.primitive.name == "dot_general" and _uses_each_entry_once(step, weight):
                products[step.outvars[0]] = number
            is_cast = step.primitive.name == "convert_element_type" and _keeps(step, weight)
            if not is_cast and step.primitive.name not in _REARRANGEMENTS:
                break
            weight = step.outvars[0]
    return {number: product for product, number in products.items()}


def _uses_each_entry_once(product: Step, weight: core.Var) -> bool:
    side = int(product.invars[0] is weight)
    other, contracted = product.invars[side], product.params["dimension_numbers"][0][side]
    is_vector = all(size == 1 or k in contracted for k, size in enumerate(type_of(other).shape))
    return is_vector and isinstance(other, core.Var) and _keeps(product, weight)


def _keeps(step: Step, weight: core.Var) -> bool:
    """Whether the cast `step` gives float32 or float64, and loses none of `weight`'s precision."""
    dtype = type_of(step.outvars[0]).dtype
    return dtype in (np.float32, np.float64) and dtype.itemsize >= type_of(weight).dtype.itemsize
