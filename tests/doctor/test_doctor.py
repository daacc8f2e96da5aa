import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import hosts

import dplab
from dplab.costs.gpus import GPUS, gpu_called
from dplab.doctor import topology, verdicts
from dplab.doctor.topology import Connection, Place
from dplab.timeline.metadata import Hardware
from dplab.units import GIB

DOCTOR = "-m", "dplab", "doctor", "--json", "--device=cpu"
H100S = Hardware(4, "cuda", "nccl", "NVIDIA H100 80GB HBM3")


def failed(report):
    return {own["name"]: own["ranks"] for own in report["checks"] if own["verdict"] == "failed"}


def planted(folder, code):
    """An environment in which every Python process runs that first."""
    (folder / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder, Path(dplab.__file__).parents[1])))}


@pytest.mark.namespaces
def test_two_healthy_hosts_pass_and_their_calibration_is_a_link(tmp_path, gpt_run, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # the hosts share their cores
    report = json.loads(hosts.torchrun_on_two_hosts(*DOCTOR, "--out=box.json", "--html=box.html", cwd=tmp_path))
    checked = {own["name"] for own in report["checks"] if own["verdict"] in ("passed", "warning")}
    assert report["healthy"] and {own["name"] for own in report["checks"]} - checked == {"transport"}
    assert {"weights", "spans", "tracing_cost", "prediction", "pairs", "hang"} < checked
    assert report["pairs"][0]["over"] == "Ethernet" and "Healthy" in (tmp_path / "box.html").read_text()
    link = dplab.predict(gpt_run, link=tmp_path / "box.json").settings.link
    assert all(0 < ms < 2000 for _, ms in link.curve)  # the hosts' clocks are 5,000 s apart


SLOW_THEN_STUCK = """
import os, time, torch, torch.distributed as dist
def on_rank_1(function, seconds):
    return lambda *a, **k: (time.sleep(seconds * (os.environ["RANK"] == "1")), function(*a, **k))[1]
torch.mm, dist.batch_isend_irecv = on_rank_1(torch.mm, 0.01), on_rank_1(dist.batch_isend_irecv, 600)
"""


def test_a_slow_rank_and_a_hang_are_named(tmp_path):
    command = [sys.executable, *DOCTOR, "--timeout-s=2"]
    ended = subprocess.run(command, env=planted(tmp_path, SLOW_THEN_STUCK), capture_output=True, text=True)
    report = json.loads(ended.stdout)
    assert ended.returncode == 1 and failed(report) == {"matmul": [1], "hang": [1]}
    assert all(own["remedy"] for own in report["checks"] if own["verdict"] == "failed")
    assert report["checks"][-1]["verdict"] == "not checked"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Two pairs of GPUs, each joined by NVLink, on two sockets."""
    matrix = """\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tCPU Affinity\x1b[0m
GPU0\t X \tNV12\tSYS\tSYS\tPIX\t0-31
GPU1\tNV12\t X \tSYS\tSYS\tPXB\t0-31
GPU2\tSYS\tSYS\t X \tNV12\tSYS\t32-63
GPU3\tSYS\tSYS\tNV12\t X \tSYS\t32-63
NIC0\tPIX\tPXB\tSYS\tSYS\t X """
    listing = "\n".join(f"GPU-id{gpu}, {gpu}, 4, 16" for gpu in range(4))
    (program := tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ $1 = topo ] && echo "{matrix}" || echo "{listing}"')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_each_pair_is_held_to_its_own_path(nvidia_smi):
    places = [topology.own_place(f"id{gpu}") for gpu in (3, 2, 0, 1)]  # as CUDA_VISIBLE_DEVICES may order them
    pairs = {pair: topology.connection(places[pair[0]], places[pair[1]], "nccl") for (pair,) in topology.turns(places)}
    assert (len(pairs), pairs[0, 1], pairs[1, 2]) == (6, ("NVLink (NV12)", 2400), ("PCIe (SYS)", 126.4))
    healthy = {pair: 0.7 * own.gbps for pair, own in pairs.items()}
    assert verdicts.pair_bandwidth(healthy, pairs).verdict == "passed"
    check = verdicts.pair_bandwidth(healthy | {(2, 3): 150}, pairs)
    assert (check.verdict, check.ranks) == ("failed", [2, 3]) and "nvlink --status" in check.remedy
    assert verdicts.pair_bandwidth(healthy | {(0, 2): 35, (0, 3): 35}, pairs).ranks == [0]


def test_no_host_is_in_two_pairs_of_a_turn():
    places = [Place(f"host {rank // 2}", GIB) for rank in range(8)]
    turns = topology.turns(places)
    assert sum(map(len, turns)) == 4 + 3 * 2
    for pairs in turns:
        used = [host for pair in pairs for host in {places[rank].host for rank in pair}]
        assert len(used) == len(set(used))


@pytest.mark.parametrize(
    ("tflops", "slow"), [([700, 690, 670, 705], []), ([700, 690, 480, 705], [2]), ([300] * 4, [0, 1, 2, 3])]
)
def test_a_gpu_is_held_to_its_peers_and_its_kind(tflops, slow):
    assert list(verdicts.device_speed("matmul", tflops, H100S).ranks) == slow


def test_an_all_reduce_is_held_to_the_topology_or_to_the_named_link():
    measured, unknown = dplab.Link.from_curve(((1024, 0.1), (10**7, 80.0)), 2), Connection("Ethernet", 0.0)
    assert verdicts.all_reduce_bandwidth(measured, Connection("Ethernet", 25), None).evidence.startswith(
        "Slow link: 1 Gb/s"
    )
    assert verdicts.all_reduce_bandwidth(measured, unknown, None).verdict == "not checked"
    assert verdicts.all_reduce_bandwidth(measured, unknown, dplab.Link.preset("ethernet-1g")).verdict == "passed"


@pytest.mark.parametrize(
    ("via", "over", "verdict"),
    [
        ("via P2P/CUMEM", "NVLink (NV18)", "passed"),
        ("via SHM/direct/direct", "NVLink (NV18)", "failed"),
        ("via SHM/direct/direct", "PCIe (PHB)", "passed"),
        ("[send] via NET/IB/2/GDRDMA", "InfiniBand", "passed"),
        ("[send] via NET/Socket/0", "InfiniBand", "failed"),
        ("[send] via NET/Socket/0", "Ethernet", "passed"),
        ("", "Ethernet", "not checked"),
    ],
)
def test_nccls_transport_is_read_from_its_log(via, over, verdict, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG_FILE", f"{tmp_path}/%p")
    (tmp_path / str(os.getpid())).write_text(f"box:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] {via}\n")
    assert verdicts.transport(topology.nccl_transports(), [Connection(over, 1)], "nccl").verdict == verdict


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA H100 NVL", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpu_is_known_by_its_name(name, kind):
    assert gpu_called(name) is GPUS.get(kind)


def test_an_all_reduce_across_nodes_should_use_every_port():
    places = [Place(f"node {rank // 8}", GIB, infiniband_gbps=(400,) * 8 + (100,)) for rank in range(16)]
    assert (
        topology.slowest_for_all(places, [Connection("NVLink (NV18)", 3600), Connection("InfiniBand", 400)]).gbps
        == 3200
    )


def test_a_containers_default_shm_is_too_small():
    assert verdicts.shared_memory([Place("box", 64 * 2**20)] * 4, H100S).verdict == "failed"


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_saved_link_comes_back_whole(saved, tmp_path):
    link = dplab.Link.two_level(within="nvlink-h100", between="ethernet-25g")
    link.save(path := tmp_path / "my box")
    path.write_text(saved(path.read_text()))
    assert dplab.Settings(link=str(path)).link == link


@pytest.mark.parametrize("text", ['{"link": null}', '{"link": {"gbps": -1}}', '{"link": {"gb', None])
def test_a_file_without_a_link_is_refused(text, tmp_path):
    if text:
        (tmp_path / "box.json").write_text(text)
    with pytest.raises(ValueError, match="dplab doctor --out"):
        dplab.Settings(link=tmp_path / "box.json")


@pytest.mark.gpu
def test_this_boxs_gpus_pass():
    ended = subprocess.run([sys.executable, *DOCTOR[:-1], "--device=cuda"], capture_output=True, text=True)
    assert failed(json.loads(ended.stdout)) == {} and ended.returncode == 0
