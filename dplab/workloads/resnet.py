"""ResNet-18 and -50 (He et al. 2015), with the usual ImageNet parameter shapes."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from dplab.config.workload import Workload
from dplab.workloads import synthetic

_CLASSES = 1000
_BLOCKS_PER_STAGE = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs)))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.path = nn.ModuleList(_conv_norm(*shape) for shape in shapes)
        reshapes = stride > 1 or inputs != self.outputs
        self.shortcut = _conv_norm(inputs, self.outputs, 1, stride) if reshapes else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.path[0](inputs)
        for layer in self.path[1:]:
            hidden = layer(hidden.relu_())
        return torch.relu(hidden + self.shortcut(inputs))


class ResNet(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.stem = _conv_norm(3, 64, 7, 2)
        self.blocks = nn.Sequential()
        channels = 64
        for stage, count in enumerate(_BLOCKS_PER_STAGE[name]):
            for index in range(count):
                block = Block(channels, 64 << stage, 2 if stage and not index else 1, name == "resnet50")
                self.blocks.append(block)
                channels = block.outputs
        self.head = nn.Linear(channels, _CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        hidden = nn.functional.max_pool2d(self.stem(images).relu_(), 3, 2, 1)
        logits: Tensor = self.head(self.blocks(hidden).mean((2, 3)))
        return logits


def create(name: str, gpu: bool) -> Workload:
    shape = (32, 3, 224, 224) if gpu else (8, 3, 64, 64)
    return Workload(
        model=lambda: ResNet(name),
        data=synthetic.classification(shape, _CLASSES, gpu),
        loss=synthetic.cross_entropy,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9, fused=True),
        name=name,
    )
