"""The run in data/format-1-images.safetensors, whose arrays are encoded differently in format 2.

Run this file with release 0.1.0 on the path to write that file and its expected outputs.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from toys import Toy, create_toy_config

import purejaxppo as ppo

SAMPLE = Path(__file__).parent / "data" / "format-1-images.safetensors"


def create_observation(cue):
    def create_wave(*shape):
        return jnp.sin(cue[0] * jnp.indices(shape).sum(0) + cue[1])

    return {
        "binary": (create_wave(3, 3) > 0).astype(jnp.uint8),
        "channels_first": create_wave(3, 6, 7),
        "ambiguous": create_wave(3, 4, 5),
        "stack": create_wave(1, 3, 3, 1),
        "cards": (create_wave(3) > 0).astype(jnp.int32),
    }


CONFIG = create_toy_config(
    Toy(
        spaces.Box(-2, 2, (1,)),
        show=lambda state, params: create_observation(state.cue),
        observations=spaces.Dict(
            {"binary": spaces.Box(0, 1, (3, 3), jnp.uint8), "cards": spaces.Discrete(3)}
        ),
    ),
    actor="cnn",
    hidden_sizes=(2,),
)


def compute_outputs(policy):
    obs = jax.vmap(create_observation)(jnp.array([[0.3, -0.5], [-0.9, 0.2], [0.6, 0.8]]))
    return {"actions": policy.act(obs).tolist(), "values": policy.value(obs).tolist()}


if __name__ == "__main__":
    result = ppo.advance(ppo.init(jax.random.key(0), CONFIG), CONFIG, 2)
    ppo.save(SAMPLE, result)
    SAMPLE.with_suffix(".json").write_text(json.dumps(compute_outputs(result.policy)) + "\n")
