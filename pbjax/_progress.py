"""The progress bar of long runs."""

import sys
from typing import Any

_SECONDS_BEFORE_BAR = 2.0


def progress_bar(total: int | None, *, shown: bool, **options: Any) -> Any:
    """Create a tqdm bar on standard error, shown after 2 s, only in a terminal or notebook."""
    from tqdm import tqdm

    is_hidden = not (shown and _can_redraw())
    return tqdm(total=total, delay=_SECONDS_BEFORE_BAR, disable=is_hidden, leave=False, **options)


def _can_redraw() -> bool:
    """Whether standard error is a terminal, or belongs to a notebook."""
    is_notebook = "ipykernel" in sys.modules
    return is_notebook or bool(sys.stderr and sys.stderr.isatty())
