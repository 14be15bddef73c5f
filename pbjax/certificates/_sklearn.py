"""What the guards read inside a fitted scikit-learn model. They import none of it."""

from importlib import metadata
from typing import Any

BY_PREDICT = "pass its predict method in its place, which skips the check"
_HOLD_OUT = "certify it on new rows with pbjax.certify_holdout"


def internal(model: Any, name: str, remedy: str = _HOLD_OUT) -> Any:
    """An attribute that a guard needs. A default in its place would switch the guard off."""
    if not hasattr(model, name):
        raise ValueError(
            f"this {type(model).__name__} of scikit-learn {metadata.version('scikit-learn')} has "
            f"no {name}, without which pbjax cannot check that a certificate would be valid. Fit "
            f"it again, upgrade pbjax, or {remedy}"
        )
    return getattr(model, name)


def has_categories(model: Any) -> bool:
    """Whether a tree or forest encodes categorical columns itself, as it can since version 1.10."""
    is_asked = model.get_params(deep=False).get("categorical_features") is not None
    return is_asked and internal(model, "is_categorical_") is not None


def encoded(model: Any, X: Any) -> Any:
    """The rows as the nodes of such a tree or forest read them."""
    return internal(model, "_preprocess_X", BY_PREDICT)(X, reset=False)
