"""About how much memory a program needs, by the dimensions of a grid that each array depends on."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence

from jax.extend import core

from pbjax._jaxpr import programs
from pbjax._jaxpr.programs import Sources, Step

Dependence = Mapping[core.Var, Sources]


def peak_bytes(steps: Sequence[Step], dimensions: Dependence) -> collections.Counter[Sources]:
    """The most bytes alive at once, by what they depend on. Compilers' fusing only lowers that."""
    last_use = {v: k for k, step in enumerate(steps) for v in programs.operands([step])}
    freed: dict[float, collections.Counter[Sources]]
    freed = collections.defaultdict(collections.Counter)
    alive: collections.Counter[Sources] = collections.Counter()
    for v in set(last_use).difference(*(step.outvars for step in steps)):
        alive[dimensions.get(v, frozenset())] += programs.size(v)
    peaks = alive.copy()
    for k, step in enumerate(steps):
        for v in step.outvars:
            alive[dimensions[v]] += programs.size(v)
            freed[last_use.get(v, math.inf)][dimensions[v]] += programs.size(v)
        peaks |= alive
        for inner, own in _programs_within(step, dimensions):
            peaks |= alive + peak_bytes(inner.eqns, own)
        alive -= freed[k]
    return peaks


def _programs_within(step: Step, dimensions: Dependence) -> Iterator[tuple[core.Jaxpr, Dependence]]:
    """The programs of a loop, branch or call. What a loop carries depends on all its operands."""
    is_loop = step.primitive.name in ("while", "scan", "custom_vmap_call")
    carried = {v.aval for v in step.outvars[: step.params.get("num_carry")] if is_loop}
    whole = programs.sources_of(step, dimensions)
    own = [dimensions.get(x) if isinstance(x, core.Var) else None for x in step.invars]
    given = [whole if x.aval in carried else d for x, d in zip(step.invars, own, strict=True)]
    for jaxpr in programs.programs_in(step):
        # A branch's index or a loop's condition comes first, so the last operands match.
        pairs = zip(reversed(jaxpr.invars), reversed(given), strict=False)
        yield jaxpr, _dependence(jaxpr.eqns, {v: spanned for v, spanned in pairs if spanned})


def _dependence(steps: Sequence[Step], inputs: Dependence) -> Dependence:
    """`find_sources`, but each result of a call has its own.

    A call in a gradient hands on the data that all cells share, beside what differs between them.
    """
    found = dict(inputs)
    for step in steps:
        found.update(dict.fromkeys(step.outvars, programs.sources_of(step, found)))
        within = [*_programs_within(step, found)] if len(step.outvars) > 1 else []
        if len(within) == 1 and len(within[0][0].outvars) == len(step.outvars):
            ((inner, own),) = within
            for v, x in zip(step.outvars, inner.outvars, strict=True):
                found[v] = own.get(x, frozenset()) if isinstance(x, core.Var) else frozenset()
    return found
