import re
from importlib import import_module
from pathlib import Path

import pytest
import typer
from typer.main import get_command

from fuser.frontend.absent import ABSENT_NAMES
from fuzz.cli import COMMANDS
from tests import op_docs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGES = ("fuser", "oracles", "corpus", "fuzz")
INSIDES = (
    "oracles.sampled",
    "fuzz.languages.",
    "fuzz.workers.",
)  # their `__all__`s serve the public modules that pass the names on

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def examples_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL))


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def public_names():
    """From each module that docs/api.md has a section on, to the names in the first column of its table."""
    sections = re.findall(r"(?m)^#+ `([\w.]+)`\n((?:[^#\n].*\n|\n)*)", text_of("docs/api.md"))
    return {
        module: set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", body)))) for module, body in sections
    }


PUBLIC = public_names()


def test_the_op_page_matches_the_op_table():
    assert text_of(op_docs.PAGE) == op_docs.page(), "run: python -m tests.op_docs"


@pytest.mark.parametrize("page", ["README.md", "docs/fuser.md"])
def test_python_examples_run(page):
    assert examples_in(page)
    exec(examples_in(page), {})


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of("README.md")] == []


@each_page
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        file = page.parent / path if path else page
        return file.exists() and (not anchor or anchor in anchors_in(file))

    links = re.findall(r"\]\((?!https:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link)] == []


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    """A page may leave out the folders above a file."""
    files = [path.as_posix() for top in (*PACKAGES, "tests") for path in (ROOT / top).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|cuh|h|cpp)|[\w/]+/\w+/)`", prose_of(page))
    named += [f"{module.replace('.', '/')}.py" for module in re.findall(r"-m (tests\.[\w.]*\w)", text_of(page))]
    readers_own = [*re.findall(r"(?m)^# (\w+\.py)", examples_in(page)), "first/entries/"]
    assert [name for name in named if name not in readers_own and not any(f"/{name}" in file for file in files)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_the_pages_show_each_option_of_a_command_and_no_other(name):
    app = typer.Typer(add_completion=False)
    app.command()(import_module(COMMANDS[name]).command)
    options = [{*each.opts, *each.secondary_opts} for each in get_command(app).params if each.opts[0].startswith("--")]
    text = "\n".join(map(text_of, PAGES)).replace("\\\n", "")
    used = re.findall(r"--[\w-]+", " ".join(re.findall(rf"fusefuzz {name} ([^`#\n]*)", text)))
    assert set(used).difference(*options) == set()
    assert [spellings for spellings in options if spellings.isdisjoint(re.findall(r"--[\w-]+", text))] == []


@pytest.mark.parametrize("module", PUBLIC)
def test_each_public_name_imports(module):
    imported = import_module(module)
    assert [name for name in PUBLIC[module] if not hasattr(imported, name)] == []


def test_each_exported_name_is_listed_as_public():
    exporting = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        if "\n__all__ = " in text_of(path)
    ]
    exported = {module: set(import_module(module).__all__) for module in exporting if not module.startswith(INSIDES)}
    assert "fuser.backend" in exported
    assert exported == {module: PUBLIC.get(module) for module in exported}


@each_page
def test_each_name_that_a_page_uses_is_listed_as_public(page):
    ours = rf"(?:{'|'.join(PACKAGES)})(?:\.\w+)*"
    code = "\n".join([examples_in(page), *re.findall(r"`(.+?)`", prose_of(page))])
    used = set(re.findall(rf"(?<![\w./-]){ours}\b(?![/-])", code))
    for module, names in re.findall(rf"from ({ours}) import (\w+(?:, \w+)*)", code):
        used.update(f"{module}.{name}" for name in names.split(", "))
    names = [f"{module}.{name}" for module in PUBLIC for name in PUBLIC[module]]
    names += [f"fuser.{name}" for name in ABSENT_NAMES]
    members = tuple(f"{name}." for name in names if name not in PUBLIC)
    assert {name for name in used - {*PUBLIC, *names} if not name.startswith(members)} == set()
