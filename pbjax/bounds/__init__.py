"""The inequalities, as differentiable functions of summary statistics.

Every bound but `test_set` takes the same four arguments, which broadcast together:

- `risk`: the posterior's mean loss on the sample, for a loss in [0, 1].
- `kl`: KL(posterior‖prior) in nats, for a prior chosen without that sample.
- `n`: the number of independent examples in it.
- `delta`: the probability that the bound may fail, strictly between 0 and 1.

Each bounds the true risk of the Gibbs predictor, for all posteriors at once. Results are rounded
outward. The closed forms are not clipped at 1, so that they keep their slope; `certify` clips.
"""

from pbjax.bounds.dependent import chromatic, transductive
from pbjax.bounds.fixed_parameter import catoni, hoeffding
from pbjax.bounds.pac_bayes_kl import (
    mcallester,
    pac_bayes_lambda,
    quadratic,
    relaxed_kl,
    seeger,
    seeger_objective,
)
from pbjax.bounds.single import occam, test_set

__all__ = [
    "catoni",
    "chromatic",
    "hoeffding",
    "mcallester",
    "occam",
    "pac_bayes_lambda",
    "quadratic",
    "relaxed_kl",
    "seeger",
    "seeger_objective",
    "test_set",
    "transductive",
]
