"""Sees each graph on its way to whatever backend a script names, with that backend's settings."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from corpus.capture.saving import Captured, save_graph
from corpus.targets import COMPILE, INDUCTOR, plain_target


@contextmanager
def watching(script: Path, out: Path, on_graph: Callable[[Captured], None]) -> Iterator[None]:
    """A graph is saved before the backend gets it, so it is kept even if the backend ends the process."""

    def watched(wrapper_class: type[Any]) -> Any:
        compile_graph = wrapper_class.__call__

        def call(wrapper: Any, graph: torch.fx.GraphModule, examples: list[Any], **keywords: Any) -> Any:
            notes: list[str] = []
            target, settings = _target(wrapper, script, notes), _settings(wrapper)
            on_graph(save_graph(graph, examples, out, script.name, target, settings, remarks=notes))
            return compile_graph(wrapper, graph, examples, **keywords)

        return patch.object(wrapper_class, "__call__", call)

    with watched(torch._TorchCompileInductorWrapper), watched(torch._TorchCompileWrapper):
        yield


def _target(wrapper: Any, script: Path, notes: list[str]) -> str:
    """By a name that another process can find too."""
    if isinstance(wrapper, torch._TorchCompileInductorWrapper):
        return INDUCTOR
    backend, name = wrapper.compiler_fn, wrapper.compiler_name
    home = getattr(getattr(backend, "func", backend), "__module__", None) or ""
    is_installed = home.startswith("torch.") or name in entry_points(group="torch_dynamo_backends").names
    if is_installed and name in torch.compiler.list_backends(exclude_tags=()):
        return plain_target(COMPILE + name)
    holders = [
        (module, attribute)
        for module, loaded in list(sys.modules.items())
        for attribute, held in list(getattr(loaded, "__dict__", {}).items())
        if held is backend and module != "__mp_main__" and (module != "__main__" or script.stem.isidentifier())
    ]
    if not holders:
        notes.append(
            f"the backend {name:.80} is in no module that can be imported, so the target is inductor; use --target"
        )
        return INDUCTOR
    module, attribute = min(holders, key=lambda holder: (holder[0] == "__main__", holder[0] != home))
    if module == "__main__" or PathFinder.find_spec(module.partition(".")[0], [str(script.resolve().parent)]):
        notes.append(f"run this entry in the folder of {script.name}, where its backend is")
    if module == "__main__":
        module = script.stem
        notes.append(f"the backend is defined in {script.name}, which running this entry imports")
    return f"{COMPILE}{module}:{attribute}"


def _settings(wrapper: Any) -> dict[str, object]:
    settings: dict[str, object] = {"dynamic": True} if wrapper.dynamic else {}
    if not isinstance(wrapper, torch._TorchCompileInductorWrapper):
        given = dict(wrapper.kwargs)
        return {**settings, **given.pop("options", {}), **given}
    from torch._inductor import config

    threads = {"threads": torch.get_num_threads()} if torch.get_num_threads() > 1 else {}
    state: Any = config
    touched = state._get_dict(skip_default=True)
    changed = {key: value for key, value in touched.items() if value != state._config[key].default}
    return {**settings, **threads, **changed, **wrapper.config}
