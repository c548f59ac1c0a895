"""Settings with thousands of environments, as `Config` fields. docs/presets.md has their scores.

Rollouts are short, so that a run has enough updates in a few million steps.
"""

from typing import Any

_CLASSIC: dict[str, Any] = {
    "total_timesteps": 4_000_000,
    "num_envs": 2048,
    "num_steps": 8,
    "num_epochs": 2,
    "num_minibatches": 32,
    "gae_lambda": 0.92,
}
_MINATAR = _CLASSIC | {
    "num_envs": 1024,
    "num_minibatches": 16,
    "critic": "shared",
    "hidden_sizes": (128, 128),
    "activation": "relu",
    "learning_rate": 2.5e-3,
    "gae_lambda": 0.85,
    "ent_coef": 0.04,
}
_MINATAR_CNN = _MINATAR | {"actor": "cnn", "hidden_sizes": (64,)}

GPU_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": _CLASSIC
    | {"total_timesteps": 1_050_000, "num_minibatches": 8, "learning_rate": 5e-3},
    "Acrobot-v1": _CLASSIC
    | {"learning_rate": 1e-2, "gamma": 0.995, "gae_lambda": 0.85, "ent_coef": 0.03},
    "MountainCar-v0": _CLASSIC | {"learning_rate": 4.5e-3, "gamma": 0.995, "ent_coef": 0.008},
    "Pendulum-v1": _CLASSIC
    | {
        "total_timesteps": 2_050_000,
        "num_steps": 16,
        "activation": "relu",
        "learning_rate": 2e-3,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "ent_coef": 0.01,
        "log_std_init": 0.0,
    },
    "MountainCarContinuous-v0": _CLASSIC
    | {
        "total_timesteps": 8_000_000,
        "num_steps": 64,  # with 16, the policy can collapse to one that never reaches the goal
        "num_epochs": 1,
        "num_minibatches": 128,
        "learning_rate": 8e-3,
        "gamma": 0.9999,
        "gae_lambda": 0.99,
        "ent_coef": 0.02,
        "log_std_init": -0.2,
    },
    "Asterix-MinAtar": _MINATAR_CNN
    | {"total_timesteps": 2_000_000, "num_steps": 4, "num_minibatches": 8, "gae_lambda": 0.55},
    "Breakout-MinAtar": _MINATAR
    | {"total_timesteps": 5_000_000, "num_steps": 16, "learning_rate": 3e-3, "ent_coef": 0.02},
    "Freeway-MinAtar": _MINATAR_CNN
    | {"total_timesteps": 2_500_000, "gamma": 0.97, "ent_coef": 0.03},
    "SpaceInvaders-MinAtar": _MINATAR
    | {
        "total_timesteps": 10_000_000,
        "num_steps": 16,
        "learning_rate": 2e-3,
        "gamma": 0.995,
        "gae_lambda": 0.9,
        "ent_coef": 0.01,
    },
    "Seaquest-MinAtar": _MINATAR
    | {"total_timesteps": 2_000_000, "num_minibatches": 8, "gae_lambda": 0.8},
}
