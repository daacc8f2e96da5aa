"""Cheap evidence of whether two batches, or two replicas, are the same."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Sample = bytes | Tensor

_KNOWN_TO_NUMPY = {torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool}
_BATCH_TENSORS = 2
_BATCH_ELEMENTS = 251
_WEIGHT_TENSORS = 128
_WEIGHT_ELEMENTS = 8


def tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, tuple | list | Mapping):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(item)


def leading_size(batch: Any) -> int:
    """The first dimension of the first tensor; 0 if there is none."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 0)


def sample_batch(batch: Any) -> list[Sample]:
    """From a GPU, valid once the step has ended there."""
    samples: list[Sample] = []
    for tensor in itertools.islice(tensors_in(batch), _BATCH_TENSORS):
        # An odd stride, so that the samples do not all fall on the same pixel or position.
        stride = tensor.numel() // _BATCH_ELEMENTS | 1
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
            continue
        if (
            tensor.is_cpu and type(tensor) is Tensor and tensor.dtype in _KNOWN_TO_NUMPY
        ):  # a tenth of the cost of torch's operators
            samples.append(tensor.numpy(force=True).flat[::stride].tobytes())
        else:
            samples.append(tensor.detach().reshape(-1)[::stride].to("cpu", non_blocking=True, copy=True))
    return samples


def sample_weights(parameters: Sequence[Tensor]) -> list[Sample]:
    chosen = parameters[:: len(parameters) // _WEIGHT_TENSORS + 1]
    firsts = [tensor.detach().as_strided((min(tensor.numel(), _WEIGHT_ELEMENTS),), (1,)) for tensor in chosen]
    return [torch.cat(firsts).to("cpu", non_blocking=True)]


def checksum(samples: Sequence[Sample]) -> int:
    """0 where nothing was sampled."""
    value = 0
    for sample in samples:
        data = sample if isinstance(sample, bytes) else sample.contiguous().view(torch.uint8).numpy().tobytes()
        value = zlib.crc32(data, value)
    return value
