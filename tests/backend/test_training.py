"""Many steps of training and of decoding, against eager. The emulator takes only the first few."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional

from fuser.backend import Backend
from tests.backend.models import llama


class Residual(nn.Sequential):
    def __init__(self, width):
        halves = [(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)) for _ in range(2)]
        super().__init__(*halves[0], nn.ReLU(), *halves[1])

    def forward(self, x):
        return (x + super().forward(x)).relu()


class ResNet(nn.Sequential):
    def __init__(self):
        stem = (nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        super().__init__(*stem, Residual(8), Residual(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))

    def forward(self, images):
        return functional.cross_entropy(super().forward(images), images.mean((2, 3)).argmax(1))


def counting():
    return (torch.randint(96, (8, 1)) + torch.arange(16)) % 96


TASKS = {"language": (lambda: llama()[0], counting), "images": (ResNet, lambda: torch.randn(32, 3, 12, 12))}


def losses(model, batches, wrap):
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, capturable=batches[0].is_cuda)
    run, update, found = wrap(model), wrap(optimizer.step), []
    for batch in batches:
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = run(batch)
        found.append(loss.item())
        loss.backward()
        update()
    return torch.tensor(found)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("task", TASKS)
def test_the_loss_follows_eagers(device, task, mode, monkeypatch):
    if device == "cpu" and (task, mode) != ("images", "default"):
        pytest.skip("one is enough for the emulator")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    make, draw = TASKS[task]
    model, batches = make().to(device), [draw().to(device) for _ in range(200 if device == "cuda" else 3)]
    expected = losses(deepcopy(model), batches, lambda function: function)
    found = losses(model, batches, lambda function: torch.compile(function, backend=Backend(), mode=mode))
    distance = (found / expected - 1).abs()
    print(f"{task}, {mode}: from {expected[0]:.3f} to {expected[-1]:.3f}, within {distance.max():.1e} of eager's")
    # A ReLU that tips the other way sends the two runs slowly apart.
    assert distance[:10].max() < 1e-3 and distance.mean() < 0.02
    assert device == "cpu" or found[-20:].mean() < 0.8 * found[:5].mean()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@torch.no_grad()
def test_greedy_decoding_gives_eagers_tokens(device, mode):
    transformers = pytest.importorskip("transformers")
    config = deepcopy(llama()[0].model.config)
    config.use_cache, config.initializer_range = True, 0.3
    model, prompt = transformers.LlamaForCausalLM(config).to(device).eval(), torch.randint(96, (2, 4), device=device)

    def decoded(run):
        cache = transformers.StaticCache(config=config, max_cache_len=64)
        tokens = [model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)]
        for _ in range(50 if device == "cuda" else 3):
            tokens.append(run(tokens[-1], past_key_values=cache).logits.argmax(-1))
        return torch.cat(tokens, 1)

    found = decoded(torch.compile(model, backend=Backend(), mode=mode))
    assert torch.equal(found, decoded(model)) and len(found.unique()) > 2
