"""The shapes that users' workloads come in, and the built-in ones."""

import collections
import importlib
import os
import sys

import pytest
import torch
from support import models
from torch import nn

import dplab
from dplab import workloads
from dplab.training.batches import to_device


def test_an_instance_is_copied_and_never_trained_in_place(lab):
    model = models.layers()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    first = lab.run(models.small(model=model), steps=2).losses
    assert lab.run(models.small(model=model), steps=2).losses == first
    torch.testing.assert_close(model.state_dict(), before)


def test_a_dataset_is_sharded_and_reshuffled_each_epoch(lab, capsys):
    def loss(model, batch):
        print(*batch[1].tolist())
        return model(batch[0]).square().mean()

    dataset = torch.utils.data.TensorDataset(torch.randn(10, 16), torch.arange(10))
    run = lab.run(models.small(data=dataset, loss=loss, batch_size=3), steps=4, warmup=0)
    lines = capsys.readouterr().out.splitlines()
    seen = [[line.split()[2:] for line in lines if line.startswith(f"[rank {rank}]")] for rank in (0, 1)]
    epochs = [[sample for own in seen for batch in own[first : first + 2] for sample in batch] for first in (0, 2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [str(sample) for sample in range(10)]
    assert epochs[0] != epochs[1]
    assert list(run.steps.query("rank == 0")["samples"]) == [3, 2, 3, 2]


def test_a_module_next_to_the_notebook_and_its_edits(lab, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "import torch\ndef net():\n    return torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range({})))"
    for count in (1, 10):
        (tmp_path / "my_net.py").write_text(source.format(count))
        os.utime(tmp_path / "my_net.py", (count, count))
        module = importlib.reload(sys.modules["my_net"]) if count > 1 else importlib.import_module("my_net")
        assert len(lab.run(models.small(model=module.net), steps=1).facts.parameters) == 2 * count
    del sys.modules["my_net"]


def test_hugging_face_with_tied_weights_and_dict_batches(lab):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=1000, n_positions=16, bos_token_id=0, eos_token_id=0)
    workload = dplab.Workload(
        model=lambda: GPT2LMHeadModel(config),
        data=[dict.fromkeys(("input_ids", "labels"), torch.randint(1000, (16,))) for _ in range(8)],
        loss=lambda model, batch: model(**batch).loss,
        batch_size=2,
    )
    run = lab.run(workload, steps=2, bucket_cap_mb=0.01)
    assert run.buckets["aliases"].iloc[-1] == {"transformer.wte.weight": ["lm_head.weight"]}
    GPT2LMHeadModel(config).load_state_dict(lab.state_dict())


def test_frozen_mixed_and_sparse_parameters(lab):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(100, 16, sparse=True)
            self.frozen = nn.Linear(16, 16).requires_grad_(False)
            self.single, self.double_ = nn.Linear(16, 16), nn.Linear(16, 16).double()

        def forward(self, inputs):
            return self.double_(self.single(self.frozen(inputs + self.table(torch.arange(8)))).double()).float()

    run = lab.run(models.small(model=Mixed, optimizer=lambda p: torch.optim.SGD(p, lr=0.1)), steps=1)
    found = {
        tuple(sorted(names)): dtype
        for names, dtype in zip(run.buckets["parameters"], run.buckets["dtype"], strict=True)
    }
    assert found == {
        ("table.weight",): "float32",
        ("single.bias", "single.weight"): "float32",
        ("double_.bias", "double_.weight"): "float64",
    }
    with pytest.raises(ValueError, match="sparse"):
        dplab.predict(run, bucket_cap_mb=1)


def test_batches_of_any_shape_reach_the_device():
    Pair = collections.namedtuple("Pair", "left right")
    batch = {"pair": Pair(torch.ones(1), [torch.ones(1), "text"]), "count": 3}
    moved = to_device(batch, torch.device("meta"))
    assert moved["pair"].left.is_meta and moved["pair"].right[0].is_meta
    from transformers import BatchEncoding

    encoded = BatchEncoding({"input_ids": torch.ones(1)})
    assert to_device(encoded, torch.device("meta")).input_ids.is_meta and encoded.input_ids.is_cpu
    assert (moved["pair"].right[1], moved["count"]) == ("text", 3)


@pytest.mark.parametrize(
    ("name", "count"),
    [("resnet18", 11_689_512), ("resnet50", 25_557_032), ("gpt2", 124_439_808), ("gpt2-xl", 1_557_611_200)],
)
def test_built_in_models_have_the_published_sizes(name, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in workloads.create(name).model().parameters()) == count


def test_resnet50_gets_the_buckets_seen_on_real_gpus(lab1):
    run = lab1.run("resnet50", steps=1, warmup=1)
    assert list(run.buckets["nbytes"] // 4) == [2049000, 7875584, 6563840, 6637568, 2431040]


def test_the_default_suits_the_device():
    assert (workloads.create("gpt", "cpu").name, workloads.create("gpt", "cuda").name) == ("gpt-tiny", "gpt2")
