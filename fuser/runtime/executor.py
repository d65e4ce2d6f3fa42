import torch

Device = torch.device | str | int | None


class Executor:
    def __init__(self, program):
        self.program = program


def synchronize(): ...
