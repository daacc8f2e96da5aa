"""Stock DDP with nothing of dplab's around it, to run on a lab's ranks through `lab.call`."""

import time
from functools import partial

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel


def trainer(workload, rank, device, **options):
    """The wrapped model, a function that takes one step, and the optimizer."""
    torch.manual_seed(0)
    model = DistributedDataParallel(workload.model().to(device), **options)
    optimizer = (workload.optimizer or torch.optim.AdamW)(list(model.parameters()))
    indices = iter(range(10**9))

    def step():
        batch = workload.data(rank, next(indices))
        batch = [part.pin_memory().to(device, non_blocking=True) for part in batch] if device.type == "cuda" else batch
        workload.loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step, optimizer


def layout(workload, rank, device, **options):
    """The names in each bucket, as a communication hook sees them."""
    model, step, _ = trainer(workload, rank, device, **options)
    names = {id(parameter): name for name, parameter in model.module.named_parameters()}
    seen = []

    def hook(state, bucket):
        seen.append([names[id(parameter)] for parameter in bucket.parameters()])
        return allreduce_hook(None, bucket)

    model.register_comm_hook(None, hook)
    for _ in range(4):
        seen.clear()
        step()
    return seen


def weights(workload, rank, device, steps, **options):
    model, step, _ = trainer(workload, rank, device, **options)
    for _ in range(steps):
        step()
    return {name: tensor.cpu() for name, tensor in model.module.state_dict().items()}


def profiled_collectives(workload, rank, device, **options):
    """(kind, bytes) of each collective in a steady step, according to torch.profiler."""
    _, step, _ = trainer(workload, rank, device, **options)
    for _ in range(3):
        step()
    return _profiled(step)


def _profiled(step):
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
        time.sleep(0.1)  # gloo's thread closes its record after it has woken us
    return gloo_events(profile)


def gloo_events(profile):
    sizes = {"float": 4, "double": 8, "int": 4, "long int": 8, "c10::BFloat16": 2, "c10::Half": 2}
    sizes["unsigned char"] = 1

    def nbytes(event):
        return torch.Size(event.shapes()[0]).numel() * sizes[event.dtypes()[0]] if event.shapes() else 0

    events = [event for event in profile.profiler.kineto_results.events() if event.name().startswith("gloo:")]
    return sorted((event.name().removeprefix("gloo:"), nbytes(event)) for event in events)


def trained_by(code, workload, rank, device):
    """The weights after four steps under the `wrap` that `code` defines, and the last step's collectives."""
    exec(code, names := {})
    torch.manual_seed(0)
    model = names["wrap"](module := workload.model())
    optimizer = workload.optimizer(model.parameters())

    def step(index):
        workload.loss(model, workload.data(rank, index)).backward()
        optimizer.step()
        optimizer.zero_grad()

    for index in range(3):
        step(index)
    sent = _profiled(partial(step, 3))
    return {name: getattr(own, "full_tensor", own.clone)() for name, own in module.state_dict().items()}, sent
