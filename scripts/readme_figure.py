"""Run the README's example, and draw its result as docs/readme.png."""

import re
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt

import pbjax as pb

ROOT = Path(__file__).parents[1]


def main() -> None:
    code = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    exec(code, example := dict[str, Any]())
    problem, found = example["problem"], example["found"]
    untrained = problem.certify(problem.prior, key=jax.random.key(0))

    figure, (bars, image) = plt.subplots(
        1, 2, figsize=(9, 2.6), width_ratios=(3, 1), layout="constrained"
    )
    pb.plot.certificate({"Prior": untrained, "Trained posterior": found.certificate}, ax=bars)
    weights = found.posterior.mean.reshape(8, 8)
    image.imshow(weights, cmap="RdBu_r", vmin=-abs(weights).max(), vmax=abs(weights).max())
    image.set(xticks=[], yticks=[], xlabel="mean weights (red: odd)")
    figure.savefig(ROOT / "docs" / "readme.png", dpi=110)


if __name__ == "__main__":
    main()
