"""Measure pbjax against its targets. Run it on an idle machine.

Speeds are ratios within this run. They are of warm calls, unless a part says that it times a first.
"""

import argparse
import os
import platform
from pathlib import Path

import jax

from benchmarks import (
    bandits,
    classifier,
    coclustering,
    compression,
    core,
    disagreement,
    networks,
    origin,
    policies,
    processes,
    release,
    small_networks,
    sweeps,
    votes,
)

PARTS = {
    "inverse": core.inverse,
    "sweep": core.sweep,
    "reduced": sweeps.reduced,
    "trainings": sweeps.trainings,
    "agreement": sweeps.agreement,
    "screening": release.screening,
    "small-sweep": release.small_sweep,
    "first-problem": release.first_problem,
    "first-origin": release.first_origin,
    "readme": release.readme,
    "network": release.network,
    "first-trainings": release.first_trainings,
    "inverse-kept": release.inverse,
    "fit-kept": release.default_fit,
    "table": release.table,
    "start-up": release.start_up,
    "chunks": sweeps.chunks,
    "tightness": classifier.tightness,
    "command": classifier.command,
    "scale": classifier.scale,
    "grid-search": classifier.grid_search,
    "origin": origin.tables,
    "origin-small": origin.small_tables,
    "origin-svm": origin.rival,
    "origin-time": origin.fit_time,
    "heads": origin.heads,
    "head-size": origin.head_size,
    "mnist-dense": small_networks.mnist_dense,
    "mnist-cnn": small_networks.mnist_convolutional,
    "fashion-dense": small_networks.fashion_dense,
    "digits-network": small_networks.digits,
    "forests": votes.forests,
    "mushroom": votes.mushroom,
    "new-rows": votes.new_rows,
    "vote-size": votes.size,
    "vote-learners": votes.learners,
    "processes": processes.concrete,
    "bandit-speed": bandits.simulator,
    "bandit-coverage": bandits.coverage,
    "bandit-logs": policies.logs,
    "cocluster-speed": coclustering.speed,
    "cocluster-size": coclustering.size,
    "draws": networks.draws,
    "picked-kernel": compression.picked_kernel,
    "picked-cnn": compression.picked_cnn,
    "coded-head": compression.coded_head,
    "coded-cnn": compression.coded_cnn,
    "disagreement": disagreement.trained_on_all,
    "own-loop": networks.own_loop,
}


def main() -> None:
    # Some parts start processes of their own, which need their share of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--data", type=Path, help="a folder of the data sets; else they download")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}; {os.cpu_count()} {platform.machine()} cores")
    for name in arguments.parts or PARTS:
        print(f"\n## {name}", flush=True)
        PARTS[name](arguments.data)


if __name__ == "__main__":
    main()
