"""Weighted majority votes."""

from pbjax.models.vote.ensemble import Vote, certify_ensemble
from pbjax.models.vote.moments import Moments

__all__ = ["Moments", "Vote", "certify_ensemble"]
