"""1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI), as scikit-learn ships them."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from dplab.config.workload import Workload
from dplab.workloads import synthetic

_TRAINING_SAMPLES = 1024  # a power of two, so that every batch is full


def network(norm: bool = False) -> nn.Module:
    def layer(inputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, 128), nn.BatchNorm1d(128) if norm else nn.Identity(), nn.ReLU()]

    return nn.Sequential(*layer(64), *layer(128), nn.Linear(128, 10))


def accuracy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).double().mean()}


def create(name: str, gpu: bool) -> Workload:
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    inputs = ((pixels - pixels.mean()) / pixels.std()).float()
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train, test = (TensorDataset(inputs[own], labels[own]) for own in shuffled.tensor_split([_TRAINING_SAMPLES]))
    return Workload(
        model=network,
        data=train,
        loss=synthetic.cross_entropy,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.005, momentum=0.9),
        batch_size=8,
        test_data=test,
        metrics=accuracy,
        name=name,
    )
