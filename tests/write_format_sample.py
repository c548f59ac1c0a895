"""Writes the sample of the present file format into tests/data. Keep the samples of older ones.

python tests/write_format_sample.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
from runs import CONFIG, stop_after

import purejaxppo as ppo
from purejaxppo.runtime.checkpoint import CHECKPOINT_NAME, FORMAT_VERSION

if __name__ == "__main__":
    sample = Path(__file__).parent / "data" / f"format-{FORMAT_VERSION}.safetensors"
    sample.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        result = ppo.run(jax.random.key(3), CONFIG, directory=directory, **stop_after(6))
        shutil.copyfile(Path(directory) / CHECKPOINT_NAME, sample)
    obs = np.random.default_rng(0).normal(0, 0.1, (8, 4)).round(3)
    expected = {
        "obs": obs.tolist(),
        "actions": result.policy.act(obs).tolist(),
        "values": result.policy.value(obs).tolist(),
        "value_loss": result.metrics.value_loss.tolist(),
    }
    sample.with_suffix(".json").write_text(json.dumps(expected) + "\n")
