"""What `train` chooses on each kind of device."""

import itertools
from types import SimpleNamespace

import pytest

from minillm_jax import Decoder, InputError
from minillm_jax._base.hardware import stated_rates
from minillm_jax._ops.chunked_loss import _count_chunks
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train.devices.mesh import choose_mesh, device_grid
from minillm_jax._train.devices.placement import mesh_for, mesh_shape, place
from minillm_jax._train.setup.job import resolve
from tests.accelerators.devices import A100, B200, CPU, H100, MI300, T4, TPU, pretending
from tests.support import config


def job_for(head_dim=8, dropout=0.0, is_stock=True, **settings):
    model = Decoder(config(head_dim=head_dim, dropout=dropout, context_len=2**16), abstract=True)
    loss_fn = None if is_stock else lambda model, batch: 0.0
    return resolve({"batch_size": 8, "seq_len": 64} | settings, model=model, loss_fn=loss_fn)


def placed(device, packed=False, **settings):
    with pretending(device):
        return place(job_for(**settings), [device], packed=packed)


@pytest.mark.parametrize(
    ("device", "settings", "kernel"),
    [
        (H100, {}, "cudnn"),
        (A100, {"packed": True}, "cudnn"),
        (H100, {"packed": True, "seq_len": 2**16}, "xla"),
        (H100, {"precision": "float32"}, "xla"),
        (H100, {"head_dim": 12}, "xla"),
        (H100, {"head_dim": 256}, "cudnn"),
        (A100, {"head_dim": 256}, "xla"),
        (B200, {"head_dim": 256}, "xla"),
        (H100, {"dropout": 0.1, "microbatch_size": 2}, "cudnn"),
        (H100, {"dropout": 0.1, "microbatch_size": 2, "compiler_options": ["a=O1"]}, "xla"),
        (H100, {"attention": "xla"}, "xla"),
        (H100, {"dropout": 0.1}, "cudnn"),
        (H100, {"dropout": 0.1, "deterministic": True}, "xla"),
        (H100, {"dropout": 0.1, "scan_layers": True}, "xla"),
        (H100, {"dropout": 0.1, "remat": "full"}, "xla"),
        (H100, {"dropout": 0.1, "is_stock": False}, "xla"),
        (T4, {"precision": "mixed"}, "xla"),
        (MI300, {}, "xla"),
        (TPU, {"precision": "bfloat16", "packed": True}, "splash"),
        (TPU, {"dropout": 0.1}, "xla"),
        (CPU, {"precision": "mixed"}, "cpu"),
        (CPU, {"dropout": 0.1}, "xla"),
        (CPU, {"attention_block": 128}, "xla"),
    ],
)
def test_a_kernel_is_chosen_only_where_it_is_right(device, settings, kernel):
    assert placed(device, **settings).kernel == kernel


@pytest.mark.parametrize(
    ("device", "settings", "cause"),
    [
        (CPU, {"attention": "cudnn"}, "needs an NVIDIA GPU"),
        (H100, {"attention": "splash"}, "needs a TPU"),
        (TPU, {"attention": "splash", "dropout": 0.1}, "has no dropout"),
        (H100, {"attention_block": 256}, "attention is cudnn"),
        (TPU, {"fused_backward": True, "precision": "float32"}, "is for splash"),
    ],
)
def test_a_choice_that_cannot_be_used_is_refused(device, settings, cause):
    with pytest.raises(InputError, match=cause):
        placed(device, **settings)


def test_only_a_device_with_bfloat16_gets_it_by_default():
    found = [placed(device).precision for device in (CPU, T4, A100, MI300, TPU)]
    assert found == ["float32", "float32", "mixed", "mixed", "mixed"]


def test_no_option_of_libtpu_is_set_unasked_and_cudnns_dropout_is_never_replayed():
    def options(device, **settings):
        with pretending(device):
            return job_for(**settings).step(placed(device, **settings)).compiler_options

    assert options(TPU) == options(H100) == {}
    assert options(H100, dropout=0.1) == {"xla_gpu_enable_command_buffer": ""}


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        *(("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA GB200", 2500)),
        *(("NVIDIA B200", 2250), ("TPU v5 lite", 197), ("TPU v5", 459), ("TPU v5p", 459)),
        *(("NVIDIA RTX A1000", None), ("TPU v4 lite", None), ("cpu", None)),
        *(("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None), ("TPU7x", 2310 / 2)),
    ],
)
def test_a_peak_is_known_only_for_the_very_device(kind, teraflops):
    rates = stated_rates(kind)
    assert (rates and rates.flops / 1e12) == teraflops


def slices_of_v5e(count, grid):
    places = itertools.product(range(count), range(grid[1]), range(grid[0]))
    return [
        SimpleNamespace(
            **vars(TPU), id=at, slice_index=one, coords=(x, y, 0), core_on_chip=0, process_index=one
        )
        for at, (one, y, x) in enumerate(places)
    ]


@pytest.mark.parametrize("grid", [(2, 2), (2, 4), (4, 4)])
def test_only_the_batch_is_split_across_tpu_slices(grid):
    devices = slices_of_v5e(2, grid)
    usual = choose_mesh(None, len(devices), config(), 64, fsdp=len(devices) // 2)
    assert usual == MeshShape(2, len(devices) // 2)
    for shape in (usual, MeshShape(1, len(devices) // 2, 2)):
        laid_out = device_grid(shape, devices)
        assert laid_out.shape == shape and len({x.id for x in laid_out.flat}) == len(devices)
        assert [x.slice_index for x in laid_out.flat] == [x.slice_index for x in devices]
    with pytest.raises(InputError, match="across the 2 slices"):
        device_grid(MeshShape(tensor=len(devices)), devices)


@pytest.mark.parametrize(
    ("settings", "nodes", "mesh"),
    [
        ({"preset": "minillm-124m"}, 4, MeshShape(32)),
        ({"preset": "llama3-8b"}, 1, MeshShape(1, 8)),
        ({"preset": "llama3-8b"}, 4, MeshShape(4, 8)),
        ({"preset": "llama3-8b", "n_layers": 64}, 4, MeshShape(2, 16)),
        ({"preset": "llama3-8b", "n_layers": 200}, 4, MeshShape(1, 32)),
    ],
)
def test_fsdp_stays_inside_a_node_where_the_model_fits(settings, nodes, mesh, monkeypatch):
    job, memory = resolve(settings | {"batch_size": 32}), 60 * 2**30
    monkeypatch.setattr("minillm_jax._train.devices.placement.least_memory", lambda: memory)
    cards = [SimpleNamespace(**vars(H100), id=n, slice_index=n // 8) for n in range(8 * nodes)]
    assert mesh_shape(job, cards, None) == mesh_for(job, None, 8 * nodes, nodes, memory) == mesh
    for replica in device_grid(mesh, cards[::-1]):
        assert len({card.slice_index for card in replica.flat}) == -(-mesh.fsdp // 8)


@pytest.mark.parametrize("vocab", [32_000, 128_256, 262_144])
@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU v6 lite", "TPU7x", "NVIDIA H100"])
def test_the_losss_chunks_do_more_arithmetic_than_the_memory_can_hold_up(kind, vocab):
    rates = stated_rates(kind)
    with pretending(TPU if "TPU" in kind else H100):
        rows = 8192 / _count_chunks(Execution(), 8192, vocab)
    assert 6 * rows / 12 > rates.flops / rates.bandwidth
