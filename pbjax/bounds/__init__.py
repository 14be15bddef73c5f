"""The inequalities, as differentiable functions of summary statistics.

Most bounds take the same four arguments, which broadcast together. One that needs another statistic
takes it after `risk`.

- `risk`: the posterior's mean loss on the sample, for a loss in [0, 1].
- `kl`: KL(posterior‖prior) in nats, for a prior chosen without that sample.
- `n`: the number of independent examples in it.
- `delta`: the probability that the bound may fail, strictly between 0 and 1.

Unless it says otherwise, each bounds the true risk of the Gibbs predictor, for all posteriors at
once. Results are rounded outward. The closed forms are not clipped at 1, so that they keep their
gradient; `certify` clips.
"""

from pbjax.bounds._betting import alphabet_radius as alphabet_radius
from pbjax.bounds._betting import anytime, coin_betting, discrepancy, finite_alphabet, mmd
from pbjax.bounds._dependent import (
    beta_mixing,
    chromatic,
    meta_learning,
    sample_compression,
    transductive,
    u_statistic,
)
from pbjax.bounds._martingales import (
    hoeffding,
    martingale_bernstein,
    martingale_fixed_stake,
    martingale_hoeffding,
    martingale_kl,
)
from pbjax.bounds._other_losses import confusion_ratio, cvar, log_smoothing, quantile, sub_gamma
from pbjax.bounds._pac_bayes_kl import (
    catoni,
    disintegrated,
    lever,
    mcallester,
    occam,
    pac_bayes_lambda,
    quadratic,
    relaxed_kl,
    seeger,
    seeger_objective,
    weighted_draws,
)
from pbjax.bounds._tails import pick_to_learn, test_set
from pbjax.bounds._variance_sensitive import (
    bernstein,
    bet,
    empirical_bernstein,
    fixed_stake,
    kl_variance,
    split_kl,
    unexpected_bernstein,
    variance,
)
from pbjax.bounds._votes import (
    aligned,
    aligned_c_bound,
    c_bound,
    chebyshev_cantelli,
    dirichlet_margin,
    exponential_loss,
    first_order,
    quadratic_loss,
    tandem,
)

__all__ = [
    "aligned",
    "aligned_c_bound",
    "anytime",
    "bernstein",
    "bet",
    "beta_mixing",
    "c_bound",
    "catoni",
    "chebyshev_cantelli",
    "chromatic",
    "coin_betting",
    "confusion_ratio",
    "cvar",
    "dirichlet_margin",
    "discrepancy",
    "disintegrated",
    "empirical_bernstein",
    "exponential_loss",
    "finite_alphabet",
    "first_order",
    "fixed_stake",
    "hoeffding",
    "kl_variance",
    "lever",
    "log_smoothing",
    "martingale_bernstein",
    "martingale_fixed_stake",
    "martingale_hoeffding",
    "martingale_kl",
    "mcallester",
    "meta_learning",
    "mmd",
    "occam",
    "pac_bayes_lambda",
    "pick_to_learn",
    "quadratic",
    "quadratic_loss",
    "quantile",
    "relaxed_kl",
    "sample_compression",
    "seeger",
    "seeger_objective",
    "split_kl",
    "sub_gamma",
    "tandem",
    "test_set",
    "transductive",
    "u_statistic",
    "unexpected_bernstein",
    "variance",
    "weighted_draws",
]
