"""`pbjax verify`."""

import argparse
import sys
from pathlib import Path

from pbjax.certificates import Certificate
from pbjax.cli._printing import say

_MOST_BYTES = 1 << 20


def run(arguments: argparse.Namespace) -> int:
    """Print the certificate and the verdict. Only "verified" exits with 0."""
    certificate = _read(arguments.certificate)
    verdict = certificate.verify()
    if verdict.status != "failed":
        print(certificate, end="\n\n")
    say(f"{verdict}.", sys.stdout, wrap=False)
    if verdict:
        say("This checks the arithmetic and the ledger, not the data or assumptions.", sys.stdout)
    return 0 if verdict else 1


def _read(path: str) -> Certificate:
    if path == "-":
        content = sys.stdin.buffer.read(_MOST_BYTES + 1)
    else:
        with Path(path).open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if content.startswith(b"PK"):
            from pbjax.cli._predict import read_model
            from pbjax.models.neural._file import certificate_in

            return certificate_in(path) or read_model(path)[0].certificate_
    if len(content) > _MOST_BYTES:
        raise ValueError(f"{path}: this is not a certificate: it exceeds {_MOST_BYTES:,} bytes")
    try:
        return Certificate.from_json(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
