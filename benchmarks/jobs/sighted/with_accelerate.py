"""A loop under Accelerate."""

import contextlib
import time

import own_clock
import standins
import torch
from accelerate import Accelerator
from standins import BATCH, STEPS, Samples, has, layers, upload_metrics
from torch.utils.data import DataLoader


def open_files(_):
    time.sleep(0.4)


accumulate = 3 if has("accumulate") else 1
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=1 if has("by_hand") else accumulate)
module = layers(depth=8 if has("wide") else 4)
workers = {
    "num_workers": 1,
    "multiprocessing_context": "fork",
    "worker_init_fn": open_files,
    "persistent_workers": not has("restart"),
}
loader = DataLoader(Samples(2 * BATCH * 9), BATCH, **workers if has("workers") else {})
model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), lr=0.01))
loader = loader if has("unprepared") else accelerator.prepare(loader)
batches = (batch for _ in range(100) for batch in loader)
with own_clock.training():
    for step in range(STEPS // accumulate):
        with standins.around_step(module):
            for micro in range(accumulate):
                batch = next(batches)
                with contextlib.nullcontext() if has("by_hand") else accelerator.accumulate(model):
                    accelerator.backward(loss := (model(batch) - batch.flip(1)).square().mean())
                    if micro == accumulate - 1 or not has("by_hand"):
                        optimizer.step()
                        optimizer.zero_grad()
        if has("upload"):
            upload_metrics()
        if step % 10 == 9:
            accelerator.print(accelerator.gather(loss.detach()).mean().item())
own_clock.report(accelerator.process_index, STEPS // accumulate, module)
accelerator.wait_for_everyone()
accelerator.end_training()
