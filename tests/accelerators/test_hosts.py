"""Hosts find each other from a made-up environment, and take the same decisions."""

import http.server
import json
import re
import socket
import threading
from pathlib import Path

import pytest

from minillm_jax import InputError
from minillm_jax._train.cluster import slurm_gpus
from tests.support import finish, start

EIGHT = "0,1,2,3,4,5,6,7"


def gpus(tasks, task, visible, node=0, **more):
    places = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": task, "SLURM_NODEID": node}
    everything = places | {"CUDA_VISIBLE_DEVICES": visible} | more
    return slurm_gpus({name: str(value) for name, value in everything.items()})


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

    def begin(words, **environment):
        environment |= {"JAX_COORDINATOR_PORT": port}
        with monkeypatch.context() as patches:
            for name, value in environment.items():
                patches.setenv(name, str(value))
            return start(words, module="tests.accelerators.a_host")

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
    assert not first["cache"] and "minillm convert RUN" in first["refusal"]


@pytest.mark.isolated
def test_a_model_made_before_joining_is_refused_only_where_there_are_others(host):
    assert "minillm_jax.join_hosts() first" in finish(host("started", **under_srun(0)), code=1)
    assert found(host("tpu-vm started"))["hosts"] == 1
    assert found(host("tpu-vm", TPU_SKIP_MDS_QUERY=1))["hosts"] == 1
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
    assert [(x["host"], x["hosts"]) for x in map(found, processes)] == [(0, 2), (1, 2)]
