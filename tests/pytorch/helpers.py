import torch

from corpus.pytorch.case import Input, Node, Program, Ref, TorchCase
from corpus.pytorch.inputs import listed

X, Y, Z, W = map(Ref, range(4))


def case_of(nodes, outputs, *tensors, settings=()):
    """The inputs are X, Y and so on."""
    inputs = tuple(Input(Ref(at), tensor.requires_grad) for at, tensor in enumerate(tensors))
    return TorchCase(Program(inputs, tuple(nodes), tuple(outputs)), (tuple(map(listed, tensors)),), settings)


def doubled(**keywords):
    return case_of([Node("mul", (X, 2), results=Y)], [Y], torch.arange(4.0), **keywords)
