"""What carries over from a module, what is refused, and what the file says of its limits."""

import ast
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

torch = pytest.importorskip("torch")
nn = torch.nn

import bridge  # noqa: E402
from minillm_jax import CheckFailed, InputError  # noqa: E402
from tests.support import error  # noqa: E402
from tests.translate.support import Calling, distance, floats, fresh, text_of  # noqa: E402

X = floats(2, 9, 6)


def port_of(function, x=X, **parts):
    module = Calling(function, **parts).eval()
    return bridge.translate(module, x, out="port"), module


def branches(self, x):
    return x.sin() if x.sum() > 0 else x.cos()


def counts(self, x):
    self.seen += 1
    return x


def remembers(self, x):
    self.seen = x.mean().detach()
    return x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (branches, "a branch on data"),
        (lambda _, x: x * x.max().item(), "a branch on data"),
        (lambda _, x: x[x > 0], "shape depends on data"),
        (lambda _, x: x.nonzero(), "nonzero, whose shape depends on data"),
        (lambda _, x: x.lgamma(), "lgamma, which has no rule"),
        (lambda _, x: x.topk(2, largest=False)[0], "topk with these arguments"),
        (lambda _, x: x + torch.randn_like(x), "randn_like, which has no rule"),
        (lambda _, x: nn.functional.dropout(x, 0.1), "dropout that stays on"),
        (lambda _, x: x.long() * 1000003 % 7, "may not fit in JAX's 32 bits"),
        (lambda self, x: x + torch.sum(x.detach(), (0, 1, 2), out=self.seen), "writes to another"),
        (lambda _, x: x * (1 + (random.random() < 1e-9)), "random numbers that Python"),
        (counts, "changes the module's own inner.seen"),
        (remembers, "changes the module's own inner.seen"),
    ],
)
def test_a_refusal_names_the_module_and_the_line(function, words):
    inner = Calling(function, seen=nn.Buffer(torch.zeros(())))
    with pytest.raises(InputError, match=words) as refusal:
        port_of(lambda self, x: self.inner(x), inner=inner)
    assert "in inner (Calling), at " in str(refusal.value)
    assert f"{__file__}, line " in str(refusal.value)
    assert not [*Path().iterdir()] and inner.seen == 0


def test_a_backward_pass_of_its_own_is_refused():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.round())
        backward = staticmethod(lambda _, gradient: gradient)

    with pytest.raises(CheckFailed, match="backward passes differ"):
        port_of(lambda _, x: Rounded.apply(x) + x)
    assert not [*Path().iterdir()]


def test_a_fault_that_its_own_weights_hide_is_found(monkeypatch):
    from bridge._translate.rules import RULES

    monkeypatch.setitem(RULES, "pow", lambda x, _: f"{x} ** 4")
    with pytest.raises(CheckFailed, match="with random weights"):
        port_of(lambda self, x: x + self.gain**2, gain=nn.Parameter(torch.zeros(6)))


def test_a_branch_on_a_length_is_checked_by_the_file():
    port, module = port_of(lambda _, x: 2 * x if x.shape[1] > 300 else x)
    assert distance(port, module, floats(1, 300, 6)) < 1e-6
    with pytest.raises(ValueError, match=r"PyTorch stops, or takes another way \(test_modules"):
        port(floats(1, 301, 6))


def test_a_size_that_must_divide_is_checked_by_the_file():
    def in_pairs(_, x):
        return x.tolist() if x.shape[1] % 2 else x.unflatten(1, (-1, 2))

    port, module = port_of(in_pairs, floats(2, 8, 6))
    assert distance(port, module, floats(1, 2, 6)) < 1e-6
    with pytest.raises(ValueError, match="Axis 1 of x must be a multiple of 2"):
        port(X)


def test_a_branch_that_changes_nothing_leaves_no_check():
    def padded(_, x):
        extra = -x.shape[1] % 4
        return (nn.functional.pad(x, (0, 0, 0, extra)) if extra > 0 else x).unflatten(1, (-1, 4))

    port, module = port_of(padded)
    assert (
        "At these sizes" not in text_of("port") and distance(port, module, floats(3, 64, 6)) < 1e-6
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * 2 if torch.arange(x.shape[1]).max() >= 50 else x,
        lambda self, x: x + self.table(torch.arange(x.shape[1]) + 2),
        lambda self, x: x + self.table.weight[2 : x.shape[1] + 2],
    ],
)
def test_the_longest_input_is_found(function):
    port, module = port_of(function, table=nn.Embedding(52, 6))
    assert distance(port, module, floats(1, 50, 6)) < 1e-6
    with pytest.raises(ValueError, match="Axis 1 of x must be at most 50"):
        port(floats(1, 51, 6))


def test_a_size_that_python_took_pins_the_file(caplog):
    port, _ = port_of(lambda _, x: x / float(np.sqrt(int(x.shape[1]))))
    assert "holds only for some sizes" in caplog.text
    with pytest.raises(ValueError, match="At these sizes"):
        port(floats(2, 10, 6))


@pytest.mark.parametrize(("window", "is_run"), [(5, True), (700, True), (6000, False)])
def test_a_window_is_found_however_long(window, is_run, caplog):
    def attend(_, x):
        places, heads = torch.arange(x.shape[1]), x[:, None]
        behind = places[:, None] - places
        scores = (heads @ heads.mT / 3).masked_fill((behind < 0) | (behind >= window), -1e9)
        return scores.softmax(-1) @ heads

    caplog.set_level("INFO")
    port, module = port_of(attend)
    assert (port.attend.is_causal, port.attend.window) == (True, window)
    assert ("No input was long enough" not in caplog.text) == is_run
    assert distance(port, module, floats(1, 720, 6)) < 1e-5


def recurrence(self, x):
    state, total, outputs = x.new_zeros(len(x), 6), x[:, 0], []
    for t in range(x.shape[1]):
        state = torch.tanh(self.first(state) + x[:, t])
        total = total + state
        outputs.append(state)
    return torch.stack(outputs, 1) * total[:, None]


def chunks(_, x):
    before, parts = x[:, :1], []
    for start in range(0, x.shape[1], 4):
        parts.append(x[:, start : start + 4] + before)
        before = parts[-1].mean(1, keepdim=True)
    return torch.cat(parts, 1)


def prefixes(_, x):
    return torch.stack([x[:, : t + 1].mean(1) for t in range(x.shape[1])], 1)


def test_a_cut_that_only_a_long_input_meets_is_kept():
    port, _ = port_of(lambda _, x: x[:, :50_000])
    assert port(np.zeros((1, 50_001, 6), np.float32)).shape == (1, 50_000, 6)


@pytest.mark.parametrize(
    ("function", "form"), [(recurrence, "jax.lax.scan"), (chunks, "for start"), (prefixes, "for i")]
)
def test_a_loop_over_time_stays_a_loop(function, form):
    port, module = port_of(function)
    assert form in text_of("port")
    assert max(distance(port, module, floats(3, n, 6)) for n in (1, 30)) < 1e-5


def test_writes_through_views_are_followed():
    def writes(_, x):
        y = x.clone()
        earlier, column = y[:, 1:], y.transpose(1, 2)[:, 2]
        column.mul_(3)
        y.view(-1, 3)[:, 0] += 1
        with torch.no_grad():
            scale = y.abs().amax()
        return earlier / scale

    port, module = port_of(writes)
    assert distance(port, module, floats(3, 4, 6)) < 1e-6


def test_batch_norm_has_both_modes_and_pytorchs_statistics():
    module = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4, momentum=0.3), nn.ReLU())
    port, x = bridge.translate(module, floats(2, 3, 6, 6), out="port"), floats(2, 3, 4, 2, seed=1)
    assert module.training and module[1].num_batches_tracked == 0
    assert distance(port, module, x) < 1e-5
    assert error(port.layers[1].var[...], module[1].running_var) < 1e-6
    port.eval()
    assert distance(port, module.eval(), x) < 1e-5


def test_dropout_carries_over():
    def drops(self, x):
        heads, rate = x[:, None], 0.5 * self.training
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=rate)
        return self.drop(x), nn.functional.dropout(x, 0.25, self.training), mixed

    port, _ = port_of(drops, drop=nn.Dropout(0.75))
    still = port(x := floats(8, 50, 6))
    port.train()
    first, second, mixed = port(x)
    assert abs((first == 0).mean() - 0.75) < 0.05 and abs((second == 0).mean() - 0.25) < 0.05
    assert port.attend.dropout.rate == 0.5 and error(mixed, still[2]) > 0.05


def test_a_port_that_lacks_part_of_training_refuses_to_train():
    port, module = port_of(lambda self, x: x + torch.randn_like(x) if self.training else x)
    assert distance(port, module, X) < 1e-6
    with pytest.raises(ValueError, match=r"In train\(\) mode PyTorch does more .*test_modules.py"):
        fresh("port")(X)


def test_random_numbers_from_python_count_as_part_of_training():
    port_of(lambda self, x: x if self.training and random.random() < 1e-9 else x.sin())
    with pytest.raises(ValueError, match=r"In train\(\) mode"):
        fresh("port")(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x + (x.detach() if x.shape[1] > 16 else x),
        lambda self, x: x[:, :16] if self.training and x.shape[1] > 16 else x,
    ],
)
def test_a_branch_that_only_training_shows_is_checked_too(function):
    port, _ = port_of(function)
    with pytest.raises(ValueError, match="At these sizes"):
        port(floats(1, 17, 6))


@pytest.mark.parametrize("by_hand", [False, True])
def test_frozen_statistics_and_dropout_stay_frozen(by_hand):
    class Tuning(Calling):
        def train(self, mode=True):
            super().train(mode).rest.eval()
            return self

    rest = nn.Sequential(nn.BatchNorm1d(9), nn.Dropout())
    module = (Calling if by_hand else Tuning)(lambda self, x: self.rest(x), rest=rest).train(
        by_hand
    )
    rest.eval()
    port = bridge.translate(module, X, out="port")
    port.train()
    assert distance(port, module, X) < 1e-6


def test_another_rank_or_kind_of_mask_is_refused():
    module, mask = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval(), floats(9, 9)
    port = bridge.translate(module, (X, mask), out="port")
    with pytest.raises(ValueError, match="src_mask must hold floats"):
        port(X, mask > 0)
    with pytest.raises(ValueError, match="src must have 3 axes"):
        port(X[0], mask)


def test_buffers_ties_and_frozen_weights_carry_over():
    def uses(self, x):
        return self.again(self.frozen(x * self.stored) + self.table[: x.shape[1]])

    module = Calling(
        uses,
        stored=nn.Buffer(torch.rand(6)),
        table=nn.Buffer(torch.randn(99, 6), persistent=False),
        frozen=nn.Linear(6, 6).requires_grad_(False),
        again=nn.Linear(6, 6, bias=False),
        never=nn.Linear(2, 2),
    )
    module.again.weight = module.first.weight
    bridge.translate(module, X, out="port")
    port = bridge.load_mapping("port/mapping.toml").to_jax(module, into=fresh("port"))
    assert distance(port, module, floats(1, 99, 6)) < 1e-6
    assert sorted(path for path, _ in nnx.to_flat_state(nnx.state(port, nnx.Param))) == [
        ("first", "bias"),
        ("first", "kernel"),
    ]


def test_text_from_the_model_never_becomes_code():
    evil = 'x"""; __import__("os").system("touch pwned")\n#'
    inner = type(evil, (Calling,), {})(lambda _, x: x.sin())
    parts = nn.ModuleDict(
        {evil.replace(".", ""): inner, "class": nn.Linear(6, 6), "é": nn.Linear(6, 6)}
    )

    def each(self, x):
        jax = range = None  # noqa: F841
        for part in self.parts.values():
            jnp = part(x)
            x = jnp + jnp
        return {evil: x, "_0": x * 2}

    port, _ = port_of(each, parts=parts)
    assert {*port(X)} == {evil, "_0"} and not Path("pwned").exists()
    words = {getattr(x, "id", getattr(x, "attr", "")) for x in ast.walk(ast.parse(text_of("port")))}
    assert not words & {"__import__", "system"}
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "port"], check=True)


def test_the_module_is_left_as_it_was():
    def caches(self, x):
        self.length = x.shape[1]
        return x * self.scale

    module = Calling(caches, scale=0.5).to(torch.bfloat16)
    before, state = dict(vars(module)), torch.get_rng_state()
    port = bridge.translate(module, X, out="port")
    assert type(module.scale) is float and module.first.weight.dtype == torch.bfloat16
    assert vars(module) | {"length": 0} == before | {"length": 0} and type(module.length) is int
    assert "range" not in globals() and torch.equal(state, torch.get_rng_state())
    assert port.first.kernel.dtype == np.float32


def test_only_a_translation_is_replaced_and_only_by_force():
    _, module = port_of(lambda _, x: x)
    with pytest.raises(InputError, match="already exists"):
        bridge.translate(module, X, out="port")
    fresh("port")
    bridge.translate(module, X, out="port", force=True)
    Path("port/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        bridge.translate(module, X, out="port", force=True)
