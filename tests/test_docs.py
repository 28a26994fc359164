"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import inspect
import re
from pathlib import Path

import pytest
import typer

import memfit
from memfit.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_the_examples_run(page):
    names = {}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), names)
    assert "memfit" in names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert page.name in (ROOT / "README.md").read_text() or page.name == "README.md"


@pytest.mark.parametrize("package", [memfit, memfit.nn, memfit.models, memfit.plan])
def test_the_reference_has_every_name_with_its_arguments(package):
    reference = (ROOT / "docs/reference.md").read_text()
    for name in package.__all__:
        thing = getattr(package, name)
        if inspect.ismodule(thing):
            assert f"`{thing.__name__}`" in reference
        elif inspect.isfunction(thing) or hasattr(thing, "forward"):
            parameters = inspect.signature(thing).parameters.values()
            bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
            assert f"`{name}{bare}`" in reference
        else:
            assert f"`{name}`" in reference


def test_every_flag_is_explained():
    for name, command in typer.main.get_command(app).commands.items():
        page = (ROOT / "docs" / ("train_command.md" if name == "train" else "cli.md")).read_text()
        for option in command.params:
            flags = [*option.opts, *option.secondary_opts]
            assert option.name == "model" or any(f"`{flag}`" in page for flag in flags)
