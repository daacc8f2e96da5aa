"""The CUDA path's ordering rules, on a CPU, against a model of streams and events."""

from functools import partial

import pytest
import torch
from support.cuda_model import Gpu, Race

from dplab.core.board import Board
from dplab.core.stamps import to_rank_step
from dplab.worker.clocks import CudaClock
from dplab.worker.lanes import NcclLane
from dplab.worker.probe import Probe

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    gpu.install(monkeypatch)
    return gpu


def make_probe():
    clock = CudaClock(DEVICE)
    return Probe(clock, NcclLane(clock, DEVICE), Board().row(0))


def enqueue_step(gpu, probe, number, by_ddp=False):
    """Forward 10 ms, three buckets 5 ms apart that take 8 ms each, copy-out 3 x 1 ms, optimizer 2 ms."""
    buckets = [torch.zeros(4) for _ in range(3)]
    probe.begin_step(number)
    probe.enter("forward")
    gpu.kernel(10)
    probe.count(torch.zeros(()), 1)
    probe.enter("backward")
    futures = []
    for bucket in buckets:
        gpu.kernel(5, bucket)
        launch = partial(gpu.all_reduce, bucket, 8)
        send = probe.reducer_bucket if by_ddp else partial(probe.collective, "all_reduce", gradients=True)
        futures.append(send([bucket], 16, launch).get_future())
    for bucket, future in zip(buckets, futures, strict=True):
        future.wait()
        gpu.kernel(1, bucket)
    probe.enter("optimizer")
    gpu.kernel(2)
    probe.end_step(0)
    return buckets


def times(stamps, kind):
    spans = to_rank_step(0, stamps, stamps.phases[0][1]).spans
    return [(round(span.start_ms, 3), round(span.end_ms, 3)) for span in spans if span.kind == kind]


@pytest.mark.parametrize("by_ddp", [False, True])
def test_spans_are_the_devices_times(gpu, by_ddp):
    probe = make_probe()
    enqueue_step(gpu, probe, 0, by_ddp)
    (stamps,) = probe.finished_steps(wait=True)
    assert times(stamps, "backward") == [(10, 25)]
    assert times(stamps, "queued") == [(15, 15), (20, 23), (25, 31)]
    assert times(stamps, "all_reduce") == [(15, 23), (23, 31), (31, 39)]
    assert times(stamps, "copy_out") == [(39, 40)]
    assert times(stamps, "optimizer") == [(40, 42)]


def test_a_step_is_read_only_once_finished_and_the_host_never_waits(gpu):
    probe = make_probe()
    kept = [enqueue_step(gpu, probe, number) for number in range(3)]
    assert list(probe.finished_steps()) == []
    gpu.passed_ms = 2 * 42 + 41
    assert [stamps.step for stamps in probe.finished_steps()] == [0, 1]
    assert gpu.host_waits == 0
    assert len(kept) == 3


def test_events_are_reused_but_never_before_they_are_read(gpu):
    probe, kept, made = make_probe(), [], []
    for number in range(30):
        kept.append(enqueue_step(gpu, probe, number))
        gpu.passed_ms = max(number - 1, 0) * 42  # the host runs two steps ahead
        for stamps in probe.finished_steps():
            assert times(stamps, "all_reduce") == [(15, 23), (23, 31), (31, 39)]
            assert times(stamps, "optimizer") == [(40, 42)]
        made.append(gpu.events_made)
    assert made[-1] == made[5]


def test_only_the_compute_streams_wait_counts_as_blocked(gpu):
    probe, side, weights = make_probe(), gpu.Stream(), torch.zeros(4)
    probe.begin_step(0)
    probe.enter("forward")
    with gpu.stream(side):  # as FSDP prefetches
        probe.collective("all_gather", [weights], 16, partial(gpu.all_reduce, weights, 8)).wait()
    gpu.kernel(3)
    probe.collective("broadcast", [weights], 16, partial(gpu.all_reduce, weights, 4)).wait()
    probe.end_step(0)
    (stamps,) = probe.finished_steps(wait=True)
    assert times(stamps, "blocked") == [(3, 12)]


def test_a_host_that_waits_under_a_side_stream_starves_compute(gpu):
    probe = make_probe()
    probe.begin_step(0)
    probe.enter("forward")
    probe.count(torch.zeros(()), 1)
    gpu.kernel(3)
    with gpu.stream(gpu.Stream()), probe.blocking(host=True):
        gpu.passed_ms = 10
    probe.end_step(0)
    (stamps,) = probe.finished_steps(wait=True)
    assert times(stamps, "blocked") == [(3, 10)]


def test_a_collective_that_outlives_its_step_is_waited_for(gpu):
    probe, logged = make_probe(), torch.zeros(1)
    probe.begin_step(0)
    probe.enter("optimizer")
    probe.collective("all_reduce", [logged], 4, partial(gpu.all_reduce, logged, 50))
    probe.end_step(0)
    assert list(probe.finished_steps()) == []
    assert len(list(probe.finished_steps(wait=True))) == 1


def test_the_model_catches_a_future_without_devices(gpu, monkeypatch):
    monkeypatch.setattr(torch.futures, "Future", lambda devices: gpu.Future())
    with pytest.raises(Race):
        enqueue_step(gpu, make_probe(), 0)


def test_the_model_catches_a_lane_that_does_not_wait_for_the_bucket(gpu):
    probe = make_probe()
    probe.lane._stream.wait_event = lambda event: None
    with pytest.raises(Race):
        enqueue_step(gpu, probe, 0)


def test_the_model_catches_an_unfinished_read(gpu):
    clock = CudaClock(DEVICE)
    gpu.kernel(5)
    with pytest.raises(Race):
        clock.read(clock.mark())
