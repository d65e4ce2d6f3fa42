import os
import time
from pathlib import Path

import psutil

from corpus.case import Case, TensorRecipe, Values
from fuser import DataType, FusionDefinition

FAULTY = "tests.campaign.faulty"
SAMPLES = Path(__file__).parent / "samples"
ROOT = Path(__file__).parents[2]
SMALL = ["--device", "cpu", "--max-ops", "8", "--max-elements", "256", "--ops", "neg,abs,add,pad,slice,sum"]


def chain(*ops, size=4):
    """A case that applies unary `ops` in turn to one vector."""
    with FusionDefinition() as fd:
        value = fd.define_tensor(shape=[-1], contiguity=[True], dtype=DataType.Float)
        for op in ops:
            value = getattr(fd.ops, op)(value)
        fd.add_output(value)
    recipe = TensorRecipe(dtype=DataType.Float, shape=(size,), strides=(1,), values=Values(kind="integers", high=9))
    return Case(fd.program, ((recipe,),))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def nothing_is_left(calls):
    return all(is_gone(pid) and not os.path.exists(folder) for pid, folder, _ in calls)
