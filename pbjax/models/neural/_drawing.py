"""A network's scores under fresh weights for every row.

Most weights need not be drawn. If Gaussian weights W enter one row's computation only through one
product x·W with a vector x, then given x its entries are independent Gaussians with mean x·E[W] and
variance x²·Var[W], and those are drawn in their place. This local reparameterisation is wrong for a
weight that is used twice, as in a convolution, a recurrence, a tied layer or a layer applied to
each token. So the traced program decides, leaf by leaf, and every other leaf is really drawn.
"""

import collections
import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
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
        local: The weights that are never drawn, because their products are.
    """

    jaxpr: core.Jaxpr
    constants: list[Any]
    local: frozenset[str]

    @classmethod
    def of(cls, network: Network, posterior: Distribution, inputs: Any) -> Self:
        """Trace the network for rows like those of `inputs`."""
        row = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), inputs)
        program = Program.of(network.alone, posterior.mean, row)
        jaxpr, held = programs.inlined(program.jaxpr)
        jaxpr = jaxpr.replace(eqns=programs.leading_to(jaxpr.outvars, jaxpr.eqns))
        constants = [*held, *programs.unpacked(program.constants, program.vectors)]
        weights = dict(zip(sorted(posterior.mean), jaxpr.invars[len(constants) :], strict=False))
        local = _dense(jaxpr, weights) if isinstance(posterior, Gaussian) else frozenset()
        return cls(jaxpr, constants, local)

    def logits(self, posterior: Distribution, x: Any, key: Array, *, shared: bool = False) -> Array:
        """The scores of a batch. With `shared`, which only trains, rows share real draws."""
        family, real = type(posterior), sorted(set(posterior.mean) - self.local)
        drawn = family(*({k: f[k] for k in real} for f in (posterior.mean, posterior.log_scale)))
        undrawn = {
            k: _Undrawn(posterior.mean[k], jnp.exp(2 * posterior.log_scale[k])) for k in self.local
        }
        common_key, key = jax.random.split(key)
        # With a kernel for each row a convolution becomes a grouped one, which is slow on a CPU.
        row_by_row = not shared and jax.default_backend() == "cpu"

        def one(row: Any, key: Array) -> Array:
            own_key, key = jax.random.split(key)
            weights = undrawn | drawn.sample(common_key if shared else own_key)
            arguments = [*(weights[k] for k in sorted(weights)), *jax.tree.leaves(row)]
            return self._run(arguments, key, row_by_row)

        return jax.vmap(one)(x, jax.random.split(key, len(jax.tree.leaves(x)[0])))

    def floats_per_row(self, posterior: Distribution) -> int:
        """About how many numbers a row takes: its real draws, and its largest result."""
        real = sum(leaf.size for name, leaf in posterior.mean.items() if name not in self.local)
        rows = self.jaxpr.invars[len(self.constants) + len(posterior.mean) :]
        marks = programs.spread(self.jaxpr.eqns, dict.fromkeys(rows, frozenset([0])))
        return real + max(programs.size(v) for v in marks if marks[v]) // 4

    def _run(self, arguments: list[Any], key: Array, row_by_row: bool) -> Array:
        values = dict(zip(self.jaxpr.invars, [*self.constants, *arguments], strict=True))
        for number, step in enumerate(self.jaxpr.eqns):
            inputs = programs.variables(step.invars)
            run = programs.evaluator(self.jaxpr, [step], inputs, step.outvars)
            given = [values[v] for v in inputs]
            if row_by_row and step.primitive.name == "conv_general_dilated":
                run = jax.custom_batching.sequential_vmap(run)
            if not any(isinstance(x, _Undrawn) for x in given):
                values.update(zip(step.outvars, run(*given), strict=True))
                continue
            (mean,) = run(*(x.mean if isinstance(x, _Undrawn) else x for x in given))
            (variance,) = run(*(x.variance if isinstance(x, _Undrawn) else x * x for x in given))
            values[step.outvars[0]] = _Undrawn(mean, variance)
            if step.primitive.name == "dot_general":
                noise = jax.random.normal(jax.random.fold_in(key, number), mean.shape, mean.dtype)
                values[step.outvars[0]] = mean + safe_sqrt(variance) * noise
        (result,) = self.jaxpr.outvars
        return jnp.asarray(result.val) if isinstance(result, core.Literal) else values[result]


def _dense(jaxpr: core.Jaxpr, weights: dict[str, core.Var]) -> frozenset[str]:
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
    return frozenset(products.values())


def _uses_each_entry_once(product: Step, weight: core.Var) -> bool:
    side = int(product.invars[0] is weight)
    other, (contracted, batch) = product.invars[side], product.params["dimension_numbers"]
    paired = {*contracted[side], *batch[side]}
    copies = math.prod(size for axis, size in enumerate(type_of(other).shape) if axis not in paired)
    types = {type_of(x).dtype for x in (*product.invars, *product.outvars)}
    return copies == 1 and isinstance(other, core.Var) and len(types) == 1
