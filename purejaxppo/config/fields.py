"""The `Config` fields that are also command-line flags. This module loads without JAX.

A field's declaration is its only one: the annotation holds its check (`bool`, `Literal` and `None`
imply theirs) and the docstring is its help. A float field is traced, swept and scheduled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from purejaxppo.config import checks
from purejaxppo.config.checks import check_float, check_integer

AUTO_UPDATES = 500
MAX_EPISODES = 1_000_000  # run in parallel

Count = Annotated[int, check_integer]  # bounded by `limits.check_run_size`
Real = Annotated[float, check_float]
NonNegative = Annotated[float, partial(check_float, low=0)]
Fraction = Annotated[float, partial(check_float, low=0, high=1)]
Threshold = Annotated[float, checks.check_threshold]
ObservationKeys = Annotated[tuple[str, ...], checks.check_observation_keys]
NetworkModule = Annotated[Callable[..., object], checks.check_network_module]
CustomDistribution = Annotated[object, checks.check_action_head]
CustomValueHead = Annotated[object, checks.check_value_head]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Settings:
    total_timesteps: Count | Literal["auto"] = "auto"
    """Environment steps to train for, rounded down to full rollouts; auto is 500 rollouts."""
    num_envs: Annotated[int, partial(check_integer, high=100_000_000)] = 16
    """Environments stepped in parallel."""
    num_steps: Count = 128
    """Steps of each environment in one rollout."""
    num_epochs: Annotated[int, partial(check_integer, high=10_000)] = 4
    """Passes over each rollout."""
    num_minibatches: Count = 8
    """Gradient steps in one pass."""
    learning_rate: NonNegative = 3e-4
    """The optimiser's step size."""
    critic_learning_rate: NonNegative | None = None
    """The critic's own step size; None follows learning_rate."""
    anneal_lr: bool = True
    """Decay the learning rates linearly to zero over the run."""
    gamma: Fraction = 0.99
    """The discount."""
    gae_lambda: Fraction = 0.95
    """0 gives TD(0) advantages, 1 Monte Carlo ones."""
    clip_eps: Threshold | None = 0.2
    """The probability ratio is clipped to 1 +/- this; None disables clipping."""
    kl_coef: NonNegative | None = None
    """Weight of the penalty on the KL from the rollout's policy."""
    kl_target: Threshold | None = None
    """Adapt the KL penalty so that each update has this KL."""
    kl_stop: Threshold | None = None
    """End an update once a minibatch's approximate KL exceeds this."""
    vf_coef: NonNegative = 0.5
    """Weight of the value loss."""
    vf_clip: Threshold | None = None
    """Clip each value's change in the value loss to this, in scaled reward units."""
    ent_coef: Real = 0.0
    """Weight of the entropy bonus."""
    max_grad_norm: Threshold | None = 0.5
    """Maximum global norm of the actor's gradient, and of the critic's."""
    grad_norm_scope: Literal["network", "global"] = "network"
    """Apply max_grad_norm to each network, or to both together as CleanRL and SB3 do."""
    normalize_advantage: bool = True
    """Standardise advantages."""
    advantage_scope: Literal["rollout", "minibatch"] = "rollout"
    """Standardise advantages over each rollout, or over each minibatch as CleanRL and SB3 do."""
    normalize_obs: bool = True
    """Standardise observations by their running statistics."""
    normalize_reward: bool = True
    """Divide rewards by the running deviation of the discounted return."""
    bootstrap_truncation: bool | Literal["auto"] = "auto"
    """Bootstrap the value at a time limit; auto does unless the limit is part of the task."""
    num_evals: Annotated[int, partial(check_integer, low=0, high=MAX_EPISODES)] = 0
    """Evaluations spaced evenly over the run."""
    episodes_per_eval: Annotated[int, partial(check_integer, high=MAX_EPISODES)] = 32
    """Episodes in each of those evaluations."""
    hidden_sizes: Annotated[tuple[int, ...], checks.check_layer_sizes] = (64, 64)
    """Widths of the built-in networks' dense layers."""
    activation: Literal["tanh", "relu", "elu", "gelu", "swish"] = "tanh"
    """Activation of the built-in networks' dense layers."""
    actor: Literal["mlp", "cnn"] | NetworkModule = "mlp"
    """The actor's network."""
    critic: Literal["mlp", "cnn", "shared"] | NetworkModule = "mlp"
    """The critic's network; shared puts a second head on the actor's."""
    actor_inputs: ObservationKeys | None = None
    """Keys of a dict observation that the actor sees; None is all that are not privileged."""
    critic_inputs: ObservationKeys | None = None
    """Keys of a dict observation that the critic sees; None is all."""
    centralized_critic: bool = False
    """With several agents, give the critic the world state (MAPPO); otherwise IPPO."""
    num_opponents: Annotated[int, partial(check_integer, low=0, high=10_000)] = 0
    """In a turn-based game, past policies to keep; they play in half of the environments."""
    opponent_interval: Count = 10
    """Updates between the copies of the policy that become opponents."""
    memory: Literal["gru", "lstm"] | NetworkModule | None = None
    """A recurrent cell between each network and its head."""
    memory_size: Annotated[int, partial(check_integer, high=checks.MAX_WIDTH)] = 128
    """Width of the built-in cells."""
    distribution: (
        Literal["auto", "categorical", "gaussian", "state_dependent_gaussian", "beta"]
        | CustomDistribution
    ) = "auto"
    """The distribution of actions; auto is categorical or gaussian."""
    value_head: Literal["scalar", "hl_gauss"] | CustomValueHead = "scalar"
    """The critic's output: a number, or a histogram that is trained by classification."""
    log_std_init: Real = -0.5
    """Initial log standard deviation of continuous actions, whose bounds count as -1 and 1."""
    squash_actions: bool = False
    """Keep continuous actions in bounds by tanh instead of clipping."""
    matmul_dtype: Literal["float32", "bfloat16"] = "float32"
    """Type in which the built-in dense layers multiply; weights and sums stay float32."""
    backend: Literal["auto", "xla", "fused"] = "auto"
    """Train through fused GPU kernels or plain XLA; auto uses the kernels where they apply."""
    num_devices: Annotated[int, partial(check_integer, high=65_536)] = 1
    """Devices to split the run over."""
    split: Literal["envs", "networks"] = "envs"
    """What the devices divide: the environments, averaging their gradients, or the two networks."""

    @property
    def rollout_size(self) -> int:
        """Environment steps in one update."""
        return self.num_envs * self.num_steps

    @property
    def clips_networks_together(self) -> bool:
        """Whether `max_grad_norm` limits one norm over the actor's and the critic's gradients."""
        return self.critic == "shared" or self.grad_norm_scope == "global"

    @property
    def normalizes_minibatches(self) -> bool:
        """Whether advantages are standardised in each minibatch, which relates its samples."""
        return self.normalize_advantage and self.advantage_scope == "minibatch"

    @property
    def env_shares(self) -> int:
        """Number of shards that the environments are divided into."""
        return self.num_devices if self.split == "envs" else 1

    @property
    def num_updates(self) -> int:
        """Updates in the run."""
        if self.total_timesteps == "auto":
            return AUTO_UPDATES
        return self.total_timesteps // self.rollout_size
