"""Imports run one way, counting those inside functions and under TYPE_CHECKING."""

import ast
import graphlib
from pathlib import Path

import pytest

import jax_fp8

ROOT = Path(jax_fp8.__file__).parent
# From the bottom up. Each imports only from those before it.
FOLDERS = [
    *("core", "native", "primitives", "array", "ops", "ir", "analysis", "rewrite"),
    *("quantizing", "checkpoints", "cuda_tuning", "explain", "integrations"),
]
# These come before all of them, and the public modules after.
FIRST = {"jax_fp8._native", "jax_fp8._requirements", "jax_fp8._src"}
PUBLIC = {"jax_fp8", "jax_fp8.__main__", "jax_fp8.array", "jax_fp8.ffi"}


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
    assert (
        order.index("jax_fp8._src.core.operand")
        < order.index("jax_fp8.array")
        < order.index("jax_fp8")
    )


@pytest.mark.parametrize(
    "source",
    ["def f():\n from jax_fp8 import array", "if TYPE_CHECKING:\n import jax_fp8.array"],
)
def test_a_hidden_circle_is_found(source):
    graph = graph_of(MODULES | {"jax_fp8._src.core.blocks": ast.parse(source)})
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def height(module):
    """Raises for a module that has no place."""
    if module in FIRST | PUBLIC:
        return -1 if module in FIRST else len(FOLDERS)
    return FOLDERS.index(module.removeprefix("jax_fp8._src.").split(".")[0])


def test_no_module_imports_from_a_higher_folder():
    upwards = [
        (name, other)
        for name, imported in graph_of(MODULES).items()
        for own in [height(name)]
        for other in imported
        if height(other) > own
    ]
    assert upwards == []


def test_no_test_imports_another():
    tests = Path(__file__).parents[1]
    imported = {n for path in tests.rglob("*.py") for n in imports(ast.parse(path.read_text()))}
    assert "tests.support" in imported
    assert [n for n in imported if n.startswith("tests.") and ".test_" in n] == []


def test_one_file_imports_what_is_private_to_jax():
    def is_private(name):
        return name.startswith("jax._src")

    leaning = [name for name, tree in MODULES.items() if any(map(is_private, imports(tree)))]
    assert leaning == ["jax_fp8._src.core.jax_internals"]
