"""The fields of a certificate, which the code that prints and verifies one reads."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pbjax.certificates._ledger import FrozenDict, Ledger

MOST_LEVELS = 16  # of parts within parts
UNIT_RANGE, REAL_LINE = (0.0, 1.0), (-math.inf, math.inf)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Record:
    """A `Certificate` without its methods. That class describes the fields."""

    bound: float
    delta: float
    n: int
    empirical_risk: float
    kl: float
    predictor: str
    quantity: str
    units: str
    side: Literal["upper", "lower"]
    theorem: str
    parameters: Mapping[str, Any]
    draws: int | None
    margin: float | None
    factor: float
    ledger: Ledger
    assumptions: tuple[str, ...]
    vacuous: bool
    statistics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    loss_range: tuple[float, float] = (0.0, 1.0)
    averaged: bool = False
    parts: Mapping[str, Self] = dataclasses.field(default_factory=dict)
    is_error_rate: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", FrozenDict(self.parameters))
        object.__setattr__(self, "statistics", FrozenDict(self.statistics))
        object.__setattr__(self, "parts", FrozenDict(self.parts))
        object.__setattr__(self, "loss_range", tuple(self.loss_range))
        object.__setattr__(self, "assumptions", tuple(self.assumptions))


def is_bounded(loss_range: tuple[float, float]) -> bool:
    """Whether both ends are finite."""
    return all(map(math.isfinite, loss_range))


def unit_ends(loss_range: tuple[float, float]) -> tuple[float, float]:
    """What a theorem's 0 and 1 stand for. A range with an infinite end is not mapped."""
    return loss_range if is_bounded(loss_range) else UNIT_RANGE


def levels(record: Record) -> int:
    """How deep its parts go."""
    return max((1 + levels(part) for part in record.parts.values()), default=0)
