import importlib.util
from pathlib import Path

import numpy as np
import torch
from flax import nnx

from tests.support import error


class Calling(torch.nn.Module):
    """A function of one input, with a layer before it and any others that it needs."""

    def __init__(self, function, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function = torch.nn.Linear(6, 6), function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, self.first(x))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def text_of(folder):
    return Path(folder, "model.py").read_text()


def fresh(folder):
    spec = importlib.util.spec_from_file_location("port", Path(folder, "model.py"))
    spec.loader.exec_module(code := importlib.util.module_from_spec(spec))
    return code.build(nnx.Rngs(0))


def distance(port, module, x):
    expected = module(torch.as_tensor(x))
    expected = getattr(expected, "logits", expected)
    found = nnx.jit(lambda model, x: model(x))(port, x)
    return error(found, expected[0] if isinstance(expected, tuple) else expected)
