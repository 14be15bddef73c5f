"""Train a network on MNIST from scratch, and certify the error rate of its Gibbs predictor."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.networks import MODELS, distorted, layers, mnist
from pbjax.models import neural

DELTA = 0.035
TEST_PASSES = 5

# A learned prior's settings were chosen on the rows that this seed sets aside. Every run keeps
# those very rows, so that they never enter a bound.
SPLIT_SEED, PRIOR_FRACTION = (1219416915, 3122997119), 0.6
LEARNED = {
    "fcn": {"rate": 2e-3, "prior_steps": 6000, "batch_size": 250},
    "cnn": {"rate": 3e-3, "prior_steps": 8000, "batch_size": 128},
}
# Three settings of the posterior were chosen with all training rows. That is free, except in a
# recursion, where posteriors serve as priors. There each is charged as one of the 90 numbers from
# 0.0001 to 900,000 that have one significant digit.
TUNED = {"sharpness of the surrogate": 90, "learning rate": 90, "steps": 90}


def settings(rows: int, model: str, prior: str, augment: bool, effort: float) -> dict[str, Any]:
    """The options of `train_and_certify`."""

    def scaled(amount: float) -> int:
        return max(1, round(effort * amount))

    if prior == "init":
        return {"steps": scaled(6000), "batch_size": 500, "draws": scaled(600_000)}
    if prior == "recursive":
        return {
            "steps": scaled(700),
            "batch_size": 500,
            "draws": scaled(150_000),
            "choices": TUNED,
        }
    own = LEARNED[model]
    steps, rate = scaled(own["prior_steps"]), own["rate"]
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 20, steps)
    order = np.random.default_rng(SPLIT_SEED).permutation(rows).argsort()
    return {
        "prior_rows": order[: round(PRIOR_FRACTION * rows)],
        "prior_optimizer": optax.adamw(schedule, weight_decay=0.1),
        "prior_steps": steps,
        "augment": distorted if augment else None,
        "batch_size": own["batch_size"],
        "steps": scaled(300),
        "draws": scaled(240_000),
    }


def run(arguments: argparse.Namespace) -> tuple[neural.CertifiedNetwork, dict[str, Any]]:
    began = time.perf_counter()
    X, y, X_test, y_test = mnist(arguments.data)
    apply_fn, shapes = MODELS[arguments.model]
    init_key, key, test_key = jax.random.split(jax.random.key(arguments.seed), 3)
    network = neural.train_and_certify(
        apply_fn,
        layers(init_key, shapes),
        X,
        y,
        key=key,
        delta=DELTA,
        prior=arguments.prior,
        checkpoint=arguments.checkpoint,
        **settings(len(y), arguments.model, arguments.prior, arguments.augment, arguments.effort),
    )
    predictions = network.predict(np.tile(X_test, (TEST_PASSES, 1, 1)), key=test_key)
    certificate = network.certificate
    return network, {
        "certificate": certificate.bound,
        "test_error": float(np.mean(predictions != np.tile(y_test, TEST_PASSES))),
        "empirical_risk": certificate.empirical_risk,
        "kl": certificate.kl,
        "n": certificate.n,
        "delta": certificate.delta,
        "draws": certificate.draws,
        "untrained_bound": network.untrained_bound,
        "holdout_bound": network.holdout and network.holdout.bound,
        **{f"{step}_seconds": seconds for step, seconds in network.seconds.items()},
        "total_seconds": time.perf_counter() - began,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="fcn")
    add("--prior", choices=("init", "learned", "recursive"), default="learned")
    add("--data", type=Path, metavar="FILE", help="mnist.npz, as Keras has it; else it downloads")
    add("--json", action="store_true", help="print one JSON object")
    add("--no-augment", dest="augment", action="store_false", help="of a learned prior's images")
    add("--seed", type=int, default=2026, help="of the initialisation, the batches and the draws")
    add("--effort", type=float, default=1.0, help="a factor on the numbers of steps and draws")
    add("--checkpoint", type=Path, metavar="FOLDER", help="resume from here")
    add("--save", type=Path, metavar="FILE", help="write the certified network here")
    arguments = parser.parse_args()
    if not 0 < arguments.effort < np.inf:
        parser.error("--effort must be positive")
    try:
        network, figures = run(arguments)
        if arguments.json:
            record = json.loads(network.certificate.to_json())
            print(json.dumps(figures | {"kl_by_leaf": network.kl_by_leaf, "record": record}))
        else:
            print(network.certificate, end="\n\n")
            print(*(f"{k}: {v:.6g}" for k, v in figures.items() if v is not None), sep="\n")
        if arguments.save:
            network.save(arguments.save)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
