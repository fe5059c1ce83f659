import runpy

import pytest

from tests.support import ROOT, metrics

EXAMPLES = {
    "z_loss": ("z-loss", "z", "step 60  cross-entropy"),
    "changed_block": ("gelu", "val_loss", "block 3: mean gate"),
    "own_model": ("recurrent", "lr", "The value "),
    "unet": ("unet", "val_loss", "skip weights:"),
    "probe": ("probe", "attention_entropy/3", "step 60  loss"),
}
TRAINING = {file.stem for file in ROOT.glob("examples/*.py")} - {"own_layout"}


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("name", sorted(TRAINING))
def test_each_example_learns(name, capsys):
    run, metric, words = EXAMPLES[name]
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    losses = metrics(f"runs/{run}")
    assert losses[-1] < losses[0] - 2 and metrics(f"runs/{run}", metric)
    assert words in capsys.readouterr().out
