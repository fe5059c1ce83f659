import logging
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

# Set before JAX loads, and inherited by every process that a test starts.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE = tempfile.TemporaryDirectory(prefix="minillm-tests-", ignore_cleanup_errors=True)
    os.environ["XDG_CACHE_HOME"] = CACHE.name
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{CACHE.name}/compiled"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"


ONLY_WITH_ALL = ("slow", "hub", "peer", "isolated")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help=f"also run those marked {ONLY_WITH_ALL}")


def pytest_collection_modifyitems(config, items):
    for item in () if config.getoption("all") else items:
        if any(map(item.get_closest_marker, ONLY_WITH_ALL)):
            item.add_marker(pytest.mark.skip("It runs with --all."))


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    log = logging.getLogger("minillm")  # The command takes it over.
    log.handlers, log.propagate, log.level = [], True, logging.NOTSET


@pytest.fixture(autouse=True)
def _compiled_quickly(request, monkeypatch):
    """LLVM takes half of a tiny model's time. XLA's own passes, fusion included, always run."""
    import jax

    quickly = not any(map(request.node.get_closest_marker, ("optimized", "hub")))
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(quickly))
    if quickly != jax.config.read("jax_disable_most_optimizations"):
        jax.config.update("jax_disable_most_optimizations", quickly)
        jax.clear_caches()


@pytest.fixture
def minillm(capsys):
    """Runs the command in this process, and checks its exit code."""
    from minillm_jax._cli.main import run

    def call(line, *more, code=0):
        capsys.readouterr()
        outcome = Outcome(run([*line.split(), *map(str, more)]), *capsys.readouterr())
        assert outcome.code == code, outcome.err + outcome.out
        assert "Traceback" not in outcome.err
        return outcome

    return call


@pytest.fixture
def corpus(tmp_path):
    from tests.support import TEXT

    (tmp_path / "corpus.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "corpus.txt"
