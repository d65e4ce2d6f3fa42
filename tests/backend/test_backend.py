"""The backend as users meet it: aliasing, mutation, warnings, saved regions and the manual."""

import re
import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path
from random import Random

import pytest
import torch
from torch.nn import functional

import fuser
from corpus.regions import save_regions
from corpus.store import find_entries, read_entry
from fuser.backend import Backend, _warn_of_emulation, default
from fuzz.grammar import Limits
from fuzz.languages.fusion.mutation import mutate
from fuzz.targets import load_target
from fuzz.workers.runner import run_case
from tests.compiler.helpers import define

ROOT = Path(__file__).parents[2]


def test_the_entry_point_names_the_default_backend():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    assert EntryPoint("fuser", points["fuser"], "torch_dynamo_backends").load() is default


def test_results_share_memory_exactly_where_eagers_do(device):
    def function(x):
        doubled = x * 2
        return x[1:], doubled, doubled.t(), doubled.clone(), x.clone(), x.sum().clone(), x.sum()

    def sharing(run):
        x = torch.ones(3, 4, device=device)
        storages = [each.untyped_storage().data_ptr() for each in (x, *run(x))]
        return [storages.index(each) for each in storages]

    assert sharing(torch.compile(function, backend=Backend())) == sharing(function)


def test_inputs_are_mutated_after_they_are_read(device):
    def function(x, y):
        before = x.t() + y
        x.mul_(2)
        y[0] += x[1]
        return before, x + y

    mine, eager = ([torch.arange(9.0, device=device).view(3, 3) + shift for shift in (0, 1)] for _ in range(2))
    torch.testing.assert_close((torch.compile(function, backend=Backend())(*mine), mine), (function(*eager), eager))


def test_random_numbers_are_eagers(device):
    def function(x):
        return torch.rand_like(x) * x + torch.randn_like(x)

    x = torch.ones(16, device=device)
    results = []
    for run in (torch.compile(function, backend=Backend()), function):
        torch.manual_seed(1)
        results.append(run(x))
    torch.testing.assert_close(*results)


def test_each_index_is_checked_on_its_own_axis(device):
    x, rows, columns = (torch.tensor(each, device=device) for each in ([[1, 2], [3, 4]], [0], [2]))
    with pytest.raises(fuser.BadIndexError):
        torch.compile(lambda: x[rows, columns], backend=Backend())()
        fuser.synchronize()


def test_it_warns_once_of_emulation_and_of_nothing_else():
    _warn_of_emulation.cache_clear()
    x = torch.ones(4, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = torch.compile(lambda: x.exp().sum(), backend="fuser")()
        loss.backward(retain_graph=True)
        loss.backward()
    [ours] = [str(each.message) for each in caught if Path(each.filename).is_relative_to(ROOT / "fuser")]
    assert "emulating" in ours
    torch.testing.assert_close(x.grad, 2 * x.exp())


def test_a_definition_runs_untraced_inside_a_compiled_function(device):
    x, backend = torch.ones(2, 3, device=device), Backend()
    fd = define(lambda ops, x: ops.sum(x, [1]), x)
    frames = torch._dynamo.utils.counters["frames"]
    before = frames["total"]
    assert torch.compile(lambda: fd.execute([x * 2])[0] + 1, backend=backend)().tolist() == [7, 7]
    assert frames["total"] - before < 10  # of hundreds, were the planner traced
    assert backend.coverage.regions == 2


def test_settings_for_inductor_are_not_silently_dropped():
    with pytest.warns(UserWarning, match="ignores torch.compile's option 'epilogue_fusion'"):
        torch.compile(lambda x: x.t(), backend=Backend(), options={"epilogue_fusion": True})(torch.ones(2, 2))


@pytest.mark.parametrize("settings", [{"mode": "max-autotune"}, {"options": {"autotune": True}}])
def test_modes_and_options_reach_the_regions(settings):
    regions = []
    torch.compile(lambda x: x + 1, backend=Backend(on_region=regions.append), **settings)(torch.ones(2))
    assert [region.options for region in regions] == [fuser.Options(autotune=True, atomic_sums=True)]


def test_a_backends_own_options_reach_the_regions_as_they_are():
    regions, options = [], fuser.Options(atomic_sums=False, vector=2)
    torch.compile(lambda x: x + 1, backend=Backend(on_region=regions.append, options=options))(torch.ones(2))
    assert [region.options for region in regions] == [options]


def test_a_view_made_without_gradients_of_a_padding_requires_none():
    def function(x):
        with torch.no_grad():
            return torch.nn.functional.pad(x, [0, 1]).reshape(1, -1)

    assert not torch.compile(function, backend=Backend())(torch.ones(1, requires_grad=True)).requires_grad


@pytest.mark.parametrize("keyword", ["on_region", "options"])
def test_bad_settings_are_named(keyword):
    with pytest.raises(fuser.FusionError, match=f"{keyword}: expected"):
        Backend(**{keyword: "folder"})


def test_saved_regions_replay_and_mutate(tmp_path, device):
    scores = torch.randn(13, 6, device=device)[1:].requires_grad_()
    labels = torch.tensor([-100, 0, 5] * 4, device=device)
    backend = Backend(on_region=save_regions(tmp_path / "regions"))
    compiled = torch.compile(lambda: functional.cross_entropy(scores, labels), backend=backend)
    for _ in range(2):
        compiled().backward()

    entries = [read_entry(path) for path in find_entries(tmp_path / "regions")]
    assert sorted(entry.origin["region"] for entry in entries) == ["backward 0", "forward 0"]
    for entry in entries:
        assert run_case(load_target("fuser", device), entry.case).passed
        assert mutate(Random(0), entry.case, Limits()) not in (None, entry.case)


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "torch-compile.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    [shown] = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert re.search(re.sub(r"\d+", r"\\d+", re.escape(shown)), capsys.readouterr().out)  # counts vary with torch
    assert find_entries(tmp_path / "my-regions")


@pytest.mark.parametrize("budget, runs", [(1.0, 1), (0.01, 2)])
def test_a_pointwise_op_that_torch_runs_is_run_again_only_to_save_memory(budget, runs):
    def function(x, y):
        return torch.copysign(torch.special.erfcx(x), y)

    x, y, backend = torch.rand(8, 8, requires_grad=True), torch.randn(8), Backend()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        found = torch.autograd.grad(torch.compile(function, backend=backend)(x, y).sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(function(x, y).sum(), x))
    assert backend.coverage.left["aten.special_erfcx.default"] == runs
