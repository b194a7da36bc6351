"""Imports run one way, counting those inside functions and under TYPE_CHECKING."""

import ast
import graphlib
from pathlib import Path

import pytest

import jax_fp8

ROOT = Path(jax_fp8.__file__).parent
# From the bottom up. The modules beside `__init__.py` lie between and below these.
PACKAGES = ["core", "primitives", "array", "ops", "tuning", "checkpoints"]
PACKAGES += ["ir", "analysis", "rewriter", "quantizing", "explain", "integrations"]


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


def imports(node):
    """An array's `@` is a product, and so may reach up."""
    if isinstance(node, ast.FunctionDef) and node.name in ("__matmul__", "__rmatmul__"):
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "a relative import"
        for alias in node.names:
            member = f"{node.module}.{alias.name}"
            yield member if member in MODULES or alias.name == "_native" else node.module
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def graph_of(modules):
    return {name: set(imports(tree)) & set(modules) for name, tree in modules.items()}


def test_no_circles():
    order = list(graphlib.TopologicalSorter(graph_of(MODULES)).static_order())
    assert order.index("jax_fp8.operand") < order.index("jax_fp8.array") < order.index("jax_fp8")


@pytest.mark.parametrize(
    "source",
    ["def f():\n from jax_fp8 import array", "if TYPE_CHECKING:\n import jax_fp8.array"],
)
def test_a_hidden_circle_is_found(source):
    graph = graph_of(MODULES | {"jax_fp8.blocks": ast.parse(source)})
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_no_package_imports_a_higher_one():
    def height(module):
        package = module.removeprefix("jax_fp8.").removeprefix("_src.").split(".")[0]
        return PACKAGES.index(package) if package in PACKAGES else None

    for name, imported in graph_of(MODULES).items():
        if height(name) is not None:
            assert [each for each in imported if (height(each) or 0) > height(name)] == [], name


def test_one_file_imports_what_is_private_to_jax():
    def is_private(name):
        return name.startswith("jax._src")

    leaning = [name for name, tree in MODULES.items() if any(map(is_private, imports(tree)))]
    assert leaning == ["jax_fp8._src.core.jax_internals"]
