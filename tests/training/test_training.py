"""The lab trains exactly as one process would, and as bare DDP does."""

import pytest
import torch
from support import bare, models
from torch import nn

import dplab
from dplab.timeline.tables import COLLECTIVES


@pytest.mark.parametrize("which", ["lab", "lab3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"accumulate": 3, "max_grad_norm": 0.05, "bucket_cap_mb": 0.001},
        {"accumulate": 2, "no_sync": False, "gradient_as_bucket_view": True},
        {"static_graph": True, "bucket_cap_mb": 0},
        {"find_unused_parameters": True, "link": dplab.Link(gbps=0.1)},
    ],
    ids=str,
)
def test_weights_equal_one_process_on_the_joined_batch(request, which, settings):
    lab = request.getfixturevalue(which)
    run = lab.run(models.tied(), steps=3, warmup=2, seed=7, **settings)
    expected, losses = models.train_alone(
        models.tied(), lab.world_size, 5, settings.get("accumulate", 1), settings.get("max_grad_norm"), seed=7
    )
    torch.testing.assert_close(lab.state_dict(), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(lab.state_dict(lab.world_size - 1), lab.state_dict(), rtol=0, atol=0)
    assert run.losses == pytest.approx(losses[2:], rel=1e-4)


def test_weights_equal_bare_ddps_to_the_bit(lab3):
    workload = models.with_batch_norm()
    lab3.run(workload, steps=2, warmup=2, bucket_cap_mb=0.001)
    expected = lab3.call(lambda rank, device: bare.weights(workload, rank, device, 4, bucket_cap_mb=0.001))[0]
    torch.testing.assert_close(lab3.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 25},
        {"bucket_cap_mb": 1.13},
        {"bucket_cap_mb_list": [0.5, 1.5]},
        {"bucket_cap_mb": 1.5, "find_unused_parameters": True},
        {"bucket_cap_mb": 1.5, "static_graph": True},
    ],
    ids=str,
)
def test_buckets_equal_bare_ddps(lab, options):
    workload = models.wide()
    run = lab.run(workload, steps=1, **options)
    assert list(run.buckets["parameters"]) == lab.call(lambda *seat: bare.layout(workload, *seat, **options))[0]
    sent = run.spans.query("rank == 0 and kind == 'all_reduce' and bucket >= 0").sort_values("bucket")
    assert list(sent["nbytes"]) == list(run.buckets["nbytes"])


@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": 0.001}, {"find_unused_parameters": True}, {"forward_sync_buffers": False}],
    ids=str,
)
def test_collectives_and_bytes_equal_the_profilers(lab, options):
    workload = models.with_batch_norm()
    spans = lab.run(workload, steps=1, **options).spans
    ours = spans[spans["kind"].isin(COLLECTIVES) & (spans["rank"] == 1)]
    theirs = lab.call(lambda *seat: bare.profiled_collectives(workload, *seat, **options))[1]
    assert sorted(zip(ours["kind"], ours["nbytes"], strict=True)) == theirs


def test_same_arguments_same_losses_and_no_new_process(lab):
    workload = models.small(model=lambda: nn.Sequential(nn.Dropout(), models.layers()))
    pids, first = lab.pids, lab.run(workload, steps=3).losses
    assert lab.run(workload, steps=3, bucket_cap_mb=0).losses == first
    assert lab.run(workload, steps=3, seed=1).losses != first
    assert lab.pids == pids


def test_accumulation_all_reduces_once_unless_no_sync_is_off(lab):
    def rounds(**settings):
        spans = lab.run(models.small(), steps=1, accumulate=4, **settings).spans.query("rank == 0")
        assert (spans["kind"] == "backward").sum() == (spans["kind"] == "forward").sum() == 4
        return (spans["kind"] == "all_reduce").sum()

    assert (rounds(), rounds(no_sync=False)) == (1, 4)


@pytest.mark.parametrize(("autocast", "dtype"), [("bf16", torch.bfloat16), (torch.float16, torch.float16)])
def test_autocast(lab, autocast, dtype):
    def loss(model, batch):
        output = model(batch[0])
        assert output.dtype == dtype
        return nn.functional.mse_loss(output.float(), batch[1])

    run = lab.run(models.small(loss=loss), steps=2, autocast=autocast, max_grad_norm=1.0)
    assert run.losses == pytest.approx(lab.run(models.small(), steps=2, max_grad_norm=1.0).losses, rel=0.02)


def test_too_little_warm_up_is_shown_as_it_is(lab):
    run = lab.run(models.wide(), steps=2, warmup=0, bucket_cap_mb=1)
    counts = run.spans.query("rank == 0 and kind == 'all_reduce'").groupby("step").size()
    assert list(counts) == [1, 4]
    assert any("provisional" in note for note in run.notes)


def test_threads_are_divided_and_prints_are_tagged(lab, capsys):
    def report(rank, device):
        print("héllo", end="" if rank else "\n")
        return torch.get_num_threads()

    from dplab.runtime.controller.placement import cores

    assert lab.call(report) == [max(1, cores() // 2)] * 2
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 0] héllo", "[rank 1] héllo"]
