"""The command `pbjax verify`: recompute the bounds of saved certificates."""

import argparse
import contextlib
import sys
from pathlib import Path

from pbjax.cli._output import say
from pbjax.storage import certificates_in, read_certificate


def run(a: argparse.Namespace) -> int:
    """Prints each certificate and its verdict. The status is 0 only if all are verified."""
    path, all_hold = a.certificate, True
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
        single = read_certificate(file, path)
    if single is None and path == "-":
        raise ValueError("standard input takes a certificate in JSON: give a model by its path")
    certificates = certificates_in(path) if single is None else {"certificate": single}
    if hasattr(single, "_certificates_by_name"):
        certificates = single._certificates_by_name()
    for number, (name, certificate) in enumerate(certificates.items()):
        if len(certificates) > 1:
            print("\n" * (number > 0) + f"{name}:")
        verdict = certificate.verify()
        if verdict.status != "failed":
            print(certificate, end="\n\n")
        say(f"{verdict}.", sys.stdout, wrap=False)
        all_hold &= bool(verdict)
    if all_hold:
        say("This checks the arithmetic and the ledger, not the data or assumptions.", sys.stdout)
    return 0 if all_hold else 1
