"""A tree's structure as JSON, and the names of its leaves."""

import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jax_fp8._src.array.fp8_array import is_fp8_array
from jax_fp8._src.checkpoints import limits
from jax_fp8._src.checkpoints.extras import require_flax

# Leaves that are stored in the structure, and not as tensors.
VALUE_TYPES = (bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple}
_ROOT_NAME = "array"
# Each takes two of JSON, and keys that are tuples take some more.
_MOST_LEVELS = limits.NESTING // 2 - 8
# Stands for a subtree none of whose leaves was loaded.
_LEFT_OUT = object()


def path_name(path: Any, separator: str = "/") -> str:
    return jax.tree_util.keystr(path, simple=True, separator=separator)


def named_leaves(tree: Any, is_leaf: Any = is_fp8_array) -> tuple[dict[str, Any], Any]:
    """Each leaf under its path, such as `layers/0/kernel`, and the tree's structure."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_leaf)
    leaves: dict[str, Any] = {}
    for path, leaf in pairs:
        name = path_name(path) if path else _ROOT_NAME
        # Keys may hold the separator themselves, and safetensors keeps one name for itself.
        while name in leaves or name == "__metadata__":
            name += "_"
        leaves[name] = leaf
    return leaves, structure


def is_frozen_dict(kind: type) -> bool:
    flax = sys.modules.get("flax.core.frozen_dict")
    return flax is not None and kind is flax.FrozenDict


def describe(structure: Any, leaves: Iterator[tuple[str, Any]], depth: int = 0) -> Any:
    if depth > _MOST_LEVELS:
        raise ValueError(f"cannot save a tree of more than {_MOST_LEVELS} levels")
    if structure.node_data() is None:
        name, leaf = next(leaves)
        return {"name": name, "value": leaf} if type(leaf) in VALUE_TYPES else {"name": name}
    kind, keys = structure.node_data()
    children = [describe(child, leaves, depth + 1) for child in structure.children()]
    if kind is type(None):
        return None
    if kind in (list, tuple):
        return {"type": kind.__name__, "children": children}
    if kind in (dict, OrderedDict) or is_frozen_dict(kind):
        return {"type": kind.__name__, "keys": [*map(_checked_key, keys)], "children": children}
    return {"type": f"{kind.__module__}.{kind.__qualname__}", "children": children}


def _checked_key(key: Any) -> Any:
    if type(key) is tuple:
        return [_checked_key(each) for each in key]
    if type(key) not in VALUE_TYPES:
        raise TypeError(f"a key must be a string, a number or a tuple of those; got {key!r}")
    return key


def _key(stored: Any) -> Any:
    return tuple(map(_key, stored)) if isinstance(stored, list) else stored


def leaf_records(node: Any) -> Iterator[dict[str, Any]]:
    """Also checks the description's form."""
    if node is None:
        return
    if "name" in node:
        yield node
        return
    is_mapping = node["type"] in ("dict", "OrderedDict", "FrozenDict")
    if is_mapping and len(set(map(_key, node["keys"]))) != len(node["children"]):
        raise ValueError(f"the keys {node['keys']} do not match their values")
    for child in node["children"]:
        yield from leaf_records(child)


def rebuilt(description: Any, leaves: Mapping[str, Any]) -> Any:
    """The described tree. What `leaves` lacks is left out of a dict, and is None elsewhere."""
    tree = _rebuilt(description, leaves)
    return None if tree is _LEFT_OUT else tree


def _rebuilt(node: Any, leaves: Mapping[str, Any]) -> Any:
    if node is None:
        return None
    if "name" in node:
        return leaves.get(node["name"], _LEFT_OUT)
    has_leaves = next(leaf_records(node), None) is not None
    if has_leaves and not any(record["name"] in leaves for record in leaf_records(node)):
        return _LEFT_OUT
    kind, children = node["type"], [_rebuilt(child, leaves) for child in node["children"]]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](None if child is _LEFT_OUT else child for child in children)
    if "keys" not in node:
        raise ValueError(
            f"the saved tree has a {kind}, which a file cannot rebuild.\n"
            "To get it back, pass like=a tree of that structure, such as jax.eval_shape makes\n"
            "To get a flat dict of its leaves, pass like=dict"
        )
    pairs = zip(map(_key, node["keys"]), children, strict=True)
    items = {key: child for key, child in pairs if child is not _LEFT_OUT}
    if kind == "FrozenDict":
        return require_flax().FrozenDict(items)
    return OrderedDict(items) if kind == "OrderedDict" else items


def filled(template: Any, leaves: Mapping[str, Any]) -> Any:
    """`template`'s structure, with the leaves that have its paths for names."""
    wanted, structure = named_leaves(template)
    if missing := [name for name in wanted if name not in leaves]:
        raise ValueError(
            f"like has {missing[0]!r}, which is not among the names to load, such as "
            f"{sorted(leaves)[:3]}"
        )
    if extra := [name for name in leaves if name not in wanted]:
        raise ValueError(
            f"like has no place for {len(extra)} of the checkpoint's arrays, such as {extra[0]!r}. "
            "Leave them out with include= or exclude="
        )
    for name, leaf in wanted.items():
        expected, found = (getattr(each, "shape", None) for each in (leaf, leaves[name]))
        if None not in (expected, found) and expected != found:
            raise ValueError(f"{name!r} has shape {found}, but like has {expected} there")
    return jax.tree.unflatten(structure, [leaves[name] for name in wanted])
