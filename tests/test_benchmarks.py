import os
from pathlib import Path

from scripts.benchmarks import race, record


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
