"""Every program in examples/ runs, and shows what it says it does."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
# For each program, a condition on its global variables.
CHECKS = {
    "train_and_evaluate": lambda x: x["mean_return"] > 450 and x["action"] == 1,
    "vmap_hyperparameters": lambda x: x["scores"][1].min() > 2 * x["scores"][0].max(),
    "stop_and_resume": lambda x: (
        x["stopped"].state.update == 20 < x["result"].state.update == x["config"].num_updates
    ),
    "custom_environment": lambda x: x["mean_length"] < 5,
    "custom_loss": lambda x: (x["penalties"] > 0).all() and x["penalties"][-1] < 1,
    "compare_variants": lambda x: x["sweep"].scores.min() > 50,
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CHECKS[path.stem](runpy.run_path(str(path), run_name="__main__"))
