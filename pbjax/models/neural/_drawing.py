"""A network's scores under fresh weights for every row.

Most weights need not be drawn. If Gaussian weights W enter one row's computation only through one
product x·W with a vector x, then given x its entries are independent Gaussians with mean x·E[W] and
variance x²·Var[W], and those are drawn in their place. This local reparameterisation is wrong for a
weight that is used twice, as in a convolution, a recurrence, a tied layer or a layer applied to
each token. So the traced program decides, leaf by leaf, and every other leaf is really drawn.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from pbjax._numerics import programs
from pbjax._numerics.programs import Program, Step, type_of
from pbjax._numerics.special import safe_sqrt
from pbjax.models.neural._network import Distribution, Network
from pbjax.posteriors import Gaussian

_REARRANGEMENTS = ("copy", "reshape", "squeeze", "transpose")


class _Undrawn(NamedTuple):
    mean: Array
    variance: Array


@dataclasses.dataclass(frozen=True)
class Drawing:
    """The program for one row, whose inputs are `constants`, the weights by name, and the row.

    Attributes:
        local: The weights that are never drawn, each with the product that is drawn instead.
    """

    jaxpr: core.Jaxpr
    constants: list[Any]
    local: dict[str, core.Var]

    @classmethod
    def of(cls, network: Network, posterior: Distribution, inputs: Any) -> Self:
        """Trace the network for rows like those of `inputs`."""
        row = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), inputs)
        program = Program.of(network.alone, posterior.mean, row)
        jaxpr, held = programs.inlined(program.jaxpr)
        jaxpr = jaxpr.replace(eqns=programs.leading_to(jaxpr.outvars, jaxpr.eqns))
        constants = [*held, *programs.unpacked(program.constants, program.vectors)]
        weights = dict(zip(sorted(posterior.mean), jaxpr.invars[len(constants) :], strict=False))
        local = _dense(jaxpr, weights) if isinstance(posterior, Gaussian) else {}
        return cls(jaxpr, constants, local)

    def logits(self, posterior: Distribution, x: Any, key: Array, *, shared: bool = False) -> Array:
        """The scores of a batch. With `shared`, which only trains, rows share the real draws."""
        mean, scale = posterior.mean, jax.tree.map(jnp.exp, posterior.log_scale)
        real = {name: mean[name] for name in sorted(mean) if name not in self.local}
        products = {product: type_of(product) for product in self.local.values()}
        standard = jax.random.normal if isinstance(posterior, Gaussian) else jax.random.laplace
        rows = len(jax.tree.leaves(x)[0])
        noises = _noises(
            standard, key, rows, *([real, products] if shared else [{}, real | products])
        )
        # With a kernel for each row a convolution becomes a grouped one, which is slow on a CPU.
        row_by_row = not shared and jax.default_backend() == "cpu"

        def one(row: Any, own: list[Array]) -> Array:
            noise = dict(zip([*real, *products], [*noises[0], *own], strict=True))
            weights = {k: _Undrawn(mean[k], scale[k] ** 2) for k in self.local}
            weights |= {k: mean[k] + scale[k] * noise[k] for k in real}
            arguments = [*(weights[k] for k in sorted(weights)), *jax.tree.leaves(row)]
            return self._run(arguments, noise, row_by_row)

        return jax.vmap(one)(x, noises[1])

    def floats_per_row(self, posterior: Distribution) -> int:
        """About how many numbers a row takes: its real draws, and its largest result."""
        real = sum(leaf.size for name, leaf in posterior.mean.items() if name not in self.local)
        rows = self.jaxpr.invars[len(self.constants) + len(posterior.mean) :]
        marks = programs.spread(self.jaxpr.eqns, dict.fromkeys(rows, frozenset([0])))
        return real + max(1, *(programs.size(v) // 4 for v in marks if marks[v]))

    def _run(self, arguments: list[Any], noise: dict[Any, Array], row_by_row: bool) -> Array:
        values = dict(zip(self.jaxpr.invars, [*self.constants, *arguments], strict=True))
        for step in self.jaxpr.eqns:
            inputs = programs.variables(step.invars)
            run = programs.evaluator(self.jaxpr, [step], inputs, step.outvars)
            given = [values[v] for v in inputs]
            if row_by_row and step.primitive.name == "conv_general_dilated" and len(given) == 2:
                run = jax.custom_batching.sequential_vmap(functools.partial(_channels_last, step))
            if not any(isinstance(x, _Undrawn) for x in given):
                values.update(zip(step.outvars, run(*given), strict=True))
                continue
            (mean,) = run(*(x.mean if isinstance(x, _Undrawn) else x for x in given))
            (variance,) = run(*(x.variance if isinstance(x, _Undrawn) else x * x for x in given))
            (out,) = step.outvars
            is_product = out in noise
            values[out] = (
                mean + safe_sqrt(variance) * noise[out] if is_product else _Undrawn(mean, variance)
            )
        (result,) = self.jaxpr.outvars
        return jnp.asarray(result.val) if isinstance(result, core.Literal) else values[result]


def _noises(
    standard: Callable[..., Array], key: Array, rows: int, common: dict, each: dict
) -> list[list[Array]]:
    """Noise like each of `common`, and for every row like each of `each`.

    It is cut from one array, since every call of the generator is slow to compile.
    """
    blanks = [*common.values(), *each.values()]
    shapes = [x.shape for x in common.values()] + [(rows, *x.shape) for x in each.values()]
    sizes, dtype = (
        [*map(math.prod, shapes)],
        jnp.result_type(jnp.float32, *(x.dtype for x in blanks)),
    )
    pieces = lax.split(lax.optimization_barrier(standard(key, (sum(sizes),), dtype)), sizes)
    arrays = [p.reshape(s).astype(x.dtype) for p, s, x in zip(pieces, shapes, blanks, strict=True)]
    return [arrays[: len(common)], arrays[len(common) :]]


def _channels_last(step: Step, x: Array, kernel: Array) -> list[Array]:
    """A convolution in the one layout for which XLA's CPU backend has fast code inside a loop."""
    (n, c, *space), (o, i, *window), (out_n, out_c, *out_space) = step.params["dimension_numbers"]
    last = x.ndim - 1
    image = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    operands = x.transpose(n, *space, c), kernel.transpose(*window, i, o)
    result = step.primitive.bind(
        *operands, **step.params | {"dimension_numbers": layout, "out_sharding": None}
    )
    return [jnp.moveaxis(result, range(x.ndim), (out_n, *out_space, out_c))]


def _dense(jaxpr: core.Jaxpr, weights: dict[str, core.Var]) -> dict[str, core.Var]:
    """The weights whose one use is a product with a vector. Of two in one product, the larger."""
    uses: dict[Any, list[Step | None]] = collections.defaultdict(list)
    for step, operands in [*((s, s.invars) for s in jaxpr.eqns), (None, jaxpr.outvars)]:
        for operand in operands:
            if isinstance(operand, core.Var):
                uses[operand].append(step)
    products = {}
    for name, weight in sorted(weights.items(), key=lambda item: programs.size(item[1])):
        while len(uses[weight]) == 1 and (step := uses[weight][0]):
            if step.primitive.name == "dot_general" and _uses_each_entry_once(step, weight):
                products[step.outvars[0]] = name
            if step.primitive.name not in _REARRANGEMENTS:
                break
            weight = step.outvars[0]
    return {name: product for product, name in products.items()}


def _uses_each_entry_once(product: Step, weight: core.Var) -> bool:
    side = int(product.invars[0] is weight)
    other, (contracted, batch) = product.invars[side], product.params["dimension_numbers"]
    paired = {*contracted[side], *batch[side]}
    copies = math.prod(size for axis, size in enumerate(type_of(other).shape) if axis not in paired)
    types = {type_of(x).dtype for x in (*product.invars, *product.outvars)}
    return copies == 1 and isinstance(other, core.Var) and len(types) == 1
