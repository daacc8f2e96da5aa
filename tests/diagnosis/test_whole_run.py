"""Causes that need many ranks, many steps or a GPU: in generated runs, and in public traces."""

import msgspec
import numpy as np
import pytest
from support.paced import every, paced
from support.timelines import cluster

import dplab
from dplab.timeline.metadata import Hardware, Observed
from dplab.timeline.tables import EVENTS, Event

RECORDED = Observed(wrapper="DDP", events=tuple(set(EVENTS) - {"idle"}))
SAMPLES = [Event("sample", "forward", 10.0, f"model.py:{line}") for line in range(4)]


def first(run, **options):
    return dplab.diagnose(run, **options)[0]


def test_a_slow_host_among_four():
    hosts = tuple(f"node{rank // 8}" for rank in range(32))
    finding = first(cluster(32, 20, lambda rank, step: 50 * (8 <= rank < 16), hosts))
    assert (finding.title, finding.ranks) == ("Ranks 8 to 15 straggle in forward", tuple(range(8, 16)))
    assert "every rank of host node1" in finding.evidence and finding.cost_ms == pytest.approx(50, rel=0.05)


def test_half_of_the_ranks_are_slow():
    assert first(cluster(4, 20, lambda rank, step: 40 * (rank >= 2))).ranks == (2, 3)


def test_a_rank_that_is_slow_only_at_first():
    finding = first(cluster(4, 280, lambda rank, step: 50 * (rank == 3 and step < 60)))
    assert (finding.name, finding.rank) == ("straggler", 3) and "to 59" in finding.evidence
    assert finding.cost_ms == pytest.approx(50 * 60 / 280, rel=0.1)


def test_one_long_stall_long_ago():
    finding = first(cluster(4, 1000, lambda rank, step: 60_000 * (rank == 2 and step == 100)))
    assert (finding.title, finding.rank, round(finding.cost_ms)) == ("Step 100 stalls in forward", 2, 60)


def test_rare_long_checkpoints():
    finding = first(paced(np.full(1100, 200), every(250, 1100, 20_000)))
    assert (finding.name, finding.rank) == ("slow_checkpoint", 0)
    assert finding.cost_ms == pytest.approx(4 * 20_000 / 1100, rel=0.01)


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_noise_is_no_finding(ranks):
    noise = np.random.default_rng(ranks).exponential(2, (ranks, 300))
    assert dplab.diagnose(cluster(ranks, 300, lambda rank, step: noise[rank, step])) == []


@pytest.mark.parametrize(
    ("events", "names"),
    [
        ([Event("lead", "forward", 20.0)], []),
        ([Event("lead", "forward", 0.01)], ["host_bound"]),
        ([Event("lead", "forward", 0.01), *SAMPLES, Event("sync", "forward", 2.0, "model.py:7")], ["synchronisation"]),
    ],
)
def test_a_gpu_that_the_host_is_not_ahead_of(events, names):
    run = cluster(2, 30, lambda *_: 0, events=lambda *_: events, observed=RECORDED)
    assert [finding.name for finding in dplab.diagnose(run)] == names


def test_allocator_retries_explain_their_stalls():
    def retries(rank, step):
        return [Event("alloc_retry", "optimizer", 1)] * (step % 10 == 9)

    (finding,) = dplab.diagnose(cluster(2, 100, lambda _, step: 300 * (step % 10 == 9), (), retries, observed=RECORDED))
    assert (finding.name, round(finding.cost_ms)) == ("allocator_retries", 30)


def test_a_link_is_judged_only_against_one_that_is_expected():
    run = cluster(8, 20, lambda *_: 0)
    assert dplab.diagnose(run) == [] and "degraded_link" in dplab.diagnose(run).unchecked
    assert "Not checked" in repr(dplab.diagnose(run)) and "among the checks that could run" in repr(dplab.diagnose(run))
    assert first(run, link="ethernet-100g").name == "degraded_link"
    with_nvlink = Hardware(8, "cuda", "nccl", "NVIDIA H100 80GB HBM3", hosts=("box",) * 8)
    assert first(cluster(8, 20, lambda *_: 0, hardware=with_nvlink)).name == "degraded_link"


def test_a_fix_is_never_one_that_is_applied(lab):
    link = dplab.Link(gbps=0.4)  # so that it is the top finding on a slow machine too
    plain, halved = (lab.run("mlp", steps=2, link=link, gradient_dtype=own) for own in (None, "fp16"))
    assert "bf16" in first(plain).fix and "bf16" not in repr(dplab.diagnose(halved))
    under_lightning = msgspec.structs.replace(plain.facts, observed=Observed(framework="Lightning"))
    assert "DDPStrategy" in first(dplab.Timeline(under_lightning, plain.tables)).fix


def test_the_one_step_of_the_dlrm_trace(samples):
    diagnosis = dplab.diagnose(dplab.load(next(samples.rglob("dlrm_8xV100_all_ranks"))))
    assert diagnosis[0].name in ("host_bound", "synchronisation")
    assert {"stalls", "straggler", "drift"} <= diagnosis.unchecked.keys()
