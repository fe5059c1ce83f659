"""Only one trainer writes to a folder in a bucket. These use the emulator's preconditions."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from minillm_jax import InputError, train
from minillm_jax._io import claim
from minillm_jax._io.paths import locate, locked, write_whole
from tests.support import TINY, config, random_tokens, sharp_model

pytestmark = pytest.mark.isolated

RUN = "gs://bucket/run"
TRAIN = f"train {TINY} --n-layers 1 --eval-every 0 --data corpus.txt --steps 1 --out {RUN}"


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr(claim, "EXPIRY", 60)  # It is never waited for.
    monkeypatch.setattr(claim, "RENEWAL", 0.05)


def test_a_second_trainer_is_refused_until_the_first_has_ended(bucket, quickly, corpus, minillm):
    with locked(RUN, "taken"):
        assert "Another trainer is running" in minillm(TRAIN, code=2).err
        line = f"prepare corpus.txt --out {RUN} --force"
        assert "A trainer is running" in minillm(line, code=2).err
        assert list(bucket.state()) == ["run/.lock"]
    minillm(TRAIN)
    assert "run/.lock" not in bucket.state()


@pytest.mark.parametrize("left", [{}, {"run/.lock": b"of a trainer that was killed"}])
def test_of_several_that_start_together_one_gets_the_claim(left, bucket):
    bucket.restore(left)
    claims = [claim.Claim(f"{RUN}/.lock") for _ in range(4)]
    found = [one._store.read("").result() for one in claims]
    for one, seen in zip(claims, found, strict=True):  # All have looked before any writes.
        one._generation = seen.stamp.generation
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(claim.Claim.renew, claims)) == 1


def test_a_dead_trainers_claim_expires(bucket, corpus, minillm):
    bucket.restore({"run/.lock": b"of a trainer that was killed"})
    assert "Waiting to see if it is alive" in minillm(TRAIN).err
    assert "run/checkpoints/1/checkpoint.json" in bucket.state()


def test_a_trainer_that_was_taken_for_dead_writes_nothing_more(bucket):
    def take_over(event):
        if event.step == 2:
            bucket.emulator.put("run/.lock", b"another's")
            claim._held[RUN]._renewed = 0  # As after a long outage.
            before.update(bucket.state())

    before, ids, model = {}, random_tokens(2, 9), sharp_model(config(n_layers=1))
    with pytest.raises(InputError, match="Another trainer took"):
        train(model=model, batches=lambda _: ids, out=RUN, steps=3, callbacks=[take_over])
    assert bucket.state() == before


def test_an_outage_or_a_lost_answer_does_not_lose_the_claim(bucket):
    with locked(RUN, "taken"):
        held = claim._held[RUN]
        with bucket.answering(lambda *_: 403), contextlib.suppress(ValueError):
            held.renew()
        bucket.emulator.put("run/.lock", bucket.state()["run/.lock"])
        held._renewed = 0
        write_whole(locate(RUN) / "a", b"a")
    assert bucket.state() == {"run/a": b"a"}
