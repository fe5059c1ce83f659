import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from minillm_jax import CheckFailed
from scripts.benchmarks import deadline, race, record


def rounds(*stolen):
    turns = iter(enumerate(stolen))
    return lambda: {"calm": race.Turn(0, 0), "other": race.Turn(*next(turns))}


def test_a_round_that_the_host_stole_from_is_run_again():
    kept, repeats = race.calmest(rounds(0.0, 0.2, 0.01, 0.02), 3)
    assert sorted(turns["other"].rate for turns in kept) == [0, 2, 3] and repeats == 1


def test_on_a_host_that_stays_busy_the_calmest_rounds_count():
    kept, repeats = race.calmest(rounds(0.3, 0.1, 0.4, 0.2), 2)
    assert [turns["other"].stolen for turns in kept] == [0.1, 0.2] and repeats == 2


def test_the_stolen_share_is_of_the_time_that_was_wanted(monkeypatch):
    monkeypatch.setattr(race, "_cpu_ticks", iter([(1000, 50), (1090, 60)]).__next__)
    assert race.turn(lambda: [0, 5, 6, 7], tokens=10) == (10, 0.1)


def test_the_headline_is_against_the_fastest_peer_even_if_we_lose(capsys):
    rates = {race.OURS: 10, f"{race.OURS} in float32": 40, "slow": 1, "fast": 20}
    results = {name: race.Result([x], 0, 0, [0.02], 1) for name, x in rates.items()}
    race.report("", results, 100, "")
    out = capsys.readouterr().out
    assert "fastest peer (fast): 0.50x" in out and "stole up to 2.0%" in out


def test_the_readmes_ratios_are_those_of_the_performance_page():
    page, readme = (x.read_text(encoding="utf-8") for x in (record.PAGE, record.README))
    assert record.readme_for(page) == readme
    assert all(work in readme for work in record.HEADLINES.values())


def fills_its_cache():
    Path(os.environ["JAX_COMPILATION_CACHE_DIR"], "compiled").mkdir()  # Fails if it is there.
    return lambda: [0, 1, 2]


def test_no_contender_finds_what_another_has_compiled():
    results = race.race({"one": fills_its_cache, "two": fills_its_cache}, tokens=5, rounds=1)
    assert [result.rate for result in results.values()] == [5, 5]


def runs_out_of_memory():
    laps = iter([[0, 1, 2]])
    return lambda: next(laps, None) or os._exit(9)


def steady():
    return lambda: [0, 1, 2]


def stuck_after_one_lap():
    laps = iter([[0, 1, 3]])
    return lambda: next(laps, None) or os.kill(os.getppid(), signal.SIGALRM) or time.sleep(200)


def test_a_contender_that_dies_loses_only_its_own_figures(capsys):
    results = race.race({race.OURS: steady, "greedy": runs_out_of_memory, "peer": steady}, 5, 2)
    with pytest.raises(CheckFailed, match="no figure for greedy"):
        race.report("", results, 100, "")
    printed = capsys.readouterr().out
    assert "| greedy | failed" in printed and "fastest peer (peer): 1.00x" in printed


def test_at_the_deadline_a_race_keeps_what_it_has_measured(monkeypatch):
    monkeypatch.setattr(deadline, "_has_passed", False)
    deadline.begin(0)  # The second contender rings the alarm.
    results = race.race({race.OURS: steady, "stuck": stuck_after_one_lap}, 5, 2)
    assert [x.rates for x in results.values()] == [[5], [2.5]]


def test_memory_is_the_accelerators_even_if_pytorch_was_imported(monkeypatch):
    jax.devices()
    card = SimpleNamespace(memory_stats=lambda: {"peak_bytes_in_use": 7})
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setitem(
        sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(is_initialized=bool))
    )
    assert race.peak_bytes() == 7
