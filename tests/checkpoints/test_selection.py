"""`include`, `exclude` and `raw`."""

import pytest

import jax_fp8 as fp8
from jax_fp8._src.checkpoints import container
from tests.support.checkpoint_files import assert_same, codes, scales, write

TENSORS = {
    "layers.0.up.weight": codes(4, 4),
    "layers.0.up.weight_scale": scales(),
    "layers.1.up.weight": codes(4, 4),
    "layers.1.up.weight_scale": scales(),
    "norm[0]": scales(4),
}
FIRST, SECOND = "layers.0.up.weight", "layers.1.up.weight"


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, TENSORS)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ({"include": FIRST}, [FIRST]),
        ({"include": "norm[0]"}, ["norm[0]"]),
        ({"include": ["*.1.*", "norm*"]}, [SECOND, "norm[0]"]),
        ({"include": "layers.*", "exclude": "*.0.*"}, [SECOND]),
        ({"exclude": lambda name: name.endswith("weight")}, ["norm[0]"]),
        ({"include": []}, []),
    ],
)
def test_a_scale_goes_with_its_weight(folder, arguments, names):
    everything = fp8.load(folder)
    assert_same(fp8.load(folder, **arguments), {name: everything[name] for name in names})


def test_what_is_left_out_is_not_read(folder, monkeypatch):
    names, read = [], container.Tensor.read
    monkeypatch.setattr(container.Tensor, "read", lambda t: names.append(t.name) or read(t))
    fp8.load(folder, include=FIRST)
    assert names == [FIRST, f"{FIRST}_scale"]


def test_raw(folder):
    loaded = fp8.load(folder, raw=FIRST)
    assert isinstance(loaded.pop(SECOND), fp8.Fp8Array)
    assert_same(loaded, {name: x for name, x in TENSORS.items() if SECOND not in name})
    (folder / "config.json").write_text("{")
    assert_same(fp8.load(folder, raw=True), TENSORS)
    assert list(fp8.load(folder, raw=True, include="*.0.*_scale")) == [f"{FIRST}_scale"]


@pytest.mark.parametrize("argument", ["include", "exclude", "raw"])
def test_a_mistyped_name(folder, argument):
    with pytest.raises(ValueError, match=f"{argument} has 'layer.*matches none.*such as.*{FIRST}"):
        fp8.load(folder, **{argument: "layer.*"})
    with pytest.raises(TypeError, match=f"{argument} takes names, as strings; got 3"):
        fp8.load(folder, **{argument: [3]})
