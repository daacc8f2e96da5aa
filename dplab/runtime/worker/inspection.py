"""What the tuner needs to know of a rank's job."""

import zlib

import torch

from dplab.timeline.observations import Inspection
from dplab.training import optimizers
from dplab.training.blocks import structure_of
from dplab.training.job import Job

_ELEMENTS_SAMPLED = 2**14  # of each tensor


def inspect_job(job: Job) -> Inspection:
    optimizer = job.optimizer or job.new_optimizer(job.module.parameters())
    buffers = [own.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8) for own in job.module.buffers()]
    held = [
        own for own in job.module.state_dict().values() if isinstance(own, torch.Tensor) and own.is_floating_point()
    ]
    # An odd stride, so that the samples do not all fall in one column.
    samples = [own.to_dense().flatten()[:: own.numel() // _ELEMENTS_SAMPLED | 1].cpu().double() for own in held]
    lacks_bf16 = job.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return Inspection(
        optimizer=type(optimizer).__name__,
        can_fuse=optimizers.can_fuse(optimizer),
        can_resize_batches=job.batches.can_resize,
        half="fp16" if lacks_bf16 else "bf16",
        buffers=zlib.crc32(torch.cat(buffers).numpy().tobytes()) if buffers else None,
        weights=torch.cat(samples).nan_to_num().numpy(),
        structure=structure_of(job.module, job.settings.blocks),
    )
