"""Our MLP in PyTorch, trained as the appendix of Kum et al. does, and as a tuned loop. Imports no fedids."""

from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network(widths):
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def recipe(model, inputs, classes, batch_size, epochs):
    loader = DataLoader(TensorDataset(inputs, classes), batch_size, shuffle=True)
    _descend(model, torch.optim.Adam(model.parameters(), 0.001), (b for _ in range(epochs) for b in loader))


def tuned(model, inputs, classes, batch_size, epochs):
    """No DataLoader: one shuffle an epoch, slices as batches, and fused Adam."""

    def batches():
        for _ in range(epochs):
            order = torch.randperm(len(inputs))
            yield from zip(inputs[order].split(batch_size), classes[order].split(batch_size), strict=True)

    _descend(model, torch.optim.Adam(model.parameters(), 0.001, fused=True), batches())


def _descend(model, optimiser, batches):
    for inputs, classes in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), classes).backward()
        optimiser.step()
