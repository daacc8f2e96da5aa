"""Wrong arguments are refused in the kernel, naming the value and the remedy."""

import threading

import numpy as np
import pytest
import torch
from support import models

import dplab
from dplab.runtime.controller.placement import Placement


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bucket_cap_mb": -1}, "bucket_cap_mb=-1.*0 or more"),
        ({"bucket_cap_mb": float("nan")}, "bucket_cap_mb=nan.*finite"),
        ({"bucket_cap_mb": 1e30}, "overflows"),
        ({"bucket_cap_mb": "25"}, "'25' is not a number"),
        ({"bucket_cap_mb_list": [1, -2]}, r"bucket_cap_mb_list\[1\]=-2"),
        ({"bucket_cap_mb_list": []}, "empty"),
        ({"bucket_cap_mb": 1, "bucket_cap_mb_list": [1]}, "only one"),
        ({"bucket_size": 1}, "Unknown setting 'bucket_size'.*bucket_cap_mb"),
        ({"strategy": "dpp"}, "Did you mean 'ddp'"),
        ({"link": "wifi"}, "Unknown link 'wifi'.*ethernet-10g"),
        ({"link": 10}, r"dplab.Link\(gbps"),
        ({"steps": 0}, "steps=0"),
        ({"steps": 2.5}, "whole number"),
        ({"autocast": "int8"}, "bf16"),
        ({"static_graph": "no"}, "True or False"),
        ({"static_graph": True, "accumulate": 2}, "no_sync=False"),
        ({"timeout_s": 0}, "above 0"),
    ],
    ids=str,
)
def test_settings(lab, settings, words):
    pids = lab.pids
    with pytest.raises((ValueError, TypeError), match=words):
        lab.run("mlp", **settings)
    assert lab.pids == pids


def test_numpy_numbers_are_numbers():
    assert dplab.Settings(bucket_cap_mb=np.float32(2), steps=np.int64(3)) == dplab.Settings(bucket_cap_mb=2, steps=3)


def test_workloads(lab):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="Did you mean 'resnet50'"):
        lab.run("resnet-50")
    with pytest.raises(TypeError, match=r"Sequential; pass dplab.Workload"):
        lab.run(models.layers())
    with pytest.raises(TypeError, match=r"workload's loss cannot be sent.*lock"):
        lab.run(models.small(loss=lambda model, batch: lock))
    with pytest.raises(TypeError, match="a Lab stays in the kernel"):
        lab.run(models.small(data=lambda rank, index: lab))
    with pytest.raises(TypeError, match="generator, which cannot be sharded"):
        dplab.Workload(models.layers, (own for own in range(3)), models.mse)
    with pytest.raises(TypeError, match="lambda params"):
        models.small(optimizer=torch.optim.SGD(models.layers().parameters()))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"world_size": 0}, "from 1 to 64"), ({"world_size": 1000}, "world_size=1000"), ({"device": "tpu"}, "cpu, cuda")],
)
def test_labs(arguments, words):
    with pytest.raises(ValueError, match=words):
        dplab.Lab(**arguments)


def test_placement_follows_the_gpus():
    def joins(gpus, world_size=None, device=None, backend=None):
        return [(seat.gpu, seat.backend) for seat in Placement(world_size, device, backend).joins(gpus)]

    assert joins(0) == joins(4, device="cpu") == [(None, "gloo")] * 2
    assert joins(1) == [(0, "gloo")] * 2
    assert joins(1, world_size=1) == [(0, "nccl")]
    assert joins(3) == [(0, "nccl"), (1, "nccl"), (2, "nccl")]
    assert joins(2, world_size=3) == [(0, "gloo"), (1, "gloo"), (0, "gloo")]
    with pytest.raises(ValueError, match="no GPU"):
        joins(0, device="cuda")
    with pytest.raises(ValueError, match="needs a GPU"):
        joins(0, backend="nccl")
