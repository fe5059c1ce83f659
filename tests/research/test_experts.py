import jax
import numpy as np
import pytest
from flax import nnx

from minillm_jax import Decoder, InputError, train
from minillm_jax._model.sizes import count_parameters, flops_per_token
from minillm_jax.layers import MixtureOfExperts
from minillm_jax.losses import log_probs, masked_mean
from tests.support import TINY, config, error, metrics, random_tokens, sharp_model


def test_no_token_is_dropped_when_all_choose_the_same_experts():
    weights = sharp_model(shape := config(n_experts=4, n_layers=1)).weights()
    weights["layers.0.ffn.router"] *= 0  # Every token takes the first two, half and half.
    dense = {name: x for name, x in weights.items() if "router" not in name}
    for name, join in (
        ("gate", np.vstack),
        ("up", np.vstack),
        ("down", lambda x: np.hstack(x) / 2),
    ):
        dense[f"layers.0.ffn.{name}"] = join(np.asarray(weights[f"layers.0.ffn.{name}"][:2]))
    tokens, wide = random_tokens(2, 40), config(ffn_dim=128, n_layers=1)
    assert (
        error(Decoder(shape, weights=weights)(tokens), Decoder(wide, weights=dense)(tokens)) < 1e-6
    )


def test_only_the_chosen_experts_count_as_work():
    sparse, dense = config(n_experts=16), config(ffn_dim=128)
    routers = 2 * 16 * 48
    assert flops_per_token(sparse, 64) == flops_per_token(dense, 64) + 6 * routers
    assert count_parameters(sparse) == count_parameters(config(ffn_dim=16 * 64)) + routers


@pytest.mark.slow
def test_a_layer_of_a_changed_model_is_balanced_under_any_loss():
    model = sharp_model()
    model.layers[1].ffn = MixtureOfExperts(
        model.config.replace(n_experts=4, router_aux_loss_coef=100), rngs=nnx.Rngs(0)
    )
    model.layers[1].ffn.router[...] = model.layers[1].ffn.router[...].at[0].mul(100)

    def loss(model, batch):
        return masked_mean(-log_probs(model(batch.tokens), batch.targets), batch.mask)

    tokens = random_tokens(4, 33)
    trained = train(model=model, loss_fn=loss, batches=lambda _: tokens, out="r", steps=20, lr=0.02)
    balance = metrics("r", "balance_loss")
    assert balance[-1] < balance[0] - 0.05
    before = jax.tree.structure(nnx.flatten(trained))
    trained(tokens)
    assert jax.tree.structure(nnx.flatten(trained)) == before  # A plain call keeps no routes.


def test_flags_that_could_not_work_are_refused(corpus, minillm):
    for flags, cause in {
        "--experts-per-token 4": "needs --n-experts",
        "--n-experts 4 --experts-per-token 1": "--no-norm-topk-prob",
        "--n-experts 2 --experts-per-token 3": "n_experts only 2",
        "--n-experts 100000": "past the limit",
        "--n-experts 4 --learning-dynamics --dynamics-position 99": "outside the 32 tokens",
        "--n-experts 4 --lora-rank 2 --lora-targets up_proj": "Did you mean 'v_proj'",
    }.items():
        assert cause in minillm(f"train --data corpus.txt {TINY} --out run {flags}", code=2).err
    with pytest.raises(InputError, match="config with experts"):
        MixtureOfExperts(config(), rngs=nnx.Rngs(0))
