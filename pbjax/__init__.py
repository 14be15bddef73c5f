"""PAC-Bayes bounds as differentiable JAX objectives, with certificates that can be checked.

- `Problem` trains any posterior on any bounded loss, and certifies it. `tune` also picks its
  settings from lists. `posteriors` has families, `predictors` has ways to predict from them, and
  `Rows` splits data between a prior and a bound.
- `bounds` holds the inequalities. `minimize` trains on one, `sweep` tries a grid, and `certify`
  turns a risk and a KL into a `Certificate`.
- `estimators.PACBayesClassifier` trains and certifies on a table, and `certify_holdout` covers any
  fitted classifier on new rows. `certify_by_disagreement` needs no labels for those.
- `models` certifies forests (`vote.certify_ensemble`), networks (`neural.train_and_certify`),
  policies (`bandits.learn_policy`) and more.
- `load` opens whatever any of them saved.

Each part loads when it is first used, and none changes a JAX setting. Reading and verifying a
certificate needs no JAX.
"""

from typing import TYPE_CHECKING

from pbjax._lazy import on_first_use

if TYPE_CHECKING:
    from pbjax import bounds, posteriors, predictors
    from pbjax._numerics.reduction import mean_loss
    from pbjax.certificates import (
        Certificate,
        Evidence,
        Ledger,
        certify,
        certify_by_disagreement,
        certify_confusion,
        certify_holdout,
    )
    from pbjax.divergences import comparator_inverse, kl, kl_inverse, kl_inverse_lower
    from pbjax.optimize import minimize
    from pbjax.problems import Certified, Listed, Problem, Rows, Subsample, Tolerance, tune
    from pbjax.storage import load
    from pbjax.sweeps import static, sweep

__version__ = "0.2.0"

__all__ = [
    "Certificate",
    "Certified",
    "Evidence",
    "Ledger",
    "Listed",
    "Problem",
    "Rows",
    "Subsample",
    "Tolerance",
    "bounds",
    "certify",
    "certify_by_disagreement",
    "certify_confusion",
    "certify_holdout",
    "comparator_inverse",
    "kl",
    "kl_inverse",
    "kl_inverse_lower",
    "load",
    "mean_loss",
    "minimize",
    "posteriors",
    "predictors",
    "static",
    "sweep",
    "tune",
]


_PACKAGES = (
    "bounds",
    "certificates",
    "data",
    "divergences",
    "estimators",
    "models",
    "optimize",
    "plot",
    "posteriors",
    "predictors",
    "problems",
    "storage",
    "sweeps",
)
__getattr__, __dir__ = on_first_use(
    __name__,
    {name: name for name in _PACKAGES}
    | {name: "certificates" for name in __all__ if name.startswith("certify")}
    | dict.fromkeys(("Certificate", "Evidence", "Ledger"), "certificates")
    | dict.fromkeys(("comparator_inverse", "kl", "kl_inverse", "kl_inverse_lower"), "divergences")
    | dict.fromkeys(("static", "sweep"), "sweeps")
    | dict.fromkeys(("Certified", "Listed", "Problem", "Rows", "tune"), "problems")
    | dict.fromkeys(("Subsample", "Tolerance"), "problems")
    | {"load": "storage", "mean_loss": "_numerics.reduction", "minimize": "optimize"},
)
