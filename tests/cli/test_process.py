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
def test_certify_loads_no_other_model_and_collects_only_its_own_garbage(tmp_path):
    (table := tmp_path / "t.csv").write_text("".join(f"{k * k % 61},{k % 2}\n" for k in range(30)))
    report = "gc.isenabled(), gc.get_freeze_count() > 0, *sys.modules"
    done = run(
        "certify", table, before=f"import atexit, gc; atexit.register(lambda: print({report}))"
    )
    is_collecting, is_frozen, *loaded = done.stdout.splitlines()[-1].split()
    assert done.returncode == 0 and is_collecting == is_frozen == "True" and "sklearn" in loaded
    assert not {"sklearn.cluster", "sklearn.ensemble", "pbjax.models.neural"} & {*loaded}


@pytest.fixture
def select(tmp_path):
    """Runs a small command that compiles, with its cache in `tmp_path`, and gives its output."""
    (table := tmp_path / "losses.csv").write_text("a,b\n" + "0,1\n1,0\n0,0\n" * 9)

    def command(*flags, before=""):
        line = ["select", table, "--losses", "--json", *flags]
        done = run(*line, before=before, XDG_CACHE_HOME=str(tmp_path))
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
        return done.stdout, done.stderr

    return command


@pytest.fixture
def cache(tmp_path):
    if sys.platform != "linux":
        pytest.skip("other systems have other cache folders")
    return tmp_path / "pbjax" / "compiled"


def written(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.iterdir()}


@pytest.mark.slow
def test_compiled_code_is_cached_unless_that_is_turned_off(select, cache):
    plain = select("--no-cache")
    assert not cache.parent.exists()
    assert select() == plain and cache.stat().st_mode & 0o777 == 0o700
    stored = written(cache)
    assert select() == plain and len(stored) > 2 and written(cache) == stored


@pytest.mark.slow
def test_a_damaged_cache_is_mended_in_silence(select, cache):
    plain, names = select(), written(cache).keys()
    for file in cache.iterdir():
        os.truncate(file, 100)
    assert select() == plain and written(cache).keys() == names
    assert all(file.stat().st_size > 100 for file in cache.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("files", "size"), [(2001, 0), (1, 2**28 + 1)])
def test_a_full_cache_is_emptied(select, cache, files, size):
    cache.mkdir(0o700, parents=True)
    for k in range(files):
        (cache / f"old-{k}").touch()
        os.truncate(cache / f"old-{k}", size)
    select()
    assert written(cache) and not any(cache.glob("old-*"))


@pytest.mark.slow
@pytest.mark.parametrize("risk", ["open", "group", "open parent", "link", "owner"])
def test_a_cache_that_another_user_could_fill_is_not_used(select, cache, tmp_path, risk):
    cache.mkdir(0o700, parents=True)
    cache.chmod({"open": 0o707, "group": 0o770}.get(risk, 0o700))
    cache.parent.chmod(0o777 if risk == "open parent" else 0o700)
    if risk == "link":
        cache.symlink_to(cache.rename(tmp_path / "elsewhere"))
    select(before=f"import os; os.getuid = lambda: {os.getuid() + (risk == 'owner')}")
    assert not written(cache)


GPU_THAT_CANNOT_START = """
from jax.extend.backend import register_backend_factory
def start():
    raise RuntimeError("out of memory")
register_backend_factory("broken", start, priority=500, fail_quietly=False)
"""


@pytest.mark.slow
def test_the_cpu_works_beside_a_gpu_that_cannot_start(select, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert select("--device", "cpu", before=GPU_THAT_CANNOT_START) == select("--device", "cpu")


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
