"""A translated port trains here, and goes back to its original class."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import safetensors.torch  # noqa: E402

import bridge  # noqa: E402
from minillm_jax import train  # noqa: E402
from minillm_jax._model.calls import set_context  # noqa: E402
from minillm_jax._model.context import Context  # noqa: E402
from minillm_jax._model.logits import summed_loss  # noqa: E402
from minillm_jax._ops import with_fast_forms  # noqa: E402
from minillm_jax._ops.execution import Execution  # noqa: E402
from scripts.tiny_models import tiny  # noqa: E402
from tests.support import error, finish, metrics, random_tokens, start  # noqa: E402
from tests.translate.support import Calling, distance, floats, fresh  # noqa: E402

pytestmark = pytest.mark.slow
IDS = random_tokens(2, 40)
FLAGS = (
    "--data data --seq-len 32 --batch-size 4 --steps 3 --lr 1e-2 --warmup-steps 0 --eval-every 0"
)
WITHOUT_PYTORCH = """
import sys
from minillm_jax._cli.main import run
sys.exit(run(sys.argv[1:]) or "torch" in sys.modules)
"""


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ports")
    tiny("mixtral", sliding_window=16).save_pretrained(folder / "source")
    finish(start(f"translate {folder}/source --out {folder}/mixtral"))
    bridge.translate(tiny("mistral", tie_word_embeddings=True), out=folder / "mistral")
    return folder


@pytest.fixture(autouse=True)
def data():
    Path("data").mkdir()
    random_tokens(1, 2000).astype(np.uint16).tofile("data/train.bin")


def flags(port):
    return f"--module {port}/model.py:build --init {port}/weights {FLAGS}"


def back(port, run="run"):
    return f"convert {run} back --module {port}/model.py:build --to {port}/mapping.toml"


def test_it_trains_as_the_stock_decoder_does(ports, minillm):
    tiny("mistral", tie_word_embeddings=True).save_pretrained("source")
    minillm(f"train --init source {FLAGS} --precision float32 --out stock")
    outcome = minillm(
        f"train {flags(ports / 'mistral')} --precision float32 --remat full --out run"
    )
    assert "Attention: cpu" in outcome.err
    assert error(metrics("run"), metrics("stock")) < 1e-5
    assert error(metrics("run", "grad_norm"), metrics("stock", "grad_norm")) < 1e-4


@pytest.mark.parametrize("more", ["", "--lora-rank 2 --remat minimal"])
def test_with_no_pytorch_it_trains_and_goes_back(ports, more):
    port = ports / "mixtral"
    for line in (f"train {flags(port)} --precision mixed --out run {more}", back(port)):
        subprocess.run([sys.executable, "-c", WITHOUT_PYTORCH, *line.split()], check=True)
    model, report = transformers.MixtralForCausalLM.from_pretrained(
        "back", output_loading_info=True
    )
    assert not any(report.values())
    assert distance(bridge.load("run", into=fresh(port)), model, IDS) < 1e-5
    assert distance(bridge.load(port / "weights", into=fresh(port)), model, IDS) > 1e-2


def test_it_trains_on_a_mesh(ports, minillm):
    line = f"train {flags(ports / 'mixtral')} --precision float32"
    meshed = start(f"{line} --out mesh --mesh data=2,fsdp=2 --remat full", devices=4)
    minillm(f"{line} --out run")
    finish(meshed)
    assert error(metrics("mesh"), metrics("run")) < 1e-5


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["mistral", "mixtral"])
def test_our_kernels_and_rematerialisation_give_the_files_own_gradients(ports, name):
    port = bridge.load(ports / name / "weights", into=fresh(ports / name))
    graphdef, state = nnx.split(port)
    fast = with_fast_forms(Execution(custom_vjp=True, remat="full"))

    def loss(state, context):
        model = nnx.merge(graphdef, state)
        model = set_context(model, context) if context else model
        return summed_loss(model, IDS[:, :-1], IDS[:, 1:], np.full((2, 39), 0.01, np.float32))

    plain, ours = (jax.jit(jax.grad(lambda x, c=c: loss(x, c))) for c in (None, Context(fast)))
    assert max(jax.tree.leaves(jax.tree.map(error, ours(state), plain(state)))) < 1e-4
    program = str(ours.trace(state).jaxpr)
    assert all(x in program for x in ("minillm_attention", "minillm_cross_entropy", "remat"))


def test_an_edit_to_the_logits_or_to_attention_is_trained(ports):
    shutil.copytree(ports / "mistral", "port")
    text = Path("port/model.py").read_text()
    for old, new in (
        ("return mixed.swapaxes", "return 3 * mixed.swapaxes"),
        ("return self.model.embed", "return 2 * self.model.embed"),
    ):
        assert old in text
        text = text.replace(old, new)
    Path("port/model.py").write_text(text)
    port = bridge.load("port/weights", into=fresh("port"))
    given = set_context(nnx.clone(port), Context(with_fast_forms(Execution(custom_vjp=True))))
    losses = [
        jax.jit(lambda x=x: summed_loss(x, IDS, IDS, np.ones(IDS.shape)))() for x in (port, given)
    ]
    assert error(*losses) < 1e-5


def test_an_edit_that_changes_the_function_does_not_go_back_unasked(ports, minillm):
    shutil.copytree(ports / "mistral", "port")
    Path("port/model.py").write_text(
        Path("port/model.py").read_text().replace("nn.silu", "nn.relu")
    )
    outcome = minillm(back("port", "port/weights"), code=2)
    assert "no longer computes" in outcome.err and not Path("back").exists()
    minillm(back("port", "port/weights") + " --allow changed-code")
    config = json.loads(Path("back/config.json").read_text()) | {"hidden_act": "relu"}
    Path("back/config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_pretrained("back")
    assert distance(bridge.load("port/weights", into=fresh("port")), model, IDS) < 1e-5


def test_a_plain_module_loads_what_comes_back_strictly(minillm):
    nn = torch.nn
    parts = {"norm": nn.BatchNorm1d(6), "again": nn.Linear(6, 6), "never": nn.Linear(2, 2)}
    module = Calling(lambda self, x: self.again(self.norm(x)), **parts)
    module.again.weight = module.first.weight
    bridge.translate(module, floats(4, 6), out="port")
    minillm(back("port", "port/weights"))
    state = safetensors.torch.load_file("back/model.safetensors")
    assert state.keys() == module.state_dict().keys()
    assert all(torch.equal(state[name], x) for name, x in module.state_dict().items())


def test_lora_leaves_out_a_layer_whose_kernel_something_else_reads():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.head, self.inner = nnx.Linear(8, 97, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)

        def __call__(self, ids):
            return self.head(self.inner(self.head.kernel[...].T[ids]))

    model = Tied(nnx.Rngs(0))
    trained = train(
        model=model, data="data", seq_len=8, batch_size=2, steps=2, lora_rank=2, out="run"
    )
    assert np.array_equal(trained.head.kernel[...], model.head.kernel[...])
    assert not np.array_equal(trained.inner.kernel[...], model.inner.kernel[...])
    assert error(bridge.load("run", into=model).inner.kernel[...], trained.inner.kernel[...]) < 1e-6
