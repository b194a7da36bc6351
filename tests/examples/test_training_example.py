"""A short run of the training example."""

import jax
import numpy as np
import pytest
from matplotlib.image import imread

from examples import train
from examples.train_model import Transformer
from examples.train_text import bigram_loss, python_reference
from jax_fp8._src.core import recipes
from tests.support import launches

pytestmark = pytest.mark.slow

PLAN = train.Plan(
    Transformer(width=64, layers=1), steps=200, batch=8, length=32, learning_rate=1e-2
)
DENSE_LAYERS = 5  # Four in the block, and the logits.
PRODUCTS = "blocked", "staged", "stream"


@pytest.fixture(scope="module")
def experiment():
    return train.Experiment(PLAN)


@pytest.fixture(scope="module")
def runs_and_launches(experiment):
    runs, counts = {}, {}
    for recipe in (None, *train.RECIPES):
        name = recipe or "bf16"
        with launches() as counts[name]:
            runs[name] = experiment.train(recipe)
    return runs, counts


def test_every_dense_product_runs_on_the_kernels(experiment, runs_and_launches):
    runs, counts = runs_and_launches
    assert not counts["bf16"]
    assert experiment.dense_layers == DENSE_LAYERS
    for recipe in train.RECIPES:
        # A backward pass needs the probabilities, so only the evaluation's attention is fused.
        attentions = sum(n for kernel, n in counts[recipe].items() if "attention" in kernel)
        assert attentions == len(experiment.held_out)
        products = sum(n for kernel, n in counts[recipe].items() if kernel.startswith(PRODUCTS))
        in_fp8 = 2 if recipe == "rowwise_wide_wgrad" else 3
        assert products == DENSE_LAYERS * (in_fp8 * PLAN.steps + len(experiment.held_out))
        assert runs[recipe].kernel_products == in_fp8 * DENSE_LAYERS


def test_bf16_beats_bigrams_and_each_recipe_keeps_up(experiment, runs_and_launches):
    runs, _ = runs_and_launches
    assert runs["bf16"].held_out_loss < experiment.bigram_loss
    assert set(recipes.NAMED) < set(train.RECIPES)
    for recipe in train.RECIPES:
        assert runs[recipe].held_out_loss == pytest.approx(runs["bf16"].held_out_loss, rel=0.02)
    assert len({run.losses.tobytes() for run in runs.values()}) == len(runs)


def test_table_and_plot(experiment, runs_and_launches, tmp_path):
    runs, _ = runs_and_launches
    row = train.table(experiment, runs).splitlines()[-2].split()
    loss, baseline = runs["mxfp8"].held_out_loss, runs["bf16"].held_out_loss
    assert row == ["mxfp8", f"{loss:.4f}", f"{loss / baseline - 1:+.2%}", "15", "of", "15"]
    train.plot(experiment, runs, tmp_path / "new" / "losses.png")
    assert np.ptp(imread(tmp_path / "new" / "losses.png")) > 0


def test_the_command(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(train, "RECIPES", {"rowwise": train.RECIPES["rowwise"]})
    monkeypatch.setattr(train, "Transformer", lambda: PLAN.model)
    monkeypatch.setattr("sys.argv", ["train", "--steps=2", f"--plot={tmp_path / 'losses.png'}"])
    train.main()
    assert "15 of 15" in capsys.readouterr().out and (tmp_path / "losses.png").exists()


def test_the_model_cannot_see_the_future(experiment):
    tokens = experiment.batches[0, :, :-1]
    changed = np.where(np.arange(PLAN.length) < 20, tokens, 0)
    before, after = map(
        jax.jit(lambda x: PLAN.model.apply(experiment.params, x)), (tokens, changed)
    )
    np.testing.assert_array_equal(before[:, :20], after[:, :20])
    assert (before[:, 20:] != after[:, 20:]).any()


def test_no_held_out_paragraph_is_trained_on():
    text = python_reference()
    training, held_out = (bytes(t.tolist()).split(b"\n") for t in (text.training, text.held_out))
    assert len(held_out) > 100
    assert set(training).isdisjoint(held_out)


def test_bigram_loss():
    """1 always follows 0, and 0 and 2 each follow 1 half of the time."""
    training = np.tile([0, 1, 0, 1, 2], 10_000)
    assert bigram_loss(training, np.array([[0, 1, 2]])) == pytest.approx(np.log(2) / 2, rel=1e-3)
