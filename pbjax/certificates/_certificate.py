"""`Certificate`, with its ways to be printed, stored and verified."""

import dataclasses
from typing import Any, Self

from pbjax.certificates import _display, _format
from pbjax.certificates._record import Record
from pbjax.certificates._verification import Verification, verify


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Certificate(Record):
    """With probability at least 1 − `delta`, the predictor's true risk is within `bound`.

    Get one from `Problem.certify`, `certify`, `certify_holdout` or an estimator. The probability is
    over the sample and over any random split or draw made on the way.

    Attributes:
        bound: The guarantee, computed in float64 and rounded outward.
        delta: The total probability of failure, Monte-Carlo share included.
        n: The number of independent examples, or groups, that the prior never saw.
        empirical_risk: The mean loss on them that enters the theorem, before any correction.
        kl: KL(posterior‖prior), without the cost of any choice.
        predictor: What the guarantee is about, such as "gibbs" or "deterministic".
        quantity: What is bounded, such as "error rate".
        units: The units of `bound`.
        side: "upper" or "lower".
        theorem: The function in `pbjax.bounds` that was applied, or "custom: " and a name.
        parameters: The keyword arguments of that function.
        draws: The number of independent draws behind `empirical_risk`, or None if it is exact.
        margin: θ, if the theorem is applied to the Gibbs predictor's loss at margin θ.
        factor: What the theorem's bound on a Gibbs predictor is multiplied by to cover this one.
            With a margin it is 1/Φ(θ).
        ledger: Each share of δ and each union bound.
        assumptions: What must be true for the guarantee to hold, in plain words.
        vacuous: Whether the bound says nothing that the range of the loss does not.
        statistics: What else enters the theorem, such as a variance, for the loss mapped to [0, 1].
        loss_range: The lowest and highest loss. `bound` and `empirical_risk` are on this scale.
            A theorem for losses without a limit has an infinite end here.
        averaged: Whether the predictor is the posterior's mean prediction under a convex loss, so
            that its risk is at most the Gibbs risk.
        parts: If the guarantee rests on several events, the certificate of each, by name. They
            share `delta`, and `theorem` names the rule that combines them.
        is_error_rate: Whether the quantity counts mistakes, and so prints as a percentage.
    """

    def verify(self) -> Verification:
        """Recompute the bound from the recorded statistics, by a second route in SciPy.

        This checks the arithmetic and the ledger. It cannot check the statistics or assumptions.
        """
        return verify(self)

    def to_json(self) -> str:
        """The fields as one JSON object, beside the keys "format" and "version"."""
        return _format.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote in any release so far. Anything else raises `ValueError`."""
        return cls._from_fields(_format.loads(text))

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        parts = {name: cls._from_fields(part) for name, part in fields.pop("parts").items()}
        return cls(**fields, parts=parts)

    def __repr__(self) -> str:
        return _display.text(self)

    def _repr_html_(self) -> str:
        return _display.html(self)
