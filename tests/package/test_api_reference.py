"""docs/api.md has every public name, with the signature that the code has, and nothing else."""

import dataclasses
import inspect
import re
import tomllib

import numpy as np

import jax_fp8 as fp8
from jax_fp8._src.explain.report import CacheCopy, HeavyStep, WeightReport
from jax_fp8._src.quantizing.comparison import WeightError
from jax_fp8._src.rewrite.ledger import DotReport, UnfusedAttention, Widening
from jax_fp8._src.rewrite.settings import DotInfo
from tests.support.manual import ROOT

# Users get these, and do not make them.
RECORDS = [fp8.Candidate, fp8.Comparison, fp8.Report]
RECORDS += [DotInfo, WeightError, DotReport, WeightReport, HeavyStep, Widening]
RECORDS += [UnfusedAttention, CacheCopy]


class Bare(str):
    __repr__ = str.__str__


def plain(parameter):
    default = parameter.default
    if default is not parameter.empty and isinstance(default, type | np.dtype):
        default = Bare(np.dtype(default).name)
    return parameter.replace(annotation=parameter.empty, default=default)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in parameters if each.name != "self"]))


def members(owner, names):
    prefix = owner.__name__.removeprefix("jax_fp8.")
    for name in (each for each in names if not each.startswith("_")):
        value = getattr(owner, name, None)
        yield f"{prefix}.{name}{signature(value) if inspect.isroutine(value) else ''}"


def class_members(cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return members(cls, {*dir(cls), *(field.name for field in fields)})


def in_the_code():
    entries = {"__version__"}
    for record in RECORDS:
        entries.update(class_members(record))
    for name in fp8.__all__:
        value = getattr(fp8, name)
        if inspect.ismodule(value):
            entries.update(members(value, value.__all__))
        elif inspect.isclass(value) and issubclass(value, Exception):
            entries.add(name)
        elif value not in RECORDS:
            entries.add(name + signature(value))
            entries.update(class_members(value) if inspect.isclass(value) else ())
    return entries


def on_the_page():
    """The first cell of each row. In it, `.b` after `A.a` is short for `A.b`."""
    page = (ROOT / "docs/api.md").read_text("utf-8").partition("| Command or variable |")[0]
    entries = set()
    for cell in re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE):
        owner = cell.strip("`").partition(".")[0]
        spans = re.findall(r"`(.*?)`", cell)
        entries.update(owner + span if span.startswith(".") else span for span in spans)
    return entries


def test_the_reference_is_whole_and_true():
    assert on_the_page() == in_the_code()


def test_the_version_is_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert fp8.__version__ == project["version"]
