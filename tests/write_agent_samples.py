"""Writes checkpoints with several agents and with opponents, in the imported release's format.

PYTHONPATH=<a checkout of that release> python tests/write_agent_samples.py
"""

import shutil
import tempfile
from pathlib import Path

import jax
from multi_agent_toys import Nim, Staggered
from runs import create_tiny_config, stop_after

import purejaxppo as ppo
from purejaxppo.runtime.checkpoint import CHECKPOINT_NAME, FORMAT_VERSION

KEY = jax.random.key(3)
SAVED_UPDATES = 5
CONFIGS = {
    "agents": create_tiny_config(
        ppo.MultiAgent(Staggered((1, 2, 6, 6, 6), (35.0, -17.5, 0.0, 1.0, 2.0))),
        centralized_critic=True,
        log_info={"success": "final", "team_cost": "sum"},
        num_evals=3,
        episodes_per_eval=2,
    ),
    "opponents": create_tiny_config(Nim(), num_opponents=3, opponent_interval=2),
}


def get_sample_path(name, version):
    return Path(__file__).parent / "data" / f"format-{version}-{name}.safetensors"


if __name__ == "__main__":
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as directory:
            ppo.run(KEY, config, directory=directory, **stop_after(SAVED_UPDATES))
            shutil.copyfile(
                Path(directory) / CHECKPOINT_NAME, get_sample_path(name, FORMAT_VERSION)
            )
