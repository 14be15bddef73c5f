"""`Certified`: a posterior with its certificate, which predicts and can be saved."""

import dataclasses
import html
import secrets
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from pbjax._numerics.arrays import key_for
from pbjax._rows import Rows, in_order
from pbjax.certificates import Certificate
from pbjax.problems._draws import Fixed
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
    """What `Problem.fit` and `tune` return. The certificate is about `predict`.

    A file holds no code, so `load(path, predict=predict)` takes that function again, and tries it
    on a made-up input. For a posterior of your own family, also give an example of it as `like`.

    Attributes:
        certificate: The guarantee.
        posterior: The distribution over hypotheses that was certified.
        hypothesis: The one hypothesis that predicts, or None if the predictor draws.
        settings: The entry that `tune` picked from each list.
        untrained_bound: The bound of the untrained posterior, if that was compared.
        columns: The names of the table's columns, by which `predict` matches them, or None.
    """

    certificate: Certificate
    posterior: Any
    hypothesis: Any = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    untrained_bound: float | None = None
    columns: tuple[str, ...] | None = None
    _dtype: str | None = None
    _example: Any = None  # a batch of one made-up input
    _trial: Any = None  # in a file: a hypothesis, and its prediction for that input
    _predict: Callable[[Any, Any], Array] | None = dataclasses.field(
        default=None, metadata={"stored": False}
    )

    def predict(self, X: Any, *, key: Array | None = None) -> np.ndarray:
        """The certified predictor's result for each row of `X`, in the certificate's precision.

        Args:
            X: The inputs, as a table or a pytree of arrays with one entry for each row.
            key: Repeats the draws of a predictor that draws. By default they are new in each call,
                as the certificate assumes. An average is taken over 256 draws.
        """
        if self._predict is None:
            raise TypeError(
                "give predict=, a function of a hypothesis and one input, to Problem or to load"
            )
        data = in_order(X, self.columns)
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
        """This result, or `untrained` if its bound is as tight. Either has `untrained_bound` set.

        One event must cover both certificates, as it does two exact posteriors of one problem, or
        else their ledgers must come from `Ledger.keeping_prior`.
        """
        own, other = self.certificate, untrained.certificate
        is_tighter = own.bound < other.bound if own.side == "upper" else own.bound > other.bound
        return dataclasses.replace(self if is_tighter else untrained, untrained_bound=other.bound)

    def _detach(self) -> Self:
        """With one prediction, by which `load` recognises the function `predict`."""
        if self._predict is None:
            return self
        drawn = self.posterior.sample(jax.random.key(0)) if self.hypothesis is None else None
        try:
            return dataclasses.replace(self, _trial={"drawn": drawn, "result": self._tried(drawn)})
        except (IndexError, KeyError, TypeError, ValueError):  # its input is no part of the data
            return dataclasses.replace(self, _trial=None)

    def _attach(self, predict: Any = None, like: Any = None) -> Self:  # type: ignore[override]
        found, trial = dataclasses.replace(self, _predict=predict), self._trial
        if like is not None:
            drawn = like.sample(jax.random.key(0)) if hasattr(like, "sample") else None

            def rebuilt(stored: Any) -> Any:
                return stored if stored is None or drawn is None else restored(stored, drawn)

            trial = trial and trial | {"drawn": rebuilt(trial["drawn"])}
            posterior, hypothesis = restored(self.posterior, like), rebuilt(self.hypothesis)
            found = dataclasses.replace(found, posterior=posterior, hypothesis=hypothesis)
        if predict is None or trial is None:
            return found
        mismatch = ValueError(
            "predict does not give what the certified function did: pass the same one, and if a "
            "hypothesis holds your own classes, an example of the posterior as like="
        )
        try:
            result, stored = found._tried(trial["drawn"]), trial["result"]
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise mismatch from error
        if result.shape != np.shape(stored) or not np.allclose(result, stored, 1e-3, 1e-6, True):
            raise mismatch
        return found

    def _tried(self, drawn: Any) -> np.ndarray:
        fixed = Fixed(drawn if self.hypothesis is None else self.hypothesis)
        return self._on_rows(fixed, self._example, jax.random.key(0), 1)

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
