"""A test, or a file of them, is skipped if it fails to import a package of one of the extras."""

import contextlib
import re
import tomllib
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

_PROJECT = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text("utf-8"))["project"]
_OPTIONAL = {"odf"} | {  # odfpy's module has another name
    re.split(r"[^\w-]", requirement)[0].replace("-", "_")
    for extra in _PROJECT["optional-dependencies"].values()
    for requirement in extra
} - {"jax"}


@contextlib.contextmanager
def _skipping_without_extras() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, ModuleNotFoundError) and cause.name in _OPTIONAL:
                pytest.skip(f"needs {cause.name}, which is not installed", allow_module_level=True)
            cause = cause.__cause__ or cause.__context__
        raise


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module):
        collect = collector.collect
        collector.collect = _skipping_without_extras()(lambda: list(collect()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    with _skipping_without_extras():
        return (yield)


pytest_runtest_setup = pytest_runtest_call
