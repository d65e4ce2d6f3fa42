"""Keeps a definition's first plan in the disk cache, so that a second process need not plan a model's regions again."""

import pickle
from collections.abc import Callable, Hashable

import torch

from fuser.lower.sizes import History
from fuser.plan import Plan
from fuser.runtime.disk_cache import cached, own_source


def kept_plan(call: Hashable, history: History, make: Callable[[], Plan]) -> Plan:
    """`call` is all that `make` goes by, and its `repr` says so. `make` also fills the empty `history`."""
    plan: Plan | None = None

    def build() -> bytes:
        nonlocal plan
        plan = make()
        # Other steps than kernels hold functions of torch's. An empty file says that the plan cannot be kept.
        return pickle.dumps((plan, history)) if len(plan.steps) == len(plan.kernels) else b""

    stored = cached(("plan", own_source(), torch.__version__, repr(call)), build)
    if plan is None and stored:
        plan, sizes = pickle.loads(stored)
        history.update(sizes)
    return plan or make()
