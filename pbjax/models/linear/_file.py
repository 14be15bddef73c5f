"""The files of `KernelClassifier`, `KernelRegressor` and `KernelRanker`.

Each holds the landmarks that its function uses. A kernel that is a function is code, so the file
holds some of its values, by which `load` recognises it. A precomputed kernel needs only its width.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pbjax._numerics.checks import NON_NEGATIVE, POSITIVE, interval, one_of
from pbjax.models import _model_file as file
from pbjax.models.linear._expansion import Expansion
from pbjax.models.linear._kernels import KERNELS, CustomKernel, Kernel, PrecomputedKernel
from pbjax.models.linear._predictors import KernelClassifier, KernelRanker, KernelRegressor

_PROBED_ROWS = 32


@dataclasses.dataclass(frozen=True)
class _Probe:
    """Stands for a kernel that is a function: some training rows, and its matrix on them."""

    rows: np.ndarray
    values: np.ndarray


def _with_kernel(model: Any, kernel: Any) -> Any:
    return dataclasses.replace(model, _mean=dataclasses.replace(model._mean, kernel=kernel))


def _detach(model: Any) -> Any:
    kernel, rows = model._mean.kernel, model._mean.landmarks[:_PROBED_ROWS]
    model = dataclasses.replace(model, _mean=model._mean.pruned())
    if isinstance(kernel, CustomKernel):
        return _with_kernel(model, _Probe(rows, kernel(rows, rows)))
    if isinstance(kernel, PrecomputedKernel):
        return _with_kernel(model, PrecomputedKernel(kernel.matrix[:0]))
    return model


def _attach(model: Any, kernel: Any) -> Any:
    probe = model._mean.kernel
    if not isinstance(probe, _Probe):
        if kernel is not None:
            raise ValueError("its kernel is not a function, so load takes none")
        return model
    if not callable(kernel):
        raise ValueError("its kernel is a function: in Python, pass that to load as kernel=")
    # The function may work in float32, which another machine rounds in another way.
    error = CustomKernel(kernel)(probe.rows, probe.rows) - probe.values
    if abs(error).max() > 1e-6 * abs(probe.values).max():
        raise ValueError("kernel does not give the values of the one that was certified")
    return _with_kernel(model, CustomKernel(kernel))


def _width(mean: Any) -> int:
    """The number of columns that the function takes."""
    is_precomputed = isinstance(mean.kernel, PrecomputedKernel)
    return (mean.kernel.matrix if is_precomputed else mean.landmarks).shape[1]


def _check_mean(mean: Any) -> None:
    kernel, landmarks = mean.kernel, mean.landmarks
    if isinstance(kernel, PrecomputedKernel):
        fits = landmarks.dtype.kind == "i" and np.all(landmarks < _width(mean))
    else:
        fits = landmarks.dtype.kind == "f"
    if isinstance(kernel, _Probe):
        fits = fits and kernel.rows.size and kernel.rows.shape[1:] == landmarks.shape[1:]
    if not (fits and landmarks.size):
        raise ValueError("its kernel and landmarks do not match")
    if isinstance(kernel, Kernel):
        mean.scores(landmarks[:1])  # which raises if the kernel overflows


def _landmarks() -> file.Codec:
    """Rows of numbers, or for a precomputed kernel the numbers of training rows."""
    rows = file.array("landmarks", "columns")
    numbers = file.array("landmarks", of=int, domain=NON_NEGATIVE)
    return file.Codec(
        lambda x: {"rows": rows.encode(x)} if x.ndim == 2 else {"numbers": numbers.encode(x)},
        lambda entry, reader: (
            rows.decode(entry["rows"], reader)
            if "rows" in entry
            else numbers.decode(entry["numbers"], reader)
        ),
    )


KERNEL = file.record(
    Kernel,
    {
        "name": file.TEXT,
        "gamma": file.number(POSITIVE),
        "constant": file.number(NON_NEGATIVE),
        "degree": file.COUNT,
        "coef0": file.number(NON_NEGATIVE),
    },
    check=lambda kernel: one_of("kernel", kernel.name, KERNELS),
)
_PROBE = {"rows": file.array("rows", "columns"), "values": file.array("rows", "rows")}
_PRECOMPUTED = {"matrix": file.array("rows", "columns")}
_KERNELS = {
    "named": (Kernel, KERNEL),
    "function": (_Probe, file.record(_Probe, _PROBE)),
    "precomputed": (PrecomputedKernel, file.record(PrecomputedKernel, _PRECOMPUTED)),
}
_MEAN = file.record(
    Expansion,
    {
        "kernel": file.either(_KERNELS),
        "landmarks": _landmarks(),
        "coefficients": file.array("landmarks"),
        "bias": file.number(),
        "intercept": file.number(NON_NEGATIVE),
    },
    check=_check_mean,
)
_SHARED = {
    "certificate": file.CERTIFICATE,
    "settings": file.by_name(file.number()),
    "mean": _MEAN,
    "columns": file.COLUMNS,
}
RANGE = file.Codec(list, lambda entry, reader: interval(reader.name, entry))


def _store(cls: type[Any], name: str, fields: Mapping[str, file.Codec]) -> None:
    file.store_as(
        cls,
        name,
        file.record(cls, {**_SHARED, **fields}, attributes={"mean": "_mean"}),
        for_tables=lambda model: file.TableModel(model, _width(model._mean), model.columns),
        detach=_detach,
        attach=_attach,
    )


_store(
    KernelClassifier,
    "pbjax kernel classifier",
    {"classes": file.labels(2), "untrained_bound": file.optional(file.BOUND)},
)
_store(KernelRegressor, "pbjax kernel regressor", {"target_range": RANGE})
_store(KernelRanker, "pbjax kernel ranker", {"classes": file.labels(2)})
