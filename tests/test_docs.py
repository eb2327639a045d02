"""The pages' examples run, their commands parse, their links lead somewhere, and they name what exists."""

import inspect
import os
import re
import runpy
import shlex
import sys
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import typer

import tileway
from support.files import ROOT, files
from tileway.cli import app
from tileway.cli.arguments import checked_override, operations
from tileway.cli.bench_subjects import subjects
from tileway.integrations.fastvideo import kernel

PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in [*files(ROOT, "*.md"), *files(ROOT, "docs/*.md")]
}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHELL = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Each public module, and the pages that document it.
MODULES = {
    "tileway": ("vsa", "attention", "qat", "decode", "draft", "routes"),
    "tileway.vdn": ("vdn",),
    "tileway.distributed": ("distributed",),
    "tileway.integrations.comfyui": ("comfyui",),
    "tileway.integrations.diffusers": ("diffusers", "diffusers-attention"),
    "tileway.integrations.fastvideo": ("fastvideo",),
    "tileway.integrations.sglang": ("vdn",),
    "tileway.integrations.transformers": ("transformers",),
}
# Their arguments are no concern of a user's.
CALLED_BY_A_HOST = {("tileway.integrations.diffusers", "VsaHandle"), ("tileway.integrations.transformers", "attention")}


def public(module):
    """What `__all__` lists, or without it the functions that the module defines."""
    if hasattr(module, "__all__"):
        return {name: getattr(module, name) for name in module.__all__}
    functions = inspect.getmembers(module, inspect.isfunction)
    return {name: each for name, each in functions if each.__module__ == module.__name__ and name[0] != "_"}


def quoted(page):
    """A page's signature blocks and inline code. An example alone documents nothing."""
    blocks = re.findall(r"^```text\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    prose = re.sub(r"^```.*?^```", "", page, flags=re.MULTILINE | re.DOTALL)
    return [" ".join(each.split()) for each in (*blocks, *re.findall(r"`([^`]+)`", prose))]


def words(page):
    return set(re.findall(r"\w+", " ".join(quoted(page))))


def signature(function):
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare)).replace("'", '"')


def commands(page):
    lines = [line for block in SHELL.findall(page) for line in block.splitlines()]
    # Inline, these are no commands: a heading, the names of contenders, a form with placeholders, an option's name.
    inline = quoted(re.sub(r"(?m)^(#|\| `--contender`).*|`tileway triton\w*`", "", page))
    runnable = [each for each in inline if not re.search(r"\bOP\b|(--plot|run --fastvideo)$", each)]
    return [shlex.split(line, comments=True)[1:] for line in (*lines, *runnable) if line.startswith("tileway ")]


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def _undo_the_stand_in(monkeypatch):
    def loaded():
        return [name for name in sys.modules if name.split(".")[0] in ("fastvideo", "fastvideo_kernel")]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    with patch.dict(os.environ):
        finders = list(sys.meta_path)
        yield
    sys.meta_path[:] = [each for each in sys.meta_path if each in finders or not hasattr(each, "is_stand_in")]
    for name in loaded():
        del sys.modules[name]


@pytest.mark.usefixtures("_undo_the_stand_in")
@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if EXAMPLE.search(text)])
def test_the_examples_run(name):
    """A page's examples share their variables, and carry their own assertions."""
    if "from diffusers import" in PAGES[name]:
        pytest.importorskip("diffusers", reason="needs diffusers")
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


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if commands(text)])
def test_the_commands_parse(name):
    """No command is invoked: its options and the names that it is given are checked."""
    for arguments in commands(PAGES[name]):
        command = typer.main.get_command(app)
        while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
            command = command.commands[arguments.pop(0)]
        if hasattr(command, "commands"):
            assert set(arguments) <= {option for parameter in command.params for option in parameter.opts}
            continue
        given = command.make_context(command.name, arguments).params
        if command.name == "run":
            for override in given["route"] or ():
                checked_override(*override.split("="))
        elif command.name == "set":
            checked_override(given["op"], given["route"])
        elif given.get("op"):
            (subjects if command.name == "bench" else operations)(given["op"])


def test_every_public_module_has_a_page():
    inner = [f"tileway.integrations.{name}" for name in tileway.integrations._MODULES]
    outer = [f"tileway.{name}" for name in tileway._MODULES if name != "integrations"]
    assert set(MODULES) == {"tileway", *outer, *inner}


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_and_argument_is_documented(module):
    pages = [PAGES[f"docs/{page}.md"] for page in MODULES[module]]
    for name, value in public(import_module(module)).items():
        needed = {name}
        if inspect.isfunction(value) and (module, name) not in CALLED_BY_A_HOST:
            needed |= set(inspect.signature(value).parameters)
        assert min((needed - words(page) for page in pages), key=len) == set(), name


@pytest.mark.parametrize("module", MODULES)
def test_the_signatures_are_the_real_ones(module):
    """One that ends in a table of arguments has "..." in it, and is checked up to there."""
    code = [each for page in MODULES[module] for each in quoted(PAGES[f"docs/{page}.md"])]
    for name, value in public(import_module(module)).items():
        if inspect.isfunction(value) and (module, name) not in CALLED_BY_A_HOST:
            for shown in re.findall(rf"(?<![\w.]){name}(\((?:[^()]|\([^()]*\))*\))", " | ".join(code)):
                assert signature(value).startswith(shown.partition("...")[0].removesuffix(", ")), name


def test_the_names_of_the_fastvideo_stand_in_are_documented():
    assert set(kernel.__all__) - {"__version__"} <= words(PAGES["docs/fastvideo.md"])


def test_the_table_of_chips_has_every_operation():
    table = PAGES["README.md"].split("## What runs where")[1].split("\n## ")[0]
    assert {operation.name for operation in operations()} <= words(table)


def test_every_option_is_documented():
    for name, command in typer.main.get_command(app).commands.items():
        section = PAGES["docs/cli.md"].split(f"## `tileway {name}")[1].split("\n## ")[0]
        options = {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
        assert {option for option in options if option not in section} <= {"--json"}


def test_nothing_says_to_install_by_name_what_is_not_on_pypi():
    sources = [*files(ROOT, "src/tileway/**/*.py"), *files(ROOT, "cli/*.py")]
    for text in [*PAGES.values(), *(source.read_text(encoding="utf-8") for source in sources)]:
        assert not re.search(r"""pip install (-\S+ )*['"]?tileway(?![-\w/])""", text)
