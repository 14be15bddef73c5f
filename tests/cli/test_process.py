"""The command as a process: what it loads, what it caches, and how it ends."""

import os
import subprocess
import sys

import jax
import pytest

from pbjax import certify

MAIN = """
import sys
from pbjax.cli import main
{before}
try:
    sys.exit(main())
finally:
    print("jax" in sys.modules)
"""


def run(*words, before="", **environment):
    line = [sys.executable, "-c", MAIN.format(before=before), *map(str, words)]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("JAX_COMPILATION")}
    return subprocess.run(line, capture_output=True, text=True, env=inherited | environment)


def test_help_and_verify_load_no_jax(tmp_path):
    (file := tmp_path / "c.json").write_text(certify(0.1, 5.0, 1000, 0.05).to_json())
    for line in (["--help"], ["verify", file]):
        done = run(*line)
        assert done.returncode == 0 and done.stdout.split()[-1] == "False"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache folders")
def test_compiled_code_is_cached_unless_that_is_turned_off(tmp_path):
    (table := tmp_path / "losses.csv").write_text("a,b\n" + "0,1\n1,0\n0,0\n" * 9)
    line, home = ["select", table, "--losses", "--json"], {"XDG_CACHE_HOME": str(tmp_path)}
    plain = run(*line, "--no-cache", **home)
    assert plain.returncode == 0 and not (tmp_path / "pbjax").exists()
    assert run(*line, **home).stdout == plain.stdout
    stored = sorted((tmp_path / "pbjax" / "compiled").iterdir())
    assert run(*line, **home).stdout == plain.stdout
    assert len(stored) > 2 and stored == sorted((tmp_path / "pbjax" / "compiled").iterdir())


SWALLOWED_IN_AN_IMPORT = """
import signal
class Finder:
    def find_spec(self, name, *_):
        try:
            name == "numpy" and signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            pass
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
"""
DROPPED_IN_A_FINALISER = """
import pbjax.cli._verify as command
class Interrupted:
    def __del__(self):
        raise KeyboardInterrupt
command.run = lambda _: Interrupted() and 0
"""


@pytest.mark.parametrize("before", [SWALLOWED_IN_AN_IMPORT, DROPPED_IN_A_FINALISER])
def test_ctrl_c_is_never_lost(before):
    assert run("verify", "none.json", before=before).returncode == 130


def test_a_device_that_runs_out_of_memory_is_no_failed_certificate(pbjax, monkeypatch):
    def exhaust(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr("pbjax.cli._certify.run", exhaust)
    result = pbjax("certify --example iris")
    assert result.status == 2 and "the device is out of memory" in result.text
