"""Imports point one way. The sources are read as syntax trees, so an import inside a function counts too."""

import ast
from functools import cache
from importlib import import_module
from importlib.util import resolve_name

import pytest

from support.files import ROOT, files

PACKAGE = ROOT / "src/tileway"
ITSELF = "tileway"  # the package's own public names, which load every operation
BELOW_OPS = {"routing", "runtime", "kernels_triton"}
LIBRARY = {ITSELF, "vdn", "ops", *BELOW_OPS}
# Each part of the package, and the other parts that it may import.
ALLOWED = {
    "__main__": {"cli"},
    "cli": {"measure", "integrations", *LIBRARY},
    "measure": {"integrations", *LIBRARY},
    "integrations": LIBRARY,
    "distributed": LIBRARY,
    "_loading": {"ops"},
    ITSELF: {"_loading", "distributed", "integrations", *LIBRARY},
    "vdn": {"ops"},
    "ops": BELOW_OPS,
    "routing": {"runtime"},
    "runtime": set(),
    "kernels_triton": set(),
}
ENGINE = "block_sparse"
FAMILIES = {path.parent.name for path in files(PACKAGE, "ops/*/__init__.py")}


def imported_names(source, package):
    """The full names that a module imports, with those in a call of `import_module` as far as they are literal."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module") and node.args:
            name = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
            if isinstance(name, ast.Constant):
                yield resolve_name(name.value, package).rstrip(".")


@cache
def modules():
    """Each module's name, and the names that it imports from tileway."""
    # Each folder is searched by itself, since `**` does not follow the links to cli/ and kernels_triton/.
    folders = [path.parent for path in files(PACKAGE, "*/__init__.py")]
    found = {}
    for path in [*files(PACKAGE, "*.py"), *(path for folder in folders for path in files(folder, "**/*.py"))]:
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        names = imported_names(path.read_text(encoding="utf-8"), ".".join(parts[:-1]))
        found[".".join(parts).removesuffix(".__init__")] = [name for name in names if name.split(".")[0] == "tileway"]
    return found


def part_of(name):
    part = [*name.split("."), ""][1]
    return part if part in ALLOWED or f"tileway.{part}" in modules() else ITSELF


def family_of(name):
    parts = name.split(".")
    return parts[2] if parts[1:2] == ["ops"] and len(parts) > 2 and parts[2] in FAMILIES else None


def is_public(name):
    """Whether a family's package exports this name."""
    family = f"tileway.ops.{family_of(name)}"
    return name in {f"{family}.{public}" for public in import_module(family).__all__}


def test_every_form_of_import_is_seen():
    source = (
        "import a.b\n"
        "from ..c import d\n"
        "def late():\n"
        "    from . import e\n"
        "    import_module('f.g'), importlib.import_module(f'h.{late}')\n"
    )
    assert set(imported_names(source, "x.y")) == {"a.b", "x.c.d", "x.y.e", "f.g", "h"}


def test_every_part_has_a_rule():
    assert {part_of(module) for module in modules()} == set(ALLOWED)


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_imports_only_those_below_it(part):
    imports = [(module, name) for module, names in modules().items() if part_of(module) == part for name in names]
    assert [(module, name) for module, name in imports if part_of(name) not in {part, *ALLOWED[part]}] == []


def test_no_family_imports_the_internals_of_another():
    """Any family may use the engine. The engine and the modules that all families share know no family."""
    assert ENGINE in FAMILIES
    breaches = [
        (module, name)
        for module, names in modules().items()
        if module.startswith("tileway.ops.")
        for name in names
        if family_of(name) not in (None, ENGINE, family_of(module))
        and (family_of(module) in (None, ENGINE) or not is_public(name))
    ]
    assert breaches == []
