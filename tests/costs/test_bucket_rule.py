"""Our copy of the bucket rule, and the planner's plans, against what real DDP builds."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.properties import quick
from torch import nn

import dplab
from dplab.costs import buckets
from dplab.search import bucket_search
from dplab.simulation.simulator import Predictor

caps = st.integers(0, 3000).map(lambda nbytes: nbytes / 2**20)
tensors = st.lists(
    st.tuples(st.integers(1, 300), st.sampled_from([torch.float32] * 3 + [torch.float64])), min_size=1, max_size=9
)
sizing = st.one_of(
    st.fixed_dictionaries({"bucket_cap_mb": st.none() | caps}),
    st.fixed_dictionaries({"bucket_cap_mb_list": st.lists(caps, min_size=1, max_size=4)}),
)


class Scrambled(nn.Module):
    """Uses its tensors in another order than that of their definition."""

    def __init__(self, shapes, order):
        super().__init__()
        self.tensors = nn.ParameterList(torch.ones(size, dtype=dtype) for size, dtype in shapes)
        self.order = order

    def forward(self, value):
        for index in self.order:
            value = value * self.tensors[index].mean().float()
        return value


@quick
@given(tensors, sizing, st.sampled_from([{}, {}, {"find_unused_parameters": True}, {"static_graph": True}]), st.data())
def test_the_rule_is_ddps(lab1, shapes, size, mode, data):
    order = data.draw(st.permutations(range(len(shapes))))
    run = lab1.run(models.small(model=lambda: Scrambled(shapes, order)), steps=1, **size, **mode)
    assert buckets.layout(run.facts.parameters, order[::-1], run.settings) == run.facts.buckets


@quick
@given(
    st.lists(st.tuples(st.floats(0, 5), st.integers(1, 50)), min_size=1, max_size=7), st.floats(0, 3), st.floats(0, 2)
)
def test_the_planner_equals_brute_force(gradients, latency, launch_ms):
    gaps, nbytes = np.array(gradients).T
    ready = np.cumsum(gaps)

    def time_ms(sizes):
        return latency + 0.1 * sizes + np.sqrt(sizes)

    def finish(ends):
        free = 0.0
        for launched, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
            free = max(free, ready[end - 1] + launched * launch_ms) + time_ms(nbytes[first:end].sum())
        return free

    count = len(ready)
    for cuts, plan in enumerate(bucket_search.best_cuts(ready, nbytes, time_ms, launch_ms, count)):
        best = min(finish([*inner, count]) for inner in itertools.combinations(range(1, count), cuts))
        assert len(set(plan)) == cuts + 1
        assert finish(plan) == pytest.approx(best)


def test_real_ddp_builds_the_planned_buckets(lab):
    workload = models.wide(6)
    run = lab.run(workload, steps=2, link=dplab.Link(gbps=5))
    predictor = Predictor(run)
    plans = bucket_search.plans(predictor, run.settings)
    assert [len(plan) for plan in plans] == list(range(2, 13))
    for plan in plans[::2]:
        built = lab.run(workload, steps=1, bucket_cap_mb_list=plan).facts.buckets
        assert len(built) == len(plan)
        assert built == dplab.predict(run, bucket_cap_mb_list=plan).facts.buckets
