"""Trains and certifies for other tests: `problem_worker.py OUT DEVICES [PORT RANK]`."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import pbjax as pb
from pbjax.posteriors import Gaussian

rng = np.random.default_rng(0)
X = rng.normal(size=(4201, 4))  # no multiple of the devices, and more than one block
Y = np.sign(X[:, 0] + 0.5 * rng.normal(size=len(X)))


def figures(folder, devices):
    """For each kind of problem, its trained mean and bounds; and a device's share of the rows."""
    prior, key, found = Gaussian.diagonal(np.zeros(4)), jax.random.key(0), {}

    def loss(w, row):
        return jax.nn.sigmoid(-4 * row[1] * (row[0] @ w))

    def errors(posterior, rows):
        spread = jnp.linalg.norm(rows[0] * jnp.exp(posterior.log_scale), axis=1)
        losses = jax.scipy.special.ndtr(-rows[1] * (rows[0] @ posterior.mean) / spread)
        note = lambda sharding: shares.add(sharding.shard_shape((len(losses),))[0] / len(losses))  # noqa: E731
        if len(losses) > 2:
            jax.debug.inspect_array_sharding(losses, callback=note)
        return losses

    shares = set()
    problems = {
        "sampled": pb.Problem(loss, (X, Y), prior),
        "groups": pb.Problem(loss, (X, Y), prior, groups=np.arange(len(X)) // 3),
        "exact": pb.Problem.exact(errors, (X[:501], Y[:501]), prior),
        "in blocks": pb.Problem.exact(errors, (X, Y), prior),
    }
    for name, problem in problems.items():
        options = {"key": key, "devices": devices}
        fit = problem.train(prior, steps=40, checkpoint=Path(folder, name), **options)
        bound = problem.certify(fit.params, draws=5000, **options).bound
        untrained = problem.certify(prior, draws=5000, **options).bound
        found[name] = {"mean": fit.params.mean.tolist(), "bound": bound, "untrained": untrained}

    def build(scale):  # its rows are made anew while the objective is traced
        own = Gaussian(np.zeros(4), jnp.log(scale) * jnp.ones(4))
        return pb.Problem.exact(errors, (X[:501], Y[:501]), own)

    tuned = pb.tune(build, {"scale": pb.Listed([0.5, 2.0])}, prior, steps=40, devices=devices)
    annealing = {"key": key, "stages": 10, "particles": 4, "most_rows": 256, "devices": devices}
    annealed = problems["sampled"].anneal(prior, **annealing).certificate.bound
    return {
        "annealed": annealed,
        "problems": found,
        "tuned": tuned.certificate.bound,
        "shares": sorted(shares),
    }


def main(out, devices, port=None, rank="0"):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    found = figures(out, "cpu")
    try:
        other = pb.Problem(lambda h, x: jnp.tanh(h - x) ** 2, X[:, int(rank)], Gaussian(0.0))
        other.certify(other.prior, key=jax.random.key(0), draws=1, devices="cpu")
    except ValueError as error:
        found["refusal"] = str(error)
    Path(out, f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
