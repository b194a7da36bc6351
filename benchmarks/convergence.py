"""The training example's held-out loss under each recipe, from one seed."""

from benchmarks.results import report
from examples import train
from examples.train_model import Transformer


def main() -> None:
    experiment = train.Experiment(train.Plan(Transformer()))
    stock = experiment.train(None).held_out_loss
    losses = {name: experiment.train(name).held_out_loss for name in train.RECIPES}
    rows = [(name, f"{loss:.3f}", f"{loss / stock - 1:+.2%}") for name, loss in losses.items()]
    baselines = (
        ("A bigram model", f"{experiment.bigram_loss:.3f}", ""),
        ("bf16", f"{stock:.3f}", ""),
    )
    title = f"Held-out loss after {experiment.plan.steps} steps"
    report("convergence", title, ("Run", "Nats a byte", "From bf16"), [*baselines, *rows])


if __name__ == "__main__":
    main()
