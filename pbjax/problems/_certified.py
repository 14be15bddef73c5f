"""`Certified`: a posterior with its certificate, which predicts and can be saved."""

import contextlib
import dataclasses
import html
import secrets
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from pbjax._numerics.arrays import key_for
from pbjax._rows import Rows, column_names, in_order
from pbjax.certificates import Certificate
from pbjax.problems._draws import Fixed
from pbjax.problems._ensemble import Ensemble
from pbjax.problems._frozen import Frozen
from pbjax.problems._losses import DrawnLoss, NarrowLoss
from pbjax.storage import Stored, restored

_AVERAGED_DRAWS = 256


class WithCertificate:
    """A result that prints as its `certificate` and any remarks. A dataclass needs `repr=False`."""

    certificate: Certificate

    def _remarks(self) -> Iterator[str]:
        return iter(())

    def __repr__(self) -> str:
        remarks = (textwrap.fill(remark, 88) for remark in self._remarks())
        heading = f"{type(self).__name__}, with this certificate:"
        return "\n".join([heading, str(self.certificate), *remarks])

    def _repr_html_(self) -> str:
        remarks = "".join(f"<p>{html.escape(remark)}</p>" for remark in self._remarks())
        return self.certificate._repr_html_() + remarks


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Certified(WithCertificate, Stored, format="pbjax certified"):
    """A posterior with a certificate for its `predict` method, from `Problem.fit` or `tune`.

    A file holds no code, so `load(path, predict=predict)` takes that function again, and tries it
    on made-up inputs. For a posterior of your own family, also give an example of it as `like`.
    If the problem had `frozen` weights, give those again too. Their fingerprint is checked.

    Attributes:
        certificate: The guarantee.
        posterior: The distribution over hypotheses that was certified.
        hypothesis: The one hypothesis that predicts, or None if the predictor draws.
        settings: The entry that `tune` picked from each list.
        untrained_bound: The bound of the untrained posterior, if that was compared.
    """

    certificate: Certificate
    posterior: Any
    hypothesis: Any = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    untrained_bound: float | None = None
    _tables: tuple[tuple[str, ...], ...] = ()  # the column names of each table in the data
    _dtype: str | None = None
    _made_up: Any = None  # rows like the data
    _trial: Any = None  # in a file: the part of them that `predict` takes, a draw, and the results
    _family: str = ""  # in a file: the name of the posterior's class
    _predict: Callable[[Any, Any], Array] | None = dataclasses.field(
        default=None, metadata={"stored": False}
    )

    def predict(self, X: Any, *, key: Array | None = None) -> np.ndarray:
        """The certified predictor's result for each row of `X`, in the certificate's precision.

        Args:
            X: The inputs, as a table or a pytree of arrays with one entry for each row. Named
                columns are matched by name.
            key: Repeats the draws of a predictor that draws. By default they are new in each call,
                as the certificate assumes. An average is taken over 256 draws.
        """
        if self._predict is None:
            raise TypeError(
                "give predict=, a function of a hypothesis and one input, to Problem or to load"
            )
        data = jax.tree.map(self._matched, X, is_leaf=lambda node: isinstance(node, list))
        key = key_for("prediction", jax.random.key(secrets.randbits(31)) if key is None else key)
        if self.hypothesis is None and not hasattr(self.posterior, "sample"):
            raise TypeError(
                "the posterior is of your own family: give load an example of it as like="
            )
        source = self.posterior if self.hypothesis is None else Fixed(self.hypothesis)
        if self.hypothesis is None and self.certificate.averaged:
            return self._on_rows(source, data, key, _AVERAGED_DRAWS).mean(axis=1)
        return self._on_rows(source, data, key, 1)[:, 0]

    def unless(self, untrained: Self) -> Self:
        """Return whichever of this result and `untrained` has the tighter bound (ties: the latter).

        The result records `untrained_bound`. If both bounds are vacuous, this result stays, since a
        prior may predict nothing of use. Both certificates must hold together, as for two
        posteriors of one exact problem, or else split δ by `Ledger.keeping_prior`.
        """
        own, other = self.certificate, untrained.certificate
        is_tighter = own.bound < other.bound if own.side == "upper" else own.bound > other.bound
        kept = self if is_tighter or (own.vacuous and other.vacuous) else untrained
        return dataclasses.replace(kept, untrained_bound=other.bound)

    def _matched(self, table: Any) -> Any:
        """Reorder a table's columns to those of the training table that it matches best by name."""
        given = set(column_names(table) or ())
        ranked = sorted(self._tables, key=lambda names: (given >= {*names}, len(given & {*names})))
        return in_order(table, ranked[-1]) if ranked else table

    def _detach(self) -> Self:
        """Return a copy to save, with trial predictions for `load` to check `predict` against."""
        found = dataclasses.replace(self, _family=self._family or type(self.posterior).__name__)
        if self._predict is None:
            return found
        drawn = self.posterior.sample(jax.random.key(0)) if self.hypothesis is None else None
        rows = self._made_up
        parts = [*rows.values()] if type(rows) is dict else [*rows] if type(rows) is tuple else []
        for inputs in [*sorted(parts, key=lambda x: -sum(map(np.size, jax.tree.leaves(x)))), rows]:
            with contextlib.suppress(IndexError, KeyError, TypeError, ValueError):
                trial = {"inputs": inputs, "drawn": drawn, "result": self._tried(drawn, inputs)}
                return dataclasses.replace(found, _trial=trial)
        warnings.warn("predict takes no part of the data, so load cannot check it", stacklevel=3)
        return dataclasses.replace(found, _trial=None)

    def _attach(self, predict: Any = None, like: Any = None, frozen: Any = None) -> Self:  # type: ignore[override]
        held = Frozen(frozen)
        if predict is not None or frozen is not None:
            held.require_certified(self.certificate.assumptions)
        found, trial = dataclasses.replace(self, _predict=held.given_to(predict)), self._trial
        if like is not None:
            is_stack = isinstance(self.posterior, Ensemble)
            if type(like).__name__ != self._family and not is_stack:
                raise ValueError(f"like must be a {self._family}, got a {type(like).__name__}")
            drawn = like.sample(jax.random.key(0)) if hasattr(like, "sample") else None
            if is_stack:  # whose example is a posterior, or one hypothesis
                like = drawn = like if drawn is None else drawn

            def rebuilt(stored: Any) -> Any:
                return stored if stored is None or drawn is None else restored(stored, drawn)

            trial = trial and trial | {"drawn": rebuilt(trial["drawn"])}
            posterior = restored(self.posterior, like, stacked=is_stack)
            found = dataclasses.replace(
                found, posterior=posterior, hypothesis=rebuilt(self.hypothesis)
            )
        if predict is None or trial is None:
            return found
        mismatch = ValueError(
            "predict does not give what the certified function did: pass the same one, and if a "
            "hypothesis holds your own classes, an example of the posterior as like="
        )
        try:
            result, stored = found._tried(trial["drawn"], trial["inputs"]), trial["result"]
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise mismatch from error
        if result.shape != np.shape(stored) or not np.allclose(result, stored, 1e-3, 1e-6, True):
            raise mismatch
        return found

    def _tried(self, drawn: Any, inputs: Any) -> np.ndarray:
        fixed = Fixed(drawn if self.hypothesis is None else self.hypothesis)
        return self._on_rows(fixed, inputs, jax.random.key(0), 1)

    def _on_rows(self, source: Any, data: Any, key: Array, passes: int) -> np.ndarray:
        assert self._predict is not None
        function = DrawnLoss(self._predict, dtype=self._dtype)
        if NarrowLoss.assumptions[0] in self.certificate.assumptions:
            function = NarrowLoss(self._predict)
        return function.on_rows(source, Rows(data), key=key, passes=passes)

    def _remarks(self) -> Iterator[str]:
        if self.settings:
            shown = (f"{name} = {_in_words(value)}" for name, value in self.settings.items())
            yield f"The settings are {', '.join(shown)}."


def _in_words(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else f"{value!r:.60}"
