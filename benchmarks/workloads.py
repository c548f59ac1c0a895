"""The work that the speed benchmarks give to each trainer."""

from dataclasses import dataclass
from typing import Any

NETWORK_FIELDS = {"mlp": {}, "cnn": {"actor": "cnn", "critic": "cnn"}, "gru": {"memory": "gru"}}


@dataclass(frozen=True)
class Workload:
    """Two separate networks, 4 epochs, float32, no normalisers, no evaluation."""

    env: str
    num_envs: int
    num_steps: int
    num_minibatches: int
    updates: int
    activation: str = "tanh"
    hidden_sizes: tuple[int, ...] = (64, 64)
    learning_rate: float = 1e-3
    seeds: int = 1
    network: str = "mlp"  # or "cnn" or "gru", which come with the MLP of `hidden_sizes`
    split: str = "envs"  # what the cores divide after tune_cpu(), if there is one seed

    @property
    def steps_per_run(self) -> int:
        return self.updates * self.num_envs * self.num_steps

    @property
    def steps(self) -> int:
        return self.seeds * self.steps_per_run

    def get_shared_settings(self) -> dict[str, Any]:
        """The settings that purejaxppo and Rejax call by the same names."""
        names = ("num_envs", "num_steps", "num_minibatches", "learning_rate")
        settings = {name: getattr(self, name) for name in names}
        return settings | {"num_epochs": 4, "ent_coef": 0.01}

    def config(self, **changes: Any) -> Any:
        import purejaxppo as ppo

        return ppo.Config(
            env=self.env,
            total_timesteps=self.steps_per_run,
            activation=self.activation,
            hidden_sizes=self.hidden_sizes,
            normalize_obs=False,
            normalize_reward=False,
            **NETWORK_FIELDS[self.network] | self.get_shared_settings() | changes,
        )


WORKLOADS = {
    "classic": Workload("CartPole-v1", 4, 128, 4, updates=300, split="networks"),
    "sweep": Workload("CartPole-v1", 4, 128, 4, updates=20, seeds=64),
    "wide": Workload("CartPole-v1", 2048, 32, 16, updates=10),
    "minatar": Workload("Breakout-MinAtar", 64, 128, 8, 25, activation="relu"),
}

GPU_WORKLOADS = {
    "classic": Workload("CartPole-v1", 4, 128, 4, updates=200),
    "sweep": Workload("CartPole-v1", 4, 128, 4, updates=200, seeds=64),
    "sweep2048": Workload("CartPole-v1", 4, 128, 4, updates=50, seeds=2048),
    "sweep2048-500k": Workload("CartPole-v1", 4, 128, 4, updates=977, seeds=2048),
    "wide": Workload("CartPole-v1", 2048, 32, 16, updates=100),
    "wide65536": Workload("CartPole-v1", 65536, 32, 16, updates=30),
    "minatar": Workload("Breakout-MinAtar", 64, 128, 8, 60, activation="relu"),
    "minatar128": Workload("Breakout-MinAtar", 64, 128, 8, 15, activation="relu", seeds=128),
    "bignet": Workload("Pendulum-v1", 4096, 32, 16, 30, "swish", (256, 256, 256)),
    "pendulum128": Workload("Pendulum-v1", 64, 128, 8, 60, hidden_sizes=(128, 128)),
    "cnn": Workload("Breakout-MinAtar", 1024, 32, 16, 30, "relu", (128,), network="cnn"),
    "gru": Workload("CartPole-v1", 1024, 32, 8, 30, network="gru"),
}

# Other shapes, to check that the speed carries over.
OTHER_WORKLOADS = {
    "pendulum": Workload("Pendulum-v1", 100, 50, 5, updates=60),
    "acrobot": Workload("Acrobot-v1", 24, 100, 6, 40, "relu", (96, 96, 96), split="networks"),
    "invaders": Workload("SpaceInvaders-MinAtar", 48, 80, 4, 15, "relu", (200,)),
    "reacher": Workload("Reacher-misc", 600, 20, 4, 4, "tanh", (256, 256)),
    "catch": Workload("Catch-bsuite", 10, 60, 3, 60, "tanh", (48, 48), seeds=12),
}
