import gc
import logging
import os
import tempfile
import tomllib
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest

# Set before JAX loads, and inherited by every process that a test starts.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
if "MINILLM_TEST_CACHE" not in os.environ:  # CI names one, which all its runs of pytest share.
    CACHE = tempfile.TemporaryDirectory(prefix="minillm-tests-", ignore_cleanup_errors=True)
    os.environ["MINILLM_TEST_CACHE"] = CACHE.name
os.environ["XDG_CACHE_HOME"] = os.environ["MINILLM_TEST_CACHE"]
os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{os.environ['MINILLM_TEST_CACHE']}/compiled"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage.

ONLY_WITH_ALL = ("slow", "hub", "peer", "isolated")
# What depends most on the versions of JAX, Flax and Orbax. It gets the mark `newest`.
QUICK_ON_THE_NEWEST = ("tests/model/", "tests/ops/", "tests/train/", "tests/accelerators/")
ALL_ON_THE_NEWEST = (
    "tests/accelerators/test_lowering.py",
    "tests/cli/test_frozen_formats.py",
    "tests/cli/test_plan.py",
    "tests/train/test_sharding.py::test_every_kind_of_mesh",
)


def pytest_configure(config):
    # XLA's older emitters take half the time. A later XLA lacks them, and aborts at their flag.
    if not config.getoption("all") and version("jaxlib").startswith("0.10."):
        older = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", older)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help=f"also run those marked {ONLY_WITH_ALL}")
    parser.addoption("--allowed-skips", help="a list in .ci/skips.toml; any other skip then fails")


def is_optimized(item):
    """The quick tests all compile quickly. With --all, as in CI, some compile as users do."""
    return item.config.getoption("all") and any(map(item.get_closest_marker, ("optimized", "hub")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    quick = {item for item in items if not any(map(item.get_closest_marker, ONLY_WITH_ALL))}
    for item in items:
        if item.nodeid.startswith(ALL_ON_THE_NEWEST + QUICK_ON_THE_NEWEST * (item in quick)):
            item.add_marker("newest")
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=[item for item in items if item not in quick])
        items[:] = [item for item in items if item in quick]
    items.sort(key=is_optimized)  # Each change of the setting empties JAX's caches.


def failed_unless_allowed(report, config):
    if report.skipped and (name := config.getoption("allowed_skips")):
        allowed = tomllib.loads((config.rootpath / ".ci/skips.toml").read_text())[name]
        if not any(words in (reason := report.longrepr[2]) for words in allowed):
            report.outcome, report.longrepr = "failed", f"Not in .ci/skips.toml: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failed_unless_allowed((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return failed_unless_allowed((yield), collector.config)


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

    quickly = not is_optimized(request.node)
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
