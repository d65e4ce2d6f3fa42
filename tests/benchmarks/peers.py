"""The compilers that the kernel benchmark compares. Each turns a program into a function of a list of inputs."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch

import fuser
from corpus.case import Case, TensorRecipe, Values
from corpus.export import helpers
from corpus.export.torch_code import torch_function
from corpus.spelling import spelled_for
from fuser.ir.dtypes import FROM_TORCH
from fuser.ir.script import define


def _fuser(program, inputs):
    return fuser.FusionDefinition.from_program(program).execute


def _nvfuser_name():
    return next(filter(find_spec, ("nvfuser_direct", "nvfuser")), None)


def _nvfuser(program, inputs):
    module = import_module(_nvfuser_name())
    with module.FusionDefinition() as fd:
        define(spelled_for(module.__name__, program), fd, module.DataType)
    return fd.execute


def _torch_function(program, inputs):
    call = tuple(
        TensorRecipe(
            dtype=FROM_TORCH[x.dtype], shape=tuple(x.shape), strides=x.stride(), values=Values(kind="constant")
        )
        for x in inputs
    )
    names = {**vars(helpers), "device": inputs[0].device}
    exec(torch_function(Case(program, (call,)), "model"), names)
    return names["model"]


def _eager(program, inputs):
    function = _torch_function(program, inputs)
    return lambda given: function(*given)


def _inductor(program, inputs, mode=None):
    compiled = torch.compile(_torch_function(program, inputs), fullgraph=True, dynamic=False, mode=mode)
    return lambda given: compiled(*given)


PEERS = {
    "fuser": _fuser,
    "nvfuser": _nvfuser,
    "inductor": _inductor,
    "tuned": partial(_inductor, mode="max-autotune-no-cudagraphs"),
    "eager": _eager,
}
SKIP_ROUNDING = {"inductor", "tuned"}


def is_installed(peer):
    return bool(
        {"nvfuser": _nvfuser_name(), "inductor": find_spec("triton"), "tuned": find_spec("triton")}.get(peer, 1)
    )
