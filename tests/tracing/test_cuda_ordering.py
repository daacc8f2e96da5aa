"""The CUDA path's ordering rules, on a CPU, against a model of streams and events."""

from functools import partial

import pytest
import torch
from support.cuda_model import Gpu, Race

from dplab.runtime.shared_state import SharedState
from dplab.tracing.clocks import CudaClock
from dplab.tracing.records import to_rank_step
from dplab.tracing.timers import NcclLane
from dplab.tracing.tracer import StepTracer

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    gpu.install(monkeypatch)
    return gpu


def make_tracer():
    clock = CudaClock(DEVICE)
    return StepTracer(clock, NcclLane(clock, DEVICE), SharedState().progress(0))


def enqueue_step(gpu, tracer, number, by_ddp=False):
    """Forward 10 ms, three buckets 5 ms apart that take 8 ms each, copy-out 3 x 1 ms, optimizer 2 ms."""
    buckets = [torch.zeros(4) for _ in range(3)]
    tracer.begin_step(number)
    tracer.enter("forward")
    gpu.kernel(10)
    tracer.count(torch.zeros(()), 1)
    tracer.enter("backward")
    futures = []
    for bucket in buckets:
        gpu.kernel(5, bucket)
        launch = partial(gpu.all_reduce, bucket, 8)
        send = tracer.reducer_bucket if by_ddp else partial(tracer.collective, "all_reduce", gradients=True)
        futures.append(send([bucket], 16, launch).get_future())
    for bucket, future in zip(buckets, futures, strict=True):
        future.wait()
        gpu.kernel(1, bucket)
    tracer.enter("optimizer")
    gpu.kernel(2)
    tracer.end_step(0)
    return buckets


def times(record, kind):
    spans = to_rank_step(0, record, record.phases[0][1]).spans
    return [(round(span.start_ms, 3), round(span.end_ms, 3)) for span in spans if span.kind == kind]


@pytest.mark.parametrize("by_ddp", [False, True])
def test_spans_are_the_devices_times(gpu, by_ddp):
    tracer = make_tracer()
    enqueue_step(gpu, tracer, 0, by_ddp)
    (record,) = tracer.finished_steps(wait=True)
    assert times(record, "backward") == [(10, 25)]
    assert times(record, "queued") == [(15, 15), (20, 23), (25, 31)]
    assert times(record, "all_reduce") == [(15, 23), (23, 31), (31, 39)]
    assert times(record, "copy_out") == [(39, 40)]
    assert times(record, "optimizer") == [(40, 42)]


def test_a_step_is_read_only_once_finished_and_the_host_never_waits(gpu):
    tracer = make_tracer()
    kept = [enqueue_step(gpu, tracer, number) for number in range(3)]
    assert list(tracer.finished_steps()) == []
    gpu.passed_ms = 2 * 42 + 41
    assert [record.step for record in tracer.finished_steps()] == [0, 1]
    assert gpu.host_waits == 0
    assert len(kept) == 3


def test_events_are_reused_but_never_before_they_are_read(gpu):
    tracer, kept, made = make_tracer(), [], []
    for number in range(30):
        kept.append(enqueue_step(gpu, tracer, number))
        gpu.passed_ms = max(number - 1, 0) * 42  # the host runs two steps ahead
        for record in tracer.finished_steps():
            assert times(record, "all_reduce") == [(15, 23), (23, 31), (31, 39)]
            assert times(record, "optimizer") == [(40, 42)]
        made.append(gpu.events_made)
    assert made[-1] == made[5]


def test_only_the_compute_streams_wait_counts_as_blocked(gpu):
    tracer, side, weights = make_tracer(), gpu.Stream(), torch.zeros(4)
    tracer.begin_step(0)
    tracer.enter("forward")
    with gpu.stream(side):  # as FSDP prefetches
        tracer.collective("all_gather", [weights], 16, partial(gpu.all_reduce, weights, 8)).wait()
    gpu.kernel(3)
    tracer.collective("broadcast", [weights], 16, partial(gpu.all_reduce, weights, 4)).wait()
    tracer.end_step(0)
    (record,) = tracer.finished_steps(wait=True)
    assert times(record, "blocked") == [(3, 12)]


def test_a_host_that_waits_under_a_side_stream_starves_compute(gpu):
    tracer = make_tracer()
    tracer.begin_step(0)
    tracer.enter("forward")
    tracer.count(torch.zeros(()), 1)
    gpu.kernel(3)
    with gpu.stream(gpu.Stream()), tracer.blocking(host=True):
        gpu.passed_ms = 10
    tracer.end_step(0)
    (record,) = tracer.finished_steps(wait=True)
    assert times(record, "blocked") == [(3, 10)]


def test_a_collective_that_outlives_its_step_is_waited_for(gpu):
    tracer, logged = make_tracer(), torch.zeros(1)
    tracer.begin_step(0)
    tracer.enter("optimizer")
    tracer.collective("all_reduce", [logged], 4, partial(gpu.all_reduce, logged, 50))
    tracer.end_step(0)
    assert list(tracer.finished_steps()) == []
    assert len(list(tracer.finished_steps(wait=True))) == 1


def test_the_model_catches_a_future_without_devices(gpu, monkeypatch):
    monkeypatch.setattr(torch.futures, "Future", lambda devices: gpu.Future())
    with pytest.raises(Race):
        enqueue_step(gpu, make_tracer(), 0)


def test_the_model_catches_a_lane_that_does_not_wait_for_the_bucket(gpu):
    tracer = make_tracer()
    tracer.lane._stream.wait_event = lambda event: None
    with pytest.raises(Race):
        enqueue_step(gpu, tracer, 0)


def test_the_model_catches_an_unfinished_read(gpu):
    clock = CudaClock(DEVICE)
    gpu.kernel(5)
    with pytest.raises(Race):
        clock.read(clock.mark())
