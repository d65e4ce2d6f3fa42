"""Joins a Ray cluster, or starts a private one, and sends it the code that it needs."""

import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from corpus.spelling import NVFUSER_MODULES
from fuzz.errors import UnavailableError, UsageError
from fuzz.workers.guardian import kill_all

LOCAL = "local"
_PACKAGES = ("fuser", "oracles", "corpus", "fuzz")
_CONNECT_SECONDS = 10
_OBJECT_STORE_BYTES = 2**27  # cases are small, and Ray's default is a third of memory
# Without the first, Ray listens on every interface, and finds its own address by way of a public DNS server's.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# The fork server must outlive its actor by a moment, to remove the workers and their temporary folders.
_ACTOR_ENVIRONMENT = {"RAY_kill_child_processes_on_worker_exit": "false"}


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise UnavailableError("--ray needs Ray: install fusefuzz's extra `ray`, as in pip install '.[ray]'") from None
    return ray


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that start in this block listen on loopback alone, and call no other host."""
    with patch.dict(os.environ, _LOOPBACK_ONLY):
        import_ray()
        # Even with the dashboard and usage statistics off, the API server asks cloud metadata services where it runs.
        # Ray has no switch for that, and nothing here needs the server.
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            patch("ray._private.node.Node.start_api_server"),
        ):
            yield


@contextmanager
def connected(address: str, target: str) -> Iterator[None]:
    host, port = _parsed(address)
    with ExitStack() as stack:
        if address == LOCAL or host in ("127.0.0.1", "localhost", "::1"):
            stack.enter_context(on_loopback())
        if address == LOCAL:  # or Ray would leave a token in the home folder
            stack.enter_context(patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)))
        ray = import_ray()
        if host and port:
            _check_reachable(host, port)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)))
        private = {
            "include_dashboard": False,
            "resources": {"TPU": 0},  # detecting them asks a metadata service too
            "object_store_memory": _OBJECT_STORE_BYTES,
            "_temp_dir": str(scratch),
        }
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints the cluster's errors, and stdout is for results
        stack.callback(ray.shutdown)
        # Not as a `working_dir`, which a second node on a machine unpacks again under the first one's feet.
        modules = _stage(scratch / "code", target)
        try:
            with (
                chdir(scratch),  # Ray adds this folder to the nodes' import paths, where it could hide what is sent
                patch("ray._private.utils.set_sigterm_handler"),  # Ray's would exit with no summary
                # A signal to our process group would end Ray first, and shutting down would wait for it in vain.
                patch("ray._private.services.ConsolePopen", partial(subprocess.Popen, process_group=0)),
                _undone_on_failure(),
            ):
                ray.init(
                    address,
                    runtime_env={"py_modules": modules, "env_vars": _ACTOR_ENVIRONMENT},
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    **(private if address == LOCAL else {}),
                )
        except Exception as error:
            raise UnavailableError(f"--ray {address}: cannot use Ray: {error}") from None
        if threading.current_thread() is threading.main_thread():
            # Unknown to Python, Ray's C++ has put in a handler of its own, which reports a crash and may abort.
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        yield


@contextmanager
def _undone_on_failure() -> Iterator[None]:
    """Ray does not stop the processes of a node that it has only half started."""
    earlier = set(psutil.Process().children(recursive=True))
    try:
        yield
    except BaseException:
        kill_all(set(psutil.Process().children(recursive=True)) - earlier)
        raise


def _parsed(address: str) -> tuple[str | None, int | None]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname:  # as from an unset shell variable; Ray would guess what was meant
            raise ValueError("no host")
        return parts.hostname, parts.port
    except ValueError as error:
        raise UsageError(f"--ray: expected HOST:PORT, auto or local, got {address!r} ({error})") from None


def _check_reachable(host: str, port: int) -> None:
    """Ray would try for many minutes."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UnavailableError(f"--ray: no cluster answers at {host}:{port}: {error.strerror or error}") from None


def _stage(folder: Path, target: str) -> list[str]:
    """Copies fusefuzz into `folder`, so that every node runs this release; and the target, unless it is installed."""
    folder.mkdir()
    specs = {name: find_spec(name) for name in _PACKAGES}
    uninstalled = [path for path in (*sys.path, os.getcwd()) if not _is_installed(Path(path))]
    name, dot, _ = target.partition(".")
    found = PathFinder.find_spec(name, uninstalled)
    # Any folder passes for a package, and nvFuser is built for its machine.
    if found and (found.origin or dot) and name not in NVFUSER_MODULES:
        specs.setdefault(name, found)
    for name, spec in specs.items():
        if spec and spec.submodule_search_locations:
            for location in spec.submodule_search_locations:
                shutil.copytree(
                    location, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"), dirs_exist_ok=True
                )
        elif spec and spec.origin:
            shutil.copy(spec.origin, folder)
    return sorted(map(str, folder.iterdir()))


def _is_installed(path: Path) -> bool:
    return path.name in ("site-packages", "dist-packages") or path == Path(os.__file__).parent
