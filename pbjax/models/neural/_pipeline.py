"""One call from rows to a certified network."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.checks import POSITIVE, count, one_of, require
from pbjax.certificates import Ledger
from pbjax.certificates._holdout import holdout
from pbjax.certificates._ledger import MC_FRACTION
from pbjax.certificates._theorems import PREDICTORS, Bound, as_function
from pbjax.models._sample import Sample
from pbjax.models.neural import _descent
from pbjax.models.neural._choice import Choice, chosen_weights, warn_of_copies, warn_of_statistics
from pbjax.models.neural._descent import BATCH_SIZE, STEPS, Augment, Descent, Goal, Optimizer, Path
from pbjax.models.neural._file import FAMILIES
from pbjax.models.neural._issuing import DRAWS, Sampler
from pbjax.models.neural._job import Job
from pbjax.models.neural._naming import Distribution, Weights, by_name
from pbjax.models.neural._network import Apply, Network
from pbjax.models.neural._objective import Surrogate, of_losses
from pbjax.models.neural._priors import GridPrior, quiet_scale, started
from pbjax.models.neural._result import CertifiedNetwork
from pbjax.models.neural._rows import key_for
from pbjax.models.neural._scoring import fixed_classes
from pbjax.models.neural._split import halves, labelled
from pbjax.optimize._checkpoint import stored_notes


def train_and_certify(
    apply_fn: Apply,
    params: Any,
    X: Any,
    y: Any,
    *,
    key: Array,
    delta: float = 0.05,
    prior: str = "learned",
    predictor: str = "gibbs",
    family: str = "gaussian",
    only: Choice = None,
    prior_scale: Any = None,
    prior_fraction: float = 0.5,
    prior_optimizer: Optimizer = None,
    prior_steps: int = STEPS,
    augment: Augment | None = None,
    stages: int = 6,
    objective: str | Bound = bounds.seeger_objective,
    surrogate: Surrogate | None = None,
    optimizer: Optimizer = None,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    draws: int = DRAWS,
    mc_fraction: float = MC_FRACTION,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
    held_out: bool = False,
    split_key: Array | None = None,
    checkpoint: Path | None = None,
    progress: bool = True,
) -> CertifiedNetwork:
    """Split the rows, train a prior and then a posterior, and bound the network's error rate.

    Args:
        apply_fn: `apply_fn(params, x)` gives a batch's scores, rows × classes.
        params: Any pytree, freshly initialised or trained on other data. It must not have seen X:
            certify a network that has with `pbjax.certify_holdout`, on new rows.
        X: An array of rows, or a tuple or dictionary of such arrays.
        y: The classes, numbered from 0.
        key: The source of the split, the batches and the draws.
        delta: The total probability of failure.
        prior: "learned" trains the prior on a part of the rows, and certifies on the rest. "init"
            centres it at `params`. "recursive" makes each stage's posterior the next one's prior.
        predictor: "gibbs" draws weights for every prediction. "deterministic" is one draw, kept.
        family: "gaussian" or "laplace".
        only: The leaves that are trained and random: a path such as "head", a list of paths, or a
            function of a path. The others stay as they are in `params`. So do running statistics,
            unless they are picked by name.
        prior_scale: A number, a pytree of them, or "grid" to learn it as a `GridPrior`. The default
            is "grid", or for a learned prior a scale that hardly disturbs it on its own rows.
        prior_fraction: A learned prior's share of the rows.
        prior_optimizer: An optax optimiser for a learned prior, which sees the tree of `params`.
            The default is Adam.
        prior_steps: Its number of updates.
        augment: `augment(key, x)` changes a batch of a learned prior's rows.
        stages: The length of a recursion. Each stage doubles the rows seen.
        objective: The bound that the posterior minimises. The certificate is always `seeger`'s.
        surrogate: `surrogate(scores, labels)` gives the objective a loss in [0, 1] for each row.
            The default is a softmax of rescaled scores.
        optimizer: An optax optimiser for the posterior, which works in the prior's standard units.
            Masks and labels for `params` apply to both the mean and the log scale of a leaf.
        steps: Its number of updates, in each stage.
        batch_size: The rows in one update.
        draws: The least number of draws that estimate a Gibbs network's error.
        mc_fraction: The part of `delta` that pays for that estimate.
        groups: For each row, the subject that it belongs to. A group stays on one side of every
            split and counts once.
        choices: The lists from which any setting was picked with the bound's rows, and their sizes.
        held_out: Vouches that `params` were trained on other data alone. Without it, a start that
            already classifies these rows well, or has updated running statistics, draws a warning.
        split_key: A key for the split alone, so that runs with other keys keep the prior's rows. It
            splits by position, so it draws a warning if the rows are not in a random order.
        checkpoint: A folder from which the same call resumes.
        progress: Whether long steps show a bar.
    """
    one_of("prior", prior, ("learned", "init", "recursive"))
    one_of("predictor", predictor, PREDICTORS)
    one_of("family", family, FAMILIES)
    if (prior, predictor) == ("recursive", "deterministic"):
        raise ValueError("the recursive bound is about a Gibbs predictor: pick another prior")
    if prior != "learned" and (augment is not None or prior_optimizer is not None):
        raise ValueError(f"augment and prior_optimizer train a learned prior, and not {prior!r}")
    network = Network.of(apply_fn, params)
    start = chosen_weights(network, only)
    warn_of_copies(network, start)
    source: Literal["key", "split_key"] = "key" if split_key is None else "split_key"
    shuffling, split = key if split_key is None else split_key, None if prior == "init" else source
    sample = labelled(network, start, X, y, groups, shuffling, split=split)
    if not held_out:
        _warn_if_trained(network, start, sample)
    whole = Ledger.of(delta, choices=choices)
    ledger = whole.sampling(mc_fraction) if predictor == "gibbs" else whole
    objective = as_function(objective)
    of_losses(objective, sample.n, delta)  # refuse a bad one now, and not after training the prior
    centred = _centred(FAMILIES[family], start, prior_scale, network)
    job = Job(
        Sampler(network, draws, key, progress),
        Descent(optimizer, steps, batch_size, key, checkpoint, progress),
        Goal(objective, surrogate, ledger.delta()),
        ledger,
        predictor,
    )
    if prior == "recursive":
        return job.recursion(centred, sample, count("stages", stages))
    if prior == "init":
        return job.once(centred, sample)

    own, unseen = halves(sample, prior_fraction)
    descent = job.named("prior", optimizer=prior_optimizer, steps=count("prior_steps", prior_steps))
    with job.timing("prior"):
        mean = _descent.prior_mean(network, start, own, descent, augment)
        notes = {}
        if prior_scale is None:
            # Another device would compute other digits, and then refuse the run's own checkpoint.
            stored = stored_notes(job.named("posterior").checkpoint).get("prior_scale")
            prior_scale = notes["prior_scale"] = stored or quiet_scale(
                network, FAMILIES[family], mean, own, key_for("scale", key)
            )
    learned = _centred(FAMILIES[family], mean, prior_scale, network)
    result = job.once(learned, unseen, is_learned=True, notes=notes)
    mistakes = fixed_classes(network, mean, unseen.inputs) != unseen.labels
    groups = unseen.groups if unseen.grouped else None
    plain = holdout(mistakes, groups, whole, "prior's deterministic", sample.split)
    return dataclasses.replace(result, holdout=plain)


def _warn_if_trained(network: Network, start: Weights, sample: Sample) -> None:
    """With few inputs or few rows a random start can be good by luck, so those pass."""
    warn_of_statistics(network)
    few = sample.thinned(512)
    if len(few.labels) < 50 or sum(x[0].size for x in jax.tree.leaves(few.inputs.tree)) < 10:
        return
    error = np.mean(fixed_classes(network, start, few.inputs) != few.labels)
    if error < (1 - np.bincount(few.labels).max() / len(few.labels)) / 3:
        warnings.warn(
            f"params already err on only {error:.1%} of these rows. If they were trained on any of "
            "them, the certificate is void: start from fresh params, or use certify_holdout on new "
            "rows. If not, pass held_out=True.",
            stacklevel=3,
        )


def _centred(
    family: type[Distribution], mean: Weights, scale: Any, network: Network
) -> Distribution | GridPrior:
    if scale is None or isinstance(scale, str):
        one_of("prior_scale", "grid" if scale is None else scale, ("grid",))
        return started(GridPrior(mean, family=family))
    require("prior_scale", jax.tree.leaves(jax.tree.map(np.min, scale)), POSITIVE)
    return by_name(family(mean, jax.tree.map(np.log, scale)), "prior", mean, network.aliases)
