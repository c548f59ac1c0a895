"""Tuned settings for gymnax's tasks, as `Config` fields. docs/presets.md has their scores."""

from typing import Any

_SWING_UP = {
    "total_timesteps": 1_000_000,
    "num_envs": 32,
    "num_steps": 64,
    "learning_rate": 4.5e-3,
    "gamma": 0.995,
    "gae_lambda": 0.92,
    "ent_coef": 0.008,
}
_SMALL = {
    "total_timesteps": 300_000,
    "num_envs": 64,
    "num_steps": 32,
    "num_epochs": 2,
    "num_minibatches": 4,
    "learning_rate": 3e-3,
    "gae_lambda": 0.9,
    "ent_coef": 0.01,
}
_LONGER = _SMALL | {"total_timesteps": 1_000_000}
_RECURRENT = _LONGER | {"memory": "gru", "memory_size": 32, "hidden_sizes": (32,)}
_BANDIT = _RECURRENT | {"num_steps": 100, "gae_lambda": 0.5}
_ARCADE = {
    "total_timesteps": 2_000_000,
    "num_envs": 64,
    "num_steps": 64,
    "num_epochs": 2,
    "actor": "cnn",
    "critic": "shared",
    "hidden_sizes": (64,),
    "activation": "relu",
    "learning_rate": 2.5e-3,
    "gae_lambda": 0.8,
    "ent_coef": 0.04,
}

GYMNAX_PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "total_timesteps": 100_000,
        "num_steps": 32,
        "num_minibatches": 2,
        "learning_rate": 5e-3,
        "gae_lambda": 0.92,
    },
    "Acrobot-v1": _SWING_UP,
    "MountainCar-v0": _SWING_UP,
    "Pendulum-v1": {
        "total_timesteps": 250_000,
        "num_envs": 32,
        "num_steps": 32,
        "num_epochs": 8,
        "num_minibatches": 4,
        "activation": "relu",
        "learning_rate": 7e-4,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "ent_coef": 0.01,
        "log_std_init": 0.0,
    },
    "MountainCarContinuous-v0": {
        "total_timesteps": 250_000,
        "learning_rate": 4e-3,
        "gamma": 0.9999,  # discounting would reward speed, which raises the action cost
        "gae_lambda": 0.97,
        "ent_coef": 0.02,
    },
    "Asterix-MinAtar": _ARCADE | {"gae_lambda": 0.55},
    "Breakout-MinAtar": {
        "total_timesteps": 5_000_000,
        "num_envs": 64,
        "hidden_sizes": (128, 128),
        "activation": "relu",
        "learning_rate": 1.5e-3,
        "gamma": 0.997,  # with a short horizon, runs stall before the first wall is cleared
        "gae_lambda": 0.97,
        "ent_coef": 0.01,
    },
    "Freeway-MinAtar": _ARCADE | {"gamma": 0.97, "gae_lambda": 0.85, "ent_coef": 0.03},
    "SpaceInvaders-MinAtar": {
        "total_timesteps": 10_000_000,
        "num_steps": 500,
        "num_epochs": 3,
        "hidden_sizes": (128, 128),
        "activation": "relu",
        "learning_rate": 1.2e-3,
        "gamma": 0.995,
        "ent_coef": 0.008,
    },
    "Seaquest-MinAtar": _ARCADE | {"total_timesteps": 1_000_000},
    "Catch-bsuite": _SMALL,
    "DeepSea-bsuite": _LONGER | {"num_envs": 256, "learning_rate": 1e-3, "ent_coef": 0.05},
    "DiscountingChain-bsuite": _SMALL
    | {"num_envs": 32, "num_steps": 100, "gamma": 1.0, "gae_lambda": 1.0},
    "MemoryChain-bsuite": _RECURRENT | {"total_timesteps": 300_000},
    "UmbrellaChain-bsuite": _SMALL,
    "BernoulliBandit-misc": _BANDIT,
    "FourRooms-misc": _LONGER,
    "FrozenLake-misc": _SMALL,
    "GaussianBandit-misc": _BANDIT | {"ent_coef": 0.05},
    "MetaMaze-misc": _RECURRENT,
    "PointRobot-misc": _RECURRENT,
    "Pong-misc": _SMALL | {"total_timesteps": 500_000},
    "Reacher-misc": _LONGER | {"gamma": 0.95},
    "Snake-misc": _ARCADE | {"total_timesteps": 1_000_000, "ent_coef": 0.06},
    "Swimmer-misc": _LONGER
    | {"num_envs": 16, "num_steps": 128, "num_epochs": 4, "learning_rate": 1.5e-3, "gamma": 0.97},
}
