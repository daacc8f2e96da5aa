"""Training loops with random habits. Each returns all that a script could observe."""

import contextlib
import copy
import io
import random
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import dplab
from support import models


def _copy(loop):
    twin = copy.deepcopy(loop.model)
    return twin(loop.batch[0]).sum().item(), len(twin._forward_pre_hooks), len(twin._forward_hooks)


def _pickle(loop):
    torch.save((loop.model, loop.optimizer), saved := io.BytesIO())
    return b"dplab" in saved.getvalue(), saved.tell()


def _work(loop):
    work = dist.all_reduce(values := torch.full((3,), loop.rank + 1.0), group=loop.model.process_group, async_op=True)
    return (
        type(work),
        work.wait(),
        work.is_completed(),
        work.result()[0].tolist(),
        work.get_future().value()[0] is values,
    )


def _sub_group(loop):
    values = torch.tensor([loop.rank + 1.0])
    return dist.all_reduce(values, group=loop.pair) if loop.rank else None, values.item()


def _objects(loop):
    dist.all_gather_object(everyone := [None] * loop.size, {"rank": loop.rank})
    dist.broadcast_object_list(told := [loop.rank], src=1)
    return everyone, told


def _ring(loop):
    received = torch.zeros(2)
    sending = dist.isend(torch.full((2,), float(loop.rank)), (loop.rank + 1) % loop.size)
    return dist.recv(received), sending.wait(), received.tolist()


def _functional(loop):
    return (functional.all_reduce(torch.ones(2) * loop.rank, "sum", dist.group.WORLD) + 1).tolist()


def _coalesced(loop):
    with dist._coalescing_manager():
        for tensor in (tensors := [torch.ones(2), torch.ones(3)]):
            dist.all_reduce(tensor)
    return [tensor.tolist() for tensor in tensors]


def _second_model(loop):
    loop.critic(loop.batch[0]).square().mean().backward()
    loop.critic_optimizer.step()
    loop.critic_optimizer.zero_grad()


def _evaluate(loop):
    with torch.no_grad():
        return loop.model(loop.batch[0]).sum().item()


def _under_modes(loop):
    with FlopCounterMode(display=False) as counter, CommDebugMode() as seen:
        loop.critic(loop.batch[0]).sum().backward()
        dist.all_reduce(torch.ones(1))
    with torch.inference_mode(), torch.autocast("cpu"):
        return counter.get_total_flops(), seen.get_total_counts(), _functional(loop)


def _backward_twice(loop):
    (loss := (torch.ones(1, requires_grad=True) * 2).exp().sum()).backward()
    loss.backward()


HABITS = [
    _copy, _pickle, _work, _sub_group, _objects, _ring, _functional, _coalesced, _second_model, _evaluate,
    _under_modes, _backward_twice,
    lambda loop: dist.barrier(loop.model.process_group),
    lambda loop: dist.monitored_barrier(),
    lambda loop: loop.model.process_group.allreduce(torch.ones(1)).wait(),
    lambda loop: dist.all_reduce(torch.ones(1, dtype=torch.int64), dist.ReduceOp.AVG),
    lambda loop: dist.all_gather([torch.ones(2)] * loop.size, torch.ones(3)),
    lambda loop: functional.all_to_all_single(torch.ones(4), [1] * 7, None, dist.group.WORLD),
    lambda loop: loop.optimizer.step(lambda: 1 / 0),
]  # fmt: skip
HOOKS = [None, None, default_hooks.allreduce_hook, default_hooks.fp16_compress_hook]


class _Loop:
    def __init__(self, rank, chance):
        torch.manual_seed(0)
        self.rank, self.size, self.pair = rank, dist.get_world_size(), dist.new_group([1, 2])
        options = {
            "bucket_cap_mb": chance.choice([None, 0.001]),
            "find_unused_parameters": chance.random() < 0.3,
            "gradient_as_bucket_view": chance.random() < 0.3,
        }
        self.model = DistributedDataParallel(models.with_batch_norm().model(), **options)
        if hook := chance.choice(HOOKS):
            self.model.register_comm_hook(None, hook)
        self.critic = DistributedDataParallel(models.layers(1))
        self.optimizer, self.critic_optimizer = (
            torch.optim.Adam(own.parameters()) for own in (self.model, self.critic)
        )

    def train(self, step, accumulate):
        for micro in range(accumulate):
            self.batch = models.regression_batch(self.rank, step * accumulate + micro)
            with self.model.no_sync() if micro < accumulate - 1 else contextlib.nullcontext():
                (loss := models.mse(self.model, self.batch)).backward()
        return loss.item()


def random_loop(seed, folder):
    """A function for `lab.call` on three ranks. With no folder, nothing is recorded."""

    def run(rank, device):
        chance, seen = random.Random(seed), []
        loop, accumulate, trace_every = _Loop(rank, chance), chance.choice([1, 1, 2]), chance.choice([None, 1, 3])
        recording = dplab.record(loop.model, loop.optimizer, folder, trace_every=trace_every)
        with warnings.catch_warnings(record=True) as warned, recording if folder else contextlib.nullcontext():
            warnings.simplefilter("always")
            for step in range(22):
                seen.append(loop.train(step, accumulate))
                for habit in chance.sample(HABITS, 1):
                    try:
                        seen.append(habit(loop))
                    except Exception as error:
                        seen.append((type(error), str(error).splitlines()[0]))
                loop.optimizer.step()
                loop.optimizer.zero_grad()
            if accumulate == 1:
                with loop.model.join():
                    for step in range(2 + rank):
                        seen.append(loop.train(step, 1))
                        loop.optimizer.step()
        if rank:
            dist.destroy_process_group(loop.pair)
        weights = [own.module.state_dict() for own in (loop.model, loop.critic)]
        return [*seen, sorted({str(own.message) for own in warned}), torch.rand(1).item()], weights

    return run
