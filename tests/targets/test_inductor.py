"""How the Inductor target fits itself to its machine."""

import os
import tempfile

import pytest
import torch

from fuser import DataType
from fuzz.grammar import Limits
from fuzz.targets import folders
from tests.targets.helpers import case_of


@pytest.fixture
def on_gpu(monkeypatch, tmp_path):
    """Makes the target for a GPU of some compute capability, without compiling anything."""
    from fuzz.targets import inductor  # takes seconds

    def make(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        return inductor.InductorTarget("cuda")

    monkeypatch.setattr(inductor, "warm_up", lambda *_: None)
    monkeypatch.setattr(inductor, "shared_folder", lambda: tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))  # to put it back
    return make


@pytest.mark.parametrize(
    ("capability", "lacking"), [((7, 5), {"BFloat16", "Float8_e4m3fn"}), ((8, 6), {"Float8_e4m3fn"}), ((8, 9), set())]
)
def test_an_older_gpu_gets_only_the_dtypes_that_it_has(on_gpu, capability, lacking):
    target = on_gpu(capability)
    for dtype in (DataType.Half, DataType.BFloat16, DataType.Float8_e4m3fn, DataType.Float8_e5m2):
        cast = case_of(lambda ops, x, dtype=dtype: ops.cast(x, dtype))
        assert target.unsupported(cast) == (dtype.name if dtype.name in lacking else None)
        assert (dtype in target.narrow(Limits()).dtypes) == (dtype.name not in lacking)


def test_exact_division_is_turned_on_however_torch_spells_it(on_gpu):
    def division_options():
        options = torch._inductor.config.get_config_copy().items()
        return {value for name, value in options if "divis" in name and "rounding" in name}

    with on_gpu((9, 0)).without_approximations():
        assert division_options() == {True}
    assert division_options() == {False}


@pytest.fixture
def usual(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_USUAL", tmp_path / "usual")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folders._substitute.cache_clear()
    yield tmp_path / "usual"
    folders._substitute.cache_clear()


def test_the_shared_folder_is_made_private_and_used_again(usual):
    assert folders.shared_folder() == folders.shared_folder() == usual
    assert usual.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("taken_by", ["another user", "an open folder", "a link", "a dangling link", "a file"])
def test_a_shared_folder_that_others_could_fill_is_left_alone(usual, taken_by, monkeypatch):
    elsewhere = usual.with_name("elsewhere")
    match taken_by:
        case "another user":
            usual.mkdir(0o700)
            monkeypatch.setattr(os, "geteuid", lambda: usual.stat().st_uid + 1)
        case "an open folder":
            usual.mkdir()
            usual.chmod(0o777)
        case "a link":
            elsewhere.mkdir(0o700)
            usual.symlink_to(elsewhere)
        case "a dangling link":
            usual.symlink_to(elsewhere)
        case "a file":
            usual.touch(0o700)
    folder = folders.shared_folder()
    assert folder.resolve() not in (usual, elsewhere) and folder.stat().st_mode & 0o777 == 0o700
    assert folders.shared_folder() == folder


def test_the_stand_in_takes_the_place_of_torchs_library_only_within_the_shortcut(tmp_path, monkeypatch):
    from fuzz.targets.inductor_patches import cpp_builder, linking_against, make_stand_in

    stand_in, lines = make_stand_in(tmp_path), []
    monkeypatch.setattr(cpp_builder, "run_compile_cmd", lambda line, cwd: lines.append(line))
    options = cpp_builder.CppTorchDeviceOptions(device_type="cpu")
    builder = cpp_builder.CppBuilder("kernel", ["kernel.cpp"], options, str(tmp_path))
    with linking_against(stand_in):
        builder.build()
    builder.build()
    assert [(str(stand_in) in line, "-ltorch_cpu" in line) for line in lines] == [(True, False), (False, True)]
