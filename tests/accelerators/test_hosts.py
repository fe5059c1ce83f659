"""Hosts find each other from a made-up environment, and take the same decisions."""

import http.server
import json
import re
import socket
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import bridge
from minillm_jax import InputError, generate, score
from minillm_jax._train.cluster import own_gpus
from tests.support import TINY, assert_same_bits, error, finish, start

EIGHT = "0,1,2,3,4,5,6,7"


def gpus(tasks, task, visible, node=0, **more):
    places = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": task, "SLURM_NODEID": node}
    everything = places | {"CUDA_VISIBLE_DEVICES": visible} | more
    return own_gpus({name: str(value) for name, value in everything.items()})


def test_under_slurm_every_gpu_is_used_once():
    assert gpus("1(x4)", 0, EIGHT, node=3) == [*range(8)]
    assert gpus("8(x2)", 5, EIGHT, SLURM_GPUS_ON_NODE=8) == [5]
    assert gpus("8(x2),2", 1, EIGHT, node=2) == [4, 5, 6, 7]
    assert gpus("8", 5, "0", SLURM_GPUS_PER_TASK=1) == gpus("8", 5, "GPU-1f2e") == [0]
    assert gpus("2", 1, "0,1,2,3", SLURM_GPUS_PER_TASK="h100:4") == [0, 1, 2, 3]
    assert gpus("2", 1, "4,5,6,7", SLURM_GPUS_ON_NODE=8) == [0, 1, 2, 3]
    assert gpus("8", 5, EIGHT, SLURM_GPUS_PER_TASK=1) == [5]  # With --gpu-bind=none.
    assert gpus("4", 2, "0,1,2,3", SLURM_GPUS_ON_NODE=8) == [2]  # Narrowed by hand.
    assert gpus("8", 6, "4,5,6,7", SLURM_GPUS_ON_NODE=8) == [2]  # With --gpu-bind=closest.
    assert gpus("3", 0, EIGHT, JAX_PLATFORMS="cpu") is None
    assert gpus("2", 1, "") is gpus("3", 1, EIGHT, JAX_LOCAL_DEVICE_IDS="1") is None
    with pytest.raises(InputError, match="3 tasks cannot share"):
        gpus("3", 0, EIGHT)


def test_under_mpirun_every_gpu_is_used_once():
    def of(task, tasks, visible=EIGHT, **more):
        places = {"OMPI_COMM_WORLD_LOCAL_RANK": str(task), "OMPI_COMM_WORLD_LOCAL_SIZE": str(tasks)}
        return own_gpus(places | {"CUDA_VISIBLE_DEVICES": visible} | more)

    assert [of(0, 1), of(1, 2), of(5, 8), of(5, 8, "5")] == [[*range(8)], [4, 5, 6, 7], [5], [0]]
    assert of(5, 8, SLURM_STEP_TASKS_PER_NODE="1", SLURM_LOCALID="0", SLURM_NODEID="0") == [5]


@pytest.mark.parametrize(
    "line",
    ["parity run", "match --jax-module a.py:A --torch-module a.py:B --out a.toml"],
)
def test_what_cannot_run_on_a_slice_is_refused_at_once(line, minillm, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost,localhost")
    monkeypatch.setitem(jax.config._value_holders, "jax_platforms", mock.Mock(value=None))
    assert "would wait for its others forever" in minillm(line, code=2).err


@pytest.fixture
def host(monkeypatch):
    """Starts one. JAX's detection may look for a metadata server, so only loopback may be there."""
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        pytest.skip("It runs only under scripts/offline.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for name in ("TPU_SKIP_MDS_QUERY", "TPU_WORKER_HOSTNAMES"):
        monkeypatch.delenv(name)

    def begin(words, devices=1, module="tests.accelerators.a_host", **environment):
        environment |= {"JAX_COORDINATOR_PORT": port}
        with monkeypatch.context() as patches:
            for name, value in environment.items():
                patches.setenv(name, str(value))
            return start(words, devices, module)

    return begin


def found(process):
    output = finish(process)
    return json.loads(re.search(r"^found (.*)", output, re.MULTILINE)[1]) | {"output": output}


def under_srun(task):
    counts = {"STEP_NUM_TASKS": 2, "NTASKS": 2, "STEP_TASKS_PER_NODE": 2, "NODEID": 0}
    places = {"JOB_ID": 7, "STEP_NODELIST": "127.0.0.1", "PROCID": task, "LOCALID": task}
    return {f"SLURM_{name}": value for name, value in (counts | places).items()}


@pytest.mark.isolated
def test_slurms_tasks_all_follow_the_one_with_a_wrong_kernel_and_little_memory(host):
    first = host("train", **under_srun(0))
    second = host("train wrong-kernel little-memory", **under_srun(1))
    first, second = found(first), found(second)
    assert (first["host"], second["host"], first["hosts"]) == (0, 1, 2)
    assert "splash kernel failed on host 1" in first["output"]
    assert "splash kernel differs" in second["output"]
    assert json.loads(Path("run/run.json").read_text())["settings"]["microbatch_size"] < 32
    assert not first["cache"]


@pytest.mark.isolated
def test_a_split_model_is_sampled_scored_and_saved_as_on_one_host(host, corpus, minillm):
    minillm(f"train --data corpus.txt {TINY} --out run --steps 2")
    sampling = "run --prompt The --prompt a --temperature 0 --max-new-tokens 9"
    module = "tests.accelerators.on_two_hosts"
    first, second = map(found, [host(sampling, 2, module, **under_srun(n)) for n in (0, 1)])
    model = bridge.load("run")
    for name in ("llama", "jax", "converted", "first-alone"):
        assert_same_bits(bridge.load(name).weights(), model.weights())
    text = minillm(f"generate {sampling}").out
    assert text in first["output"] and text not in second["output"]
    [figures] = re.findall(r'{"loss".*', first["output"] + second["output"])
    assert json.loads(figures) == pytest.approx(
        json.loads(minillm("eval run --data corpus.txt --json").out), rel=1e-5
    )
    for one in (first, second):
        assert one["tokens"] == generate(model, [[1, 2], [3]] * 2, 6, top_k=1)[0].tolist()
        assert error(one["scores"], score(model, np.arange(9)).log_probs) < 1e-5
        assert "already exists" in one["taken"] and "Not every host came" in one["alone"]


@pytest.mark.isolated
def test_hosts_that_cannot_go_on_together_end(host):
    lines = ["eval a --data b", "eval a --data c"]
    processes = [host(x, module="minillm_jax", **under_srun(n)) for n, x in enumerate(lines)]
    assert "different arguments" in "".join(finish(x, code=None) for x in processes)
    assert all(x.returncode for x in processes)


@pytest.mark.isolated
def test_a_model_made_before_joining_is_refused_only_where_there_are_others(host):
    assert "minillm_jax.join_hosts() first" in finish(host("started", **under_srun(0)), code=1)
    assert found(host("tpu-vm started"))["hosts"] == 1
    alone = found(host("tpu-vm", TPU_SKIP_MDS_QUERY=1))
    assert alone["hosts"] == 1 and not alone["is a part"]
    in_a_batch_script = under_srun(0)
    del in_a_batch_script["SLURM_STEP_NUM_TASKS"]
    assert found(host("", **in_a_batch_script))["hosts"] == 1


def metadata_server(worker):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            endpoints = "a:1:127.0.0.1,b:2:127.0.0.1"
            known = {"agent-worker-number": str(worker), "worker-network-endpoints": endpoints}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(known.get(self.path.rpartition("/")[2], "").encode())

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


@pytest.mark.isolated
@pytest.mark.parametrize("kind", ["plain VMs", "Kubernetes", "two slices"])
def test_the_hosts_of_a_tpu_find_each_other(kind, host):
    def environment(number):
        if kind == "plain VMs":
            return {"GCE_METADATA_IP": metadata_server(number)}
        listed = {"TPU_SKIP_MDS_QUERY": 1, "GCE_METADATA_IP": metadata_server(number)}
        if kind == "Kubernetes":
            return listed | {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1", "TPU_WORKER_ID": number}
        slices = {"NUM_SLICES": 2, "SLICE_ID": number, "COORDINATOR_ADDRESS": "127.0.0.1"}
        alone = {"TPU_WORKER_HOSTNAMES": "127.0.0.1", "TPU_WORKER_ID": 0}
        return listed | alone | {f"MEGASCALE_{name}": x for name, x in slices.items()}

    words = "tpu-vm asks-the-server" if kind == "plain VMs" else "tpu-vm"
    processes = [host(words, **environment(number)) for number in (0, 1)]
    ours = [(x["host"], x["hosts"], x["is a part"]) for x in map(found, processes)]
    assert ours == [(0, 2, True), (1, 2, True)]
