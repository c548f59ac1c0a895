"""Settings for tasks of the optional suites that learn in minutes on a CPU, as `Config` fields."""

from typing import Any

_GRID_WORLD = {"num_envs": 64, "num_steps": 32, "learning_rate": 2e-3, "ent_coef": 0.01}
_AGENTS = {
    "total_timesteps": 2_000_000,
    "num_envs": 64,
    "num_steps": 32,
    "num_epochs": 2,
    "num_minibatches": 4,
    "learning_rate": 2e-3,
    "ent_coef": 0.01,
}
_OVERCOOKED = _AGENTS | {"num_envs": 16, "num_steps": 128, "learning_rate": 1e-3}
_BOARD_GAME = {
    "total_timesteps": 2_000_000,
    "num_envs": 256,
    "num_steps": 16,
    "num_epochs": 2,
    "hidden_sizes": (128, 128),
    "activation": "relu",
    "learning_rate": 2e-3,
    "gae_lambda": 0.7,
    "ent_coef": 0.2,  # with less, both players repeat a few games and learn no others
}

SUITE_PRESETS: dict[str, dict[str, Any]] = {
    "brax/inverted_pendulum": {
        "total_timesteps": 400_000,
        "num_envs": 32,
        "num_steps": 64,
        "learning_rate": 1e-3,
    },
    "playground/CartpoleBalance": {
        "total_timesteps": 1_000_000,
        "num_envs": 32,
        "num_steps": 128,
        "num_epochs": 8,
        "learning_rate": 1e-3,
    },
    "jumanji/Knapsack-v1": {
        "total_timesteps": 1_000_000,
        "num_envs": 128,
        "num_steps": 32,
        "num_epochs": 2,
        "learning_rate": 2e-3,
        "gamma": 0.9,
        "gae_lambda": 0.5,
        "hidden_sizes": (128,),
    },
    "craftax/Craftax-Classic-Symbolic-v1": {
        "total_timesteps": 500_000,
        "num_envs": 64,
        "num_steps": 32,
        "num_epochs": 3,
        "learning_rate": 1.5e-3,
        "gae_lambda": 0.8,
        "ent_coef": 0.01,
        "normalize_obs": False,  # already between 0 and 1, and rare features would be amplified
    },
    "navix/Navix-DoorKey-Random-5x5-v0": _GRID_WORLD | {"total_timesteps": 250_000},
    "xminigrid/MiniGrid-DoorKey-6x6": _GRID_WORLD | {"total_timesteps": 500_000, "num_epochs": 2},
    "jaxmarl/overcooked": _OVERCOOKED,
    "jaxmarl/overcooked/cramped_room": _OVERCOOKED,
    "jaxmarl/MPE_simple_spread_v3": _AGENTS | {"num_steps": 26, "gamma": 0.9, "gae_lambda": 0.8},
    "jaxmarl/SMAX/3m": _AGENTS
    | {
        "total_timesteps": 1_500_000,
        "ent_coef": 0.04,
        "activation": "relu",
        "centralized_critic": True,
    },
    "pgx/tic_tac_toe": _BOARD_GAME | {"learning_rate": 3e-3, "gamma": 1.0},
    "pgx/connect_four": _BOARD_GAME
    | {"total_timesteps": 6_000_000, "gamma": 0.9, "ent_coef": 0.25},
    "gymnasium/Acrobot-v1": {"total_timesteps": 300_000, "learning_rate": 1e-3},
    "gymnasium/HalfCheetah-v5": {
        "total_timesteps": 1_000_000,
        "num_epochs": 10,
        "num_minibatches": 16,
        "learning_rate": 5e-4,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "log_std_init": -1.0,
    },
}
