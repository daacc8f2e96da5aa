"""Equal layers: the plainest picture of buckets."""

from torch import nn

from dplab.config.workload import Workload
from dplab.workloads import synthetic

_LAYERS = 12
_CLASSES = 10


def create(name: str, gpu: bool) -> Workload:
    width, batch = (2048, 4096) if gpu else (512, 192)

    def model() -> nn.Module:
        hidden = [nn.Linear(width, width) for _ in range(_LAYERS)]
        for layer in hidden:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        return nn.Sequential(*(m for layer in hidden for m in (layer, nn.ReLU())), nn.Linear(width, _CLASSES))

    data = synthetic.classification((batch, width), _CLASSES, gpu)
    return Workload(model, data, synthetic.cross_entropy, synthetic.adamw, name=name)
