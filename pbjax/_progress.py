"""The progress bar of long runs."""

from typing import Any

_SECONDS_BEFORE_BAR = 2.0


def progress_bar(total: int, *, shown: bool, **options: Any) -> Any:
    """A tqdm bar on standard error, which a short run never shows."""
    from tqdm import tqdm

    return tqdm(total=total, delay=_SECONDS_BEFORE_BAR, disable=not shown, leave=False, **options)
