"""What a script does with a model that is split over its hosts. Run by test_hosts.py."""

import json
import sys

import jax
import numpy as np

import bridge
import minillm_jax
from bridge._write import hosts
from minillm_jax._cli.main import run
from minillm_jax._train.devices import spread

minillm_jax.join_hosts()
host, found = jax.process_index(), {}
model = minillm_jax.train(out="run", steps=3, mesh="fsdp=2,tensor=2")
found["tokens"] = minillm_jax.generate(model, [[1, 2], [3]] * 2, 6, top_k=1)[0].tolist()
found["scores"] = minillm_jax.score(model, np.arange(9)).log_probs.tolist()
for layout in ("llama", "jax"):
    bridge.save(model, layout, layout)
    bridge.load(layout)  # So it is there, for either host, as soon as the call returns.
bridge.convert("run", "converted", "jax")
whole = bridge.load("converted")
if host == 0:
    bridge.save(whole, "first-alone", "jax")


def refusal(*arguments):
    try:
        bridge.save(*arguments)
    except minillm_jax.InputError as error:
        return str(error)


found["taken"] = refusal(model, "llama")
hosts.PATIENCE_MS = 500
found["alone"] = refusal(model, f"only-{host}")
spread.least_memory = lambda: 1
assert not run(["eval", "run", "--data", "corpus.txt", "--json"])
assert not run(["generate", *sys.argv[1:]])
print("found", json.dumps(found))
