"""The ways from a prior to a certified network: one posterior, or a recursion."""

import contextlib
import dataclasses
import itertools
import pathlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pbjax.certificates import Certificate, Ledger
from pbjax.models._sample import Sample
from pbjax.models.neural import _descent, _issuing
from pbjax.models.neural._descent import Descent, Goal
from pbjax.models.neural._divergence import kl_by_leaf, matched
from pbjax.models.neural._file import Probe
from pbjax.models.neural._issuing import Sampler
from pbjax.models.neural._naming import Distribution, Weights
from pbjax.models.neural._priors import GridPrior
from pbjax.models.neural._result import CertifiedNetwork
from pbjax.models.neural._rows import key_for
from pbjax.models.neural._split import cuts


@dataclasses.dataclass(frozen=True)
class Job:
    """Settings for training and certifying one network."""

    sampler: Sampler
    descent: Descent
    goal: Goal
    ledger: Ledger
    predictor: str
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def named(self, name: str, **settings: Any) -> Descent:
        """A descent with a key and a checkpoint of its own."""
        folder = self.descent.checkpoint
        file = None if folder is None else pathlib.Path(folder, f"{name}.zip")
        key = key_for(name, self.descent.key)
        return dataclasses.replace(self.descent, key=key, checkpoint=file, **settings)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - began

    def once(
        self,
        prior: Distribution | GridPrior,
        sample: Sample,
        *,
        is_learned: bool = False,
        notes: Mapping[str, float] | None = None,
    ) -> CertifiedNetwork:
        """Train one posterior, and certify it on the same rows."""
        network, descent = self.sampler.network, self.named("posterior", notes=notes or {})
        with self.timing("posterior"):
            trained = _descent.posterior(network, prior, sample, sample.n, self.goal, descent)
        posterior, prior, _ = trained
        with self.timing("certificate"):
            if self.predictor == "deterministic":
                key = self.sampler.key
                drawn = _issuing.disintegrated(network, posterior, prior, sample, self.ledger, key)
                return self._result([prior, posterior], *drawn, sample)
            if is_learned:
                return self._trained_or_not(posterior, prior, sample)
            certificate = _issuing.gibbs(self.sampler, posterior, prior, sample, self.ledger)
            return self._result([prior, posterior], posterior.mean, certificate, sample)

    def _trained_or_not(
        self, posterior: Distribution, prior: Distribution | GridPrior, sample: Sample
    ) -> CertifiedNetwork:
        """If the posterior cannot beat a learned prior, that prior is the posterior."""
        ledger = dataclasses.replace(self.ledger, compared={"trained or not": 2})
        unmoved = matched(posterior, prior)[1]
        certificate, untrained = (
            _issuing.gibbs(self.sampler, candidate, prior, sample, ledger)
            for candidate in (posterior, unmoved)
        )
        if untrained.bound < certificate.bound:
            posterior, certificate = unmoved, untrained
        result = self._result([prior, posterior], posterior.mean, certificate, sample)
        return dataclasses.replace(result, untrained_bound=untrained.bound)

    def recursion(
        self, prior: Distribution | GridPrior, sample: Sample, stages: int
    ) -> CertifiedNetwork:
        """Train each stage on the rows so far, for the bound on its own and the later ones."""
        ends = cuts(sample, [2.0**-k for k in range(stages - 1, 0, -1)], f"stages={stages}")
        rests = [sample.draws(start, sample.n) for start in ends[:-1]]
        chain: list[Any] = [prior]
        with self.timing("posterior"):
            for stage, rest in enumerate(rests, 1):
                seen, descent = sample.draws(0, ends[stage]), self.named(f"stage-{stage}")
                posterior, chain[-1], _ = _descent.posterior(
                    self.sampler.network, chain[-1], seen, rest.n, self.goal, descent
                )
                chain.append(posterior)
        with self.timing("certificate"):
            certificate = _issuing.recursive(self.sampler, chain[1:], chain[0], rests, self.ledger)
        return self._result(chain, chain[-1].mean, certificate, rests[-1])

    def _result(
        self, chain: list[Any], weights: Weights, certificate: Certificate, sample: Sample
    ) -> CertifiedNetwork:
        network = self.sampler.network.at(weights)
        links = [kl_by_leaf(later, earlier) for earlier, later in itertools.pairwise(chain)]
        return CertifiedNetwork(
            certificate=certificate,
            kl_by_leaf={name: sum(link[name] for link in links) for name in links[0]},
            seconds=self.seconds,
            bound_rows=np.sort(sample.inputs.numbers),
            _network=network,
            _posterior=chain[-1],
            _prior=chain[-2],
            _probe=Probe.of(network, sample.inputs.tree),
        )
