"""Each rule against PyTorch's own operation, in values and gradients, and at other sizes."""

import functools
import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

from bridge._compare.sides.inputs import Inputs  # noqa: E402
from bridge._translate import rules  # noqa: E402
from bridge._translate.examples import Example  # noqa: E402
from bridge._translate.record.rewrites import REWRITES  # noqa: E402
from bridge._translate.record.run import record  # noqa: E402
from bridge._translate.translate import proved  # noqa: E402
from minillm_jax import CheckFailed  # noqa: E402
from tests.translate.support import Calling, floats  # noqa: E402

ANY = "abs ceil cos cosh exp exp2 expm1 floor sign sin sinh square tanh trunc atan asinh neg erf"
ANY += " erfc relu sigmoid round isfinite isinf isnan isneginf isposinf logical_not clone"
ANY += " zeros_like ones_like"
POSITIVE = "log log10 log1p log2 reciprocal sqrt rsqrt tan asin acos atanh"
ACTIVATIONS = "relu6 silu mish selu logsigmoid gelu elu hardswish hardsigmoid hardtanh softplus glu"
PAIRS = "add sub mul div maximum minimum logaddexp atan2 eq ne lt le gt ge"
REDUCTIONS = "sum mean prod argmax argmin amax amin var std cumsum cumprod"
LOGIC = "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"

# In each, x is [batch, 5, 6], y is another like it, and i has its shape and integers below 5.
GROUPS = {
    "elementwise": [
        *(f"torch.{name}(x)" for name in ANY.split()),
        *(f"torch.{name}(x.sigmoid() * 0.9)" for name in POSITIVE.split()),
        *(f"F.{name}(5 * x)" for name in ACTIVATIONS.split()),
        *(f"torch.{name}(x, y)" for name in PAIRS.split()),
        *(f"torch.{name}(x > 0, y > 0)" for name in LOGIC.split()),
        "1 - x", "2 / (x * x + 1)", "2 ** x", "x ** 3", "(-2) ** i", "~(x > 0)",
        "x.sub(y, alpha=3)", "(i - 2) // 2", "(i - 2) % 3", "torch.fmod(i - 2, 2)", "i << 1",
        "i >> 1", "i / 2", "torch.div(i - 2, 2, rounding_mode='trunc')",
        "torch.div(i - 2, 2, rounding_mode='floor')", "x.clamp(-0.3, 0.4)", "x.clamp(max=0.2)",
        "x.clamp_min(0.1)", "x.clamp_max(0.1)", "(1 / (i - 1)).nan_to_num(1.0, 2.0, 3.0)",
        "x.lerp(y, 0.3)", "x.addcmul(x, y, value=2)", "torch.where(x > 0, x, 2.0)",
        "x.where(y > 0, y)", "x.masked_fill(y > 0, -3)", "F.gelu(x, approximate='tanh')",
        "F.leaky_relu(x, 0.2)", "F.softplus(x, 2.0)", "F.prelu(x, w[0, :5])", "x.long()",
        "i.float()", "i.type_as(x)", "x.to(i)", "x * y.detach()", "x.clone().copy_(y[:1])",
        "x.clone().fill_(2)", "x.clone().zero_()",
        "torch.view_as_real(torch.view_as_complex(x.view(-1, 2)) * 1j)",
        "torch.polar(y.abs(), x).imag", "torch.complex(x, y).conj().imag",
        "torch.fft.irfft(torch.fft.rfft(x, 8), 8)", "torch.fft.fft(x, dim=1).real",
        "torch.fft.ifft(x, norm='ortho').imag",
    ],
    "shapes": [
        "x.view(-1, 3)", "x.flatten()", "x.flatten(1)", "x.flatten(0, 1)",
        "x.unflatten(2, (2, -1))", "x.unsqueeze(-1)", "x.unsqueeze(-2)", "x[:, :1].squeeze(1)",
        "x.squeeze(1)", "x.mT", "w.t()", "x.permute(2, 0, 1)", "x.movedim(0, -1)",
        "x[:, :1].expand(2, -1, 4, -1)", "x.repeat(2, 1, 1, 3)", "x[:, :1].expand_as(y)",
        "x.flatten().view_as(y)", "x.flatten().reshape_as(y)", "x.tile(2)",
        "x.repeat_interleave(2, 1)", "torch.cat([x, y], -1)", "torch.stack((x, y), dim=2)",
        "x.split(4, -1)[1]", "x.split([1, 4], 1)[1]", "x.chunk(2, 1)[1]", "x.chunk(3, -1)[2]",
        "x.tensor_split([1, 3], 2)[1]", "x.unbind(1)[3]",
        "torch.meshgrid(w[0], w[1, :3], indexing='xy')[1]",
        "torch.broadcast_tensors(x[:, :1], y)[0]", "torch.atleast_2d(w[0])", "x.flip(1, 2)",
        "x.roll(2, 1)", "F.pad(x, (1, 2, 0, 1), value=3.0)", "F.pad(x, (2, -1))",
        "F.pad(x, (1, 2), 'reflect')", "F.pad(x, (1, 2), 'replicate')",
        "F.pad(x, (1, 2), 'circular')", "x.tril(-1)", "x.triu(2)", "torch.diag(w[0], 1)",
        "x.diagonal(1, 1, 2)", "x.unfold(1, 3, 2)", "x.narrow(2, -3, 2)", "x.select(1, -2)",
        "x[..., 1::2]", "x[:, None, -2:, 0]", "x[:, [0, 3]]", "w[i]", "x.numel() * x",
        "x / math.sqrt(x.shape[0])", "x.nelement() + x", "len(x) * x", "w.__len__() * x",
        "torch.arange(x.shape[0])", "torch.arange(1, 9, 3).float()", "torch.arange(0.0, 1.0, 0.25)",
        "x.new_zeros(2, 3)", "i.new_ones((2,))", "x.new_full((2,), 3)", "x.new_empty(2).zero_()",
        "x.new_tensor([1, 2])", "torch.full_like(i, 3)", "torch.eye(3, 4)",
        "torch.linspace(0, 1, 5)",
    ],
    "indices": [
        "x.gather(1, i)", "x.gather(1, i[:, :2, :3])", "x.take_along_dim(i, 2)",
        "x.scatter(1, i[:, :1], y.detach())", "x.scatter(2, i[..., :1], 2.0)",
        "x.scatter_add(1, i, y)", "x.index_select(2, i[0, 0])", "x.index_add(2, i[0, 0], y)",
        "w.index_put((i[0, 0],), w, True)", "x.index_copy(2, w[0].argsort(), y)", "F.one_hot(i, 7)",
        "F.embedding(i, w, padding_idx=-4)", "put(x, (slice(None), 1), y[:, 0])",
        "put(x, y > 0, 3.0)", "put(i, (..., slice(2)), x[..., :2])",
        *(f"x.{name}(1)" for name in REDUCTIONS.split()),
        "x.sum()", "x.mean((1, 2), keepdim=True)", "(x > 0).all(-1)", "(x > 1).any()",
        "(x > 0).sum(1)", "x.max()", "x.max(y)", "x.max(1)[0]", "x.min(dim=-1, keepdim=True)[1]",
        "x.var(1, unbiased=False)", "x.norm(dim=1)", "(x * (i[..., :1] > 1)).norm(2, -1)",
        "x.norm(3, 1)", "F.normalize(x, dim=-1)", "x.logsumexp(1)", "x.softmax(1)",
        "F.log_softmax(x, -1, dtype=torch.float32)", "x.diff(2, 1)", "x.topk(2, 1)[0]",
        "x.topk(2)[1]", "x.sort(1, descending=True)[0]", "x.argsort(-1)", "x.cummax(1)[0]",
        "i.cummax(-1)[1]", "torch.searchsorted(x.sort()[0], y, right=True)",
        "torch.bucketize(x, w[0].sort()[0])", "torch.histc(i.float(), 5, 0, 4)",
    ],
    "layers": [
        "self.cells[0](x[:, 0], (y[:, 0], y[:, 1]))[0]", "self.cells[1](x[:, 0], y[:, 0])",
        "F.cross_entropy(x, i[:, 0], ignore_index=2)", "x / np.sqrt(x.shape[-1])", "w.mv(w[0])",
        "x @ y.mT", "F.linear(x, w, w[0])", "torch.addmm(w[0], x[0], w)", "torch.outer(w[0], w[1])",
        "torch.baddbmm(y, x, w.expand(len(x), 6, 6), beta=0.5, alpha=2)", "torch.dot(w[0], w[1])",
        "torch.einsum('btd,bsd->ts', x, y)", "torch._weight_norm(w, w[:, :1], 0)",
        "F.grouped_mm(x[0].repeat(1, 4), w.repeat(2, 4, 2), offs=torch.tensor([2, 5]).int())",
        "torch.linalg.solve_triangular(x[..., :5], y, upper=False, unitriangular=True)",
        "torch.linalg.solve_triangular(x[..., :5] + 4 * torch.eye(5), y, upper=True)",
        "F.conv1d(x, w[:5].view(5, 1, 6)[..., :3], w[0, :5], 2, 1, 2, 5)",
        "F.conv2d(x[:, None], w[None, None, :2, :4], padding='same')",
        "F.conv3d(x[:, None, None], w.view(2, 1, 1, 3, 6))",
        "F.conv_transpose1d(x, w[:5].view(5, 2, 3), w[0, :2], 2, 1, 1)",
        "F.conv_transpose2d(x[:, None], w.view(1, 4, 3, 3), stride=(2, 1), dilation=2)",
        "F.max_pool1d(x, 3, 2, ceil_mode=True)", "F.max_pool2d(x, 2, 2, 1, ceil_mode=True)",
        "F.max_pool3d(x[:, None, None], (1, 2, 2))", "F.avg_pool1d(x, 3, 2, ceil_mode=True)",
        "F.avg_pool2d(x, 3, 1, 1)", "F.avg_pool2d(x, 3, 2, 1, False, False)",
        "F.avg_pool3d(x[:, None, None], (1, 2, 2))", "F.adaptive_avg_pool1d(x, 4)",
        "F.adaptive_avg_pool2d(x, (3, 7))", "F.adaptive_avg_pool3d(x[:, None, None], 1)",
        "F.interpolate(x, scale_factor=2)",
        "F.interpolate(x, 4, mode='linear', align_corners=True)",
        "F.interpolate(x[:, None], (7, 4), mode='bilinear')",
        "F.interpolate(x[:, None], (8, 5), mode='bicubic')", "F.layer_norm(x, (5, 6), y[0])",
        "F.rms_norm(x, (6,), w[0])", "F.group_norm(x.mT, 2, w[0], w[1])", "F.instance_norm(x)",
        "F.batch_norm(x, None, None, w[0, :5], training=True)",
        "F.batch_norm(x, torch.ones(5), torch.full((5,), 2.0))", "self.lstm(x)[0]",
        "self.lstm(x)[1][1]", "self.gru(x.transpose(0, 1))[1]", "self.attention(x, y, y)[0]",
        "attend(x, y, y, y[..., :5] > 0.5)", "attend(x, y, y[..., :2], is_causal=True, scale=2.0)",
        "attend(x.view(-1, 6, 5, 1), *[y[:, None, :, :2].transpose(1, 3)] * 2, enable_gqa=True)",
        "F.dropout(x, 0.3, self.training)", "F.dropout1d(x, 0.3, self.training)",
        "F.dropout2d(x[:, None], 0.3, self.training)",
    ],
}  # fmt: skip


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def module_of(cases):
    def function(self, x):
        y = self.second(x)
        names = {"x": x, "y": y, "w": self.second.weight, "i": (50 * y).abs().long() % 5}
        names |= {"self": self, "torch": torch, "F": F, "math": math, "put": put, "np": np}
        names["attend"] = F.scaled_dot_product_attention
        return {case: eval(case, names) for case in cases}

    torch.manual_seed(1)
    return Calling(
        function,
        second=torch.nn.Linear(6, 6),
        lstm=torch.nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True),
        gru=torch.nn.GRU(6, 4),
        cells=torch.nn.ModuleList([torch.nn.LSTMCell(6, 6), torch.nn.GRUCell(6, 6, bias=False)]),
        attention=torch.nn.MultiheadAttention(6, 2, batch_first=True),
    ).eval()


@functools.cache
def prove(*cases):
    module = module_of(cases)
    return proved(Example(module, Inputs.of(floats(2, 5, 6)), {*module.modules()}))


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_each_rule_gives_what_pytorch_gives(group):
    draft, passed = prove(*GROUPS[group])
    assert [*draft.graph.output] == GROUPS[group]
    assert len({shapes[0][0] for shapes in passed}) > 1
    assert not draft.graph.untrainable


def test_every_rule_has_a_case(monkeypatch):
    used = {"project"}  # Only a pass makes it; GPT-2's test has it.
    for name, rewrite in REWRITES.items():

        def noting(*args, name=name, rewrite=rewrite, **options):
            used.add(name)
            return rewrite(*args, **options)

        monkeypatch.setitem(REWRITES, name, noting)
    module = module_of([case for cases in GROUPS.values() for case in cases])
    graph = record(
        module, {"x": torch.from_numpy(floats(2, 5, 6))}, "exporting", {*module.modules()}
    )
    assert {*rules.RULES, *REWRITES} - used - {node.op for node in graph.nodes} == set()


@pytest.mark.parametrize(
    ("wrong", "words"),
    [("jax.nn.gelu({})", "differs by"), ("jax.lax.stop_gradient(jnp.sin({}))", "gradient")],
)
def test_a_wrong_rule_is_caught(wrong, words, monkeypatch):
    monkeypatch.setitem(rules.RULES, "sin", lambda x: wrong.format(x))
    with pytest.raises(CheckFailed, match=words):
        prove.__wrapped__("x.sin() + x")
