"""Three small models, one after each kind of bug report. Each function gives a model of a loss, and its inputs."""

import pytest
import torch
from torch import nn
from torch.nn import functional


class LanguageModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens).loss


def llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return LanguageModel(transformers.LlamaForCausalLM(config)), [torch.randint(96, (2, 8))]


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(2, 16)
        )

    def forward(self, images, target):
        return functional.mse_loss(images + self.layers(images), target)


def group_norm_block():
    return ResidualBlock(), [torch.randn(2, 16, 6, 5), torch.randn(2, 16, 6, 5)]


class ScaledMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 10)

    def forward(self, x, labels):
        hidden = functional.gelu(self.up(x), approximate="tanh")
        scale = (448 / hidden.abs().amax().double().clamp(min=1e-12)).float()
        scaled = (hidden * scale).clamp(-500, 500)
        return functional.cross_entropy(self.down(scaled) / scale, labels, ignore_index=3)


def scaled_mlp():
    return ScaledMlp(), [torch.randn(12, 16), torch.arange(12) % 10]
