"""Names of tensors as `load`'s arguments give them: in full, or as shell patterns."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

Names = str | Iterable[str] | Callable[[str], bool]

T = TypeVar("T")
_NUMBER = re.compile(r"(?<![^._/])\d+(?![^._/])")


def as_list(strings: Any, argument: str) -> list[str]:
    is_several = isinstance(strings, Iterable) and not isinstance(strings, str)
    listed = list(strings) if is_several else [strings]
    for each in listed:
        if not isinstance(each, str):
            raise TypeError(f"{argument} takes names, as strings; got {each!r}")
    return listed


def matching(pattern: str, names: Collection[str]) -> list[str]:
    if pattern in names:
        return [pattern]
    return [name for name in names if fnmatchcase(name, pattern)]


def selected(wanted: Names, names: Collection[str], argument: str) -> set[str]:
    if callable(wanted):
        return {name for name in names if wanted(name)}
    return set(assigned(dict.fromkeys(as_list(wanted, argument)), names, argument))


def assigned(values: Mapping[str, T], names: Collection[str], argument: str) -> dict[str, T]:
    """The value for each name that has one: its own, or else the first pattern's that matches."""
    result = {name: value for name, value in values.items() if name in names}
    for pattern, value in values.items():
        matches = matching(pattern, names)
        if not matches:
            raise ValueError(
                f"{argument} has {pattern!r}, which matches none of the {len(names)} names that it "
                f"can apply to, such as {sorted(names)[:3]}"
            )
        for name in matches:
            result.setdefault(name, value)
    return result


def summarized(chosen: Iterable[str], names: Collection[str]) -> Iterator[str]:
    """Patterns that match just `chosen` among `names`, with `*` for layers' numbers if it can.

    Each costs a pass over `names`, so take only as many as will be shown.
    """
    alike = defaultdict(list)
    for name in sorted(chosen):
        alike[_NUMBER.sub("*", name)].append(name)
    for pattern, members in alike.items():
        is_exact = len(members) > 1 and sorted(matching(pattern, names)) == members
        yield from [pattern] if is_exact else members
