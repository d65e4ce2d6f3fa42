import torch

import fuser
import oracles
from fuser import FusionDefinition
from fuser.runtime.devices import processor_for


def define(body, *examples, static=True):
    """A definition whose inputs are laid out like `examples`, and whose outputs are what `body(ops, *inputs)` gives."""
    with FusionDefinition() as fd:
        made = body(fd.ops, *(fd.from_pytorch(example, static_sizes=static) for example in examples))
        for output in made if isinstance(made, tuple | list) else [made]:
            fd.add_output(output)
    return fd


def run_checked(fd, inputs, **keywords):
    """The outputs, once the oracle has accepted them."""
    expectation = oracles.expect(fd.program, inputs)
    outputs = fd.execute(inputs, **keywords)
    fuser.synchronize()
    verdict = expectation.judge(outputs, inputs)
    assert verdict.ok, str(verdict)
    return outputs


def assert_takes(feature, fd, inputs, options=None):
    """That is what an H100 does, for which the emulator plans too. Other cards may take other paths."""
    features = fd.explain(inputs, options=options).features
    profile = processor_for(inputs[0].device).profile
    assert feature in features or (profile.max_cluster, profile.multiprocessors) != (8, 132), features


def whole_numbers(*shape, device="cpu", dtype=torch.float32, low=-8, high=9):
    """Values whose sums are exact, so that one wrong element shows."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(low, high, shape, generator=generator).to(device, dtype)
