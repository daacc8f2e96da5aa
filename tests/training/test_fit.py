"""Training over epochs."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from support import models
from torch import nn
from torch.utils.data import TensorDataset

import dplab
from dplab import workloads


def regression(count, **changes):
    generator = torch.Generator().manual_seed(0)
    return models.small(data=TensorDataset(*torch.randn(2, count, 16, generator=generator)), **changes)


@pytest.mark.parametrize(("strategy", "count"), [("ddp", 773), ("zero3", 193), ("ddp", 2)])
def test_evaluation_counts_each_sample_once(lab3, strategy, count):
    digits = workloads.create("digits")
    held_out = TensorDataset(*digits.test_data[:count])
    training = lab3.fit(dataclasses.replace(digits, test_data=held_out), epochs=2, accumulate=4, strategy=strategy)
    model = digits.model()
    model.load_state_dict(lab3.state_dict())
    expected = {"loss": digits.loss(model, held_out[:]), **digits.metrics(model, held_out[:])}
    assert training.final == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-5)
    assert list(training.evaluations["step"]) == [11, 22]


def test_real_data_is_learnt(lab):
    reports = []
    digits = lab.fit("digits", epochs=4, on_progress=lambda training: reports.append(len(training.progress)))
    assert digits.final["accuracy"] > 0.88
    assert (reports[0], reports[-1], digits.curve["samples"].iloc[-1]) == (1, 256, 4096)
    assert len(dplab.loss_curves(digits).data) == 6
    assert lab.fit("gpt-text", epochs=0.1).final["loss"] < 0.7 * math.log(256)


def test_accumulation_stands_in_for_ranks(lab, lab1):
    settings = {"epochs": 2, "lr_scaling": "linear", "lr_warmup_steps": 3}
    workload = regression(64, batch_size=4, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    two, one = lab.fit(workload, accumulate=2, **settings), lab1.fit(workload, accumulate=4, **settings)
    torch.testing.assert_close(lab.state_dict(), lab1.state_dict())
    assert two.batch_size == one.batch_size == 16


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [1] * 5),
        ({"lr_scaling": "sqrt"}, [2] * 5),
        ({"lr_scaling": "linear", "lr_warmup_steps": 3}, [1, 2, 3, 4, 4]),
        ({"lr_warmup_steps": 3}, [0.25, 0.5, 0.75, 1, 1]),
    ],
    ids=str,
)
def test_the_rate_that_the_optimizer_gets(lab, settings, factors):
    training = lab.fit(falling(20), epochs=1.2, accumulate=2, **settings)
    assert list(-np.diff(training.curve["loss"]) / 0.5) == pytest.approx(factors)
    assert list(training.curve["lr_factor"][:5]) == pytest.approx(factors)


def test_padding_and_a_repeated_order_are_shown(lab3):
    def epochs(**settings):
        training = lab3.fit(regression(10, batch_size=2), epochs=2, **settings)
        return [[training.order[epoch, rank] for rank in range(3)] for epoch in (0, 1)], training

    (first, second), training = epochs()
    assert first != second
    assert sorted(set(np.ravel(first))) == list(range(10)) and np.size(first) == 12
    assert sum("*" in cell for row in dplab.sampler_chart(training).data[0].text[:3] for cell in row) == 4
    (first, second), _ = epochs(set_epoch=False)
    assert first == second
    (first, _), _ = epochs(distributed_sampler=False)
    assert first[0] == first[1] == first[2]
    with pytest.raises(ValueError, match="needs a Dataset"):
        lab3.fit(models.small())


@pytest.mark.parametrize("settings", [{}, {"strategy": "bucketed", "accumulate": 2, "max_grad_norm": 0.1}], ids=str)
def test_the_noise_scale_of_a_known_problem(lab3, settings):
    """With the loss w.x, a sample's gradient is x itself."""
    points = 1 + 5 * torch.randn(1536, 50, generator=torch.Generator().manual_seed(0))
    workload = dplab.Workload(
        lambda: nn.Linear(50, 1, bias=False), points, lambda model, x: model(x).mean(), batch_size=4
    )
    training = lab3.fit(workload, epochs=2, **settings)
    assert training.noise_scale() == pytest.approx(float(points.var(0).sum() / points.mean(0).square().sum()), rel=0.1)


def test_time_to_target(lab):
    training = lab.fit("digits", epochs=2)
    table = dplab.time_to_target(training, 1.0, "ethernet-10g").set_index("world_size")
    assert table["steps"][2] == pytest.approx(np.argmax(training.curve["loss"].rolling(10).mean() < 1), abs=10)
    assert table["steps"].is_monotonic_decreasing
    assert table["steps"][512] / table["steps"][1024] < 1.1
    assert (table["seconds_low"] <= table["seconds"]).all()
    assert "order of magnitude" in dplab.target_chart(table.reset_index()).layout.annotations[0].text
    with pytest.raises(ValueError, match="never reached"):
        dplab.time_to_target(training, 1e-9, "pcie")


def stepped(make, gradients):
    weight = torch.tensor([3.0, 4.0], dtype=torch.float64, requires_grad=True)
    optimizer = make([weight])
    for gradient in gradients:
        weight.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
    return weight.detach().numpy()


def test_lars_follows_its_paper():
    weight, velocity, gradients = np.array([3.0, 4.0]), 0, [[1, -2], [0.5, 0.1], [-3, 1]]
    for gradient in map(np.array, gradients):
        local_rate = 0.02 * np.linalg.norm(weight) / (np.linalg.norm(gradient) + 0.1 * np.linalg.norm(weight))
        velocity = 0.9 * velocity + 2 * local_rate * (gradient + 0.1 * weight)
        weight = weight - velocity
    assert stepped(lambda p: dplab.Lars(p, 2, 0.9, 0.1, trust=0.02), gradients) == pytest.approx(weight)


def test_lamb_is_adamws_direction_at_the_weights_own_length():
    weight, gradients = np.array([3.0, 4.0]), [[1, -2], [0.5, 0.1], [-3, 1]]
    for count in (1, 2, 3):
        adam = [stepped(lambda p: torch.optim.Adam(p, 1, eps=1e-6), gradients[:n]) for n in (count - 1, count)]
        direction = adam[0] - adam[1] + 0.1 * weight
        weight = weight - 0.05 * np.linalg.norm(weight) * direction / np.linalg.norm(direction)
    assert stepped(lambda p: dplab.Lamb(p, 0.05, weight_decay=0.1), gradients) == pytest.approx(weight)


def falling(count, batch_size=1):
    """Its gradient is always 1, so the loss falls by the learning rate of 0.5 in every step."""
    return dplab.Workload(
        lambda: nn.Linear(1, 1, bias=False).apply(lambda own: nn.init.zeros_(own.weight)),
        torch.ones(count, 1),
        lambda model, batch: model(batch).mean(),
        lambda parameters: torch.optim.SGD(parameters, lr=0.5),
        batch_size,
    )


def test_steps_stay_in_order_while_the_kernel_is_busy(lab1):
    def hold_the_gil(training):
        if len(training.progress) % 500 == 1:
            sum(range(10**7))

    training = lab1.fit(falling(4000), on_progress=hold_the_gil)
    assert list(training.curve["loss"]) == list(-0.5 * np.arange(4000))


@pytest.mark.parametrize(
    ("count", "epochs", "accumulate", "steps", "samples"),
    [(29, 7, 7, 29, 203), (100, 1, 8, 13, 100), (30, 0.1, 1, 3, 3), (3, 2, 16, 1, 6)],
)
def test_a_fit_takes_exactly_its_epochs(lab1, count, epochs, accumulate, steps, samples):
    workload = dataclasses.replace(falling(count), test_data=torch.ones(2, 1))
    training = lab1.fit(workload, epochs=epochs, accumulate=accumulate)
    assert (len(training.curve), training.curve["samples"].iloc[-1]) == (steps, samples)
    assert training.final["loss"] == pytest.approx(-0.5 * steps)  # a short last step is still a mean
    assert len(training.scores) == min(math.ceil(epochs), steps)


@pytest.mark.parametrize("strategy", ["zero3", "deepspeed-1", "deepspeed-2", "deepspeed-3"])
def test_a_short_last_step_trains_as_under_ddp(lab, strategy):
    workload, weights = regression(40, batch_size=4), []
    for own in ("ddp", strategy):
        assert len(lab.fit(workload, accumulate=3, strategy=own).curve) == 2
        weights.append(lab.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(("count", "accumulate"), [(512, 1), (514, 1), (514, 2), (530, 4)])
def test_a_short_batch_does_not_move_the_noise_scale(lab, count, accumulate):
    points = 1 + 6.5 * torch.randn(count, 200, generator=torch.Generator().manual_seed(0))
    workload = dplab.Workload(
        lambda: nn.Linear(200, 1, bias=False), points, lambda model, x: model(x).mean(), batch_size=32
    )
    measured = lab.fit(workload, epochs=12, accumulate=accumulate).noise_scale()
    assert measured == pytest.approx(float(points.var(0).sum() / points.mean(0).square().sum()), rel=0.1)


def test_metrics_are_matched_by_name(lab):
    def metrics(model, batch):
        if torch.distributed.get_rank():
            return {"only here": 7.0, "low": 0.02, "high": 0.98}
        return {"high": 0.98, "low": 0.02}

    final = lab.fit(dataclasses.replace(falling(2), test_data=torch.ones(9, 1), metrics=metrics)).final
    assert final == pytest.approx({"loss": -0.5, "high": 0.98, "low": 0.02, "only here": 7.0})
