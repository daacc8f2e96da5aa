"""A plain loop."""

import contextlib
import gc
import os
import random
import time
from functools import partial

import own_clock
import standins
import torch
import torch.distributed as dist
from standins import BATCH, STEPS, WIDTH, Busy, LargeState, Samples, has, layers, upload_metrics
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def wrap(module):
    if has("fsdp"):
        for block in module:
            fully_shard(block)
        return fully_shard(module)
    torch._dynamo.config.optimize_ddp = not has("wide")
    compiled = partial(torch.compile, backend="aot_eager", dynamic=False)
    if has("compile") and (has("alone") or has("compile_inside")):
        module = compiled(module)
    elif has("compile"):
        module = torch.nn.Sequential(*map(compiled, module))
    if has("alone"):
        return module
    cap = 100 if has("one_bucket") or not has("wide") else 0.2
    return DistributedDataParallel(module, bucket_cap_mb=cap, forward_sync_buffers=has("sent_mask"))


def main(rank, ranks):
    if not has("alone"):
        dist.init_process_group("gloo", rank=rank, world_size=ranks)
    module, teacher = layers(depth=8 if has("wide") else 4), layers(ms=20).requires_grad_(False)
    if has("masked"):
        module.register_buffer("mask", torch.ones(2**18))
    module[0].requires_grad_(not has("unfreeze"))
    model, accumulate = wrap(module), 3 if has("accumulate") else 1
    if has("zero"):
        optimizer = ZeroRedundancyOptimizer(module.parameters(), torch.optim.SGD, lr=0.01)
    else:
        optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    steps = 120 if has("long") else STEPS // accumulate
    data = Samples(ranks * BATCH * 12)
    sampler = None if has("no_sampler") else DistributedSampler(data, ranks, rank, shuffle=not has("in_order"))
    loader = DataLoader(data, BATCH, sampler=sampler)
    held_out = DataLoader(Samples(BATCH * (14 if has("long_evaluation") else 1), training=False), BATCH)

    def batches():
        for epoch in range(100):
            if sampler and not has("no_set_epoch"):
                sampler.set_epoch(epoch)
            yield from loader

    def by_hand():
        for index in range(1000):
            time.sleep(0.15 * has("slow_generator"))
            yield torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(index * ranks + rank))

    source, lengths = by_hand() if has("teacher") else batches(), random.Random(0)
    with own_clock.training():
        for step in range(steps):
            slow = (has("slow_gpu") and rank >= ranks // 2) or (has("slow_at_first") and rank == 0 and step < 40)
            Busy.slowdown = 1.6 if slow else 1.0
            if has("lengths"):
                pair = lengths.sample([0.4, 1.6], 2)
                Busy.slowdown = pair[rank] if has("mixed_lengths") else 1.0
            if step == 5:
                module[0].requires_grad_(True)
            with standins.around_step(module):
                for micro in range(accumulate):
                    batch = next(source)
                    if has("new_shapes") and step % 6 == 5:
                        batch = batch[: 2 + step // 6]
                    with torch.no_grad():
                        target = teacher(batch) if has("teacher") else batch.flip(1)
                    quiet = micro < accumulate - 1 and not has("sync_each")
                    with model.no_sync() if quiet else contextlib.nullcontext():
                        loss = (model(batch) - target).square().mean()
                        if has("gather_features"):
                            dist.all_gather_single(torch.empty(ranks * 2**18), torch.ones(2**18))
                        (loss * (torch.nan if has("nan") and step >= 20 else 1)).backward()
                torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if has("collect"):
                gc.collect()
            if has("hiccup") and step == 20 and rank == 1:
                time.sleep(2)
            if has("upload"):
                upload_metrics()
            if step % 9 == 8 and has("epochs"):
                if rank == 0:
                    torch.save([module.state_dict(), LargeState() if has("large_checkpoint") else None], "last.pt")
                model.eval()
                with torch.no_grad():
                    dist.all_reduce(sum(model(batch).mean() for batch in held_out))
                model.train()
    own_clock.report(rank, steps, module)
    if not has("alone"):
        dist.barrier()
        time.sleep(0.1)  # torch deadlocks if DDP frees the group while gloo's thread still frees the barrier
        dist.destroy_process_group()


if __name__ == "__main__":
    if has("spawn"):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        torch.multiprocessing.spawn(main, (2,), nprocs=2)
    else:
        main(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
