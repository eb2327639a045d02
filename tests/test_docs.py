"""The pages' examples run, their links lead somewhere, and they name what exists."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import typer

import tileway
from tileway.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if EXAMPLE.search(text)])
def test_the_examples_run(name):
    """A page's examples share their variables, and carry their own assertions."""
    torch.manual_seed(0)
    variables = {}
    for example in EXAMPLE.finditer(PAGES[name]):
        lines_before = "\n" * PAGES[name].count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], ROOT / name, "exec"), variables)
    assert variables["tileway"] is tileway


def test_the_demo_runs(capsys):
    assert runpy.run_path(str(ROOT / "examples/demo.py"))["main"]() == 0
    assert "reference on cpu" in capsys.readouterr().out


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name]):
        target = (ROOT / name).parent / path if path else ROOT / name
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_public_name_and_option_is_documented():
    manual = "".join(PAGES.values())
    assert [name for name in tileway.__all__ if name not in manual] == []
    for name, command in typer.main.get_command(app).commands.items():
        section = PAGES["docs/cli.md"].split(f"## `tileway {name}")[1].split("\n## ")[0]
        options = {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
        assert {option for option in options if option not in section} <= {"--json"}


def test_nothing_says_to_install_by_name_what_is_not_on_pypi():
    sources = [*ROOT.glob("src/tileway/**/*.py"), *ROOT.glob("cli/*.py")]
    for text in [*PAGES.values(), *(source.read_text(encoding="utf-8") for source in sources)]:
        assert not re.search(r"""pip install (-\S+ )*['"]?tileway(?![-\w/])""", text)
