"""Sets a workload up for purejaxppo or for Rejax, as `train(key)` and `score(outcome)`."""

from collections.abc import Callable
from typing import Any

import jax
from workloads import Workload

import purejaxppo as ppo

Trainer = tuple[Callable[[jax.Array], Any], Callable[[Any], float]]
EPISODES = 128


def vmap_over_seeds(train: Callable[[jax.Array], Any], seeds: int) -> Callable[[jax.Array], Any]:
    if seeds == 1:
        return train
    return jax.jit(lambda key: jax.vmap(train)(jax.random.split(key, seeds)))


def create_purejaxppo_trainer(workload: Workload, all_cores: bool, **changes: Any) -> Trainer:
    """With `all_cores`, seeds go through `sweep` and a large run is split over the devices."""
    if all_cores and workload.seeds == 1:
        most = 2 if workload.split == "networks" else jax.device_count()
        changes |= {"num_devices": min(most, jax.device_count()), "split": workload.split}
    config = workload.config(**changes)
    ppo.train.eval_shape  # noqa: B018  (imports it now, so that this does not count as compiling)

    def score(result: Any) -> float:
        policy = result.policy[0] if workload.seeds > 1 else result.policy
        return evaluate_purejaxppo(policy, config)

    if all_cores and workload.seeds > 1:
        sweep, options = ppo.sweep, {"eval_episodes": 0, "progress": False}
        return lambda key: sweep(key, config, num_seeds=workload.seeds, **options).results[0], score
    return vmap_over_seeds(lambda key: ppo.train(key, config), workload.seeds), score


def evaluate_purejaxppo(policy: Any, config: Any) -> float:
    """The mean return with sampled actions."""
    played = ppo.evaluate(jax.random.key(1), policy, config, EPISODES, deterministic=False)
    return float(played.returns.mean())


def create_rejax_agent(
    name: str, total_timesteps: int, activation: str, hidden_sizes: Any = (64, 64), **settings: Any
) -> Any:
    """Rejax's PPO, with no evaluation."""
    import gymnax
    import rejax
    from gymnax.wrappers import LegacyStepAPIWrapper

    class Copyable(LegacyStepAPIWrapper):
        def __deepcopy__(self, memo: Any) -> "Copyable":
            return self

    env, params = gymnax.make(name)
    return rejax.PPO.create(
        env=Copyable(env),
        env_params=params,
        agent_kwargs={"activation": activation, "hidden_layer_sizes": hidden_sizes},
        max_grad_norm=0.5,
        total_timesteps=total_timesteps,
        eval_freq=total_timesteps,
        skip_initial_evaluation=True,
        **settings,
    ).replace(eval_callback=lambda *_: ())


def evaluate_rejax(agent: Any, state: Any) -> jax.Array:
    """The mean return with sampled actions."""
    from rejax.evaluate import evaluate

    act, env, params = agent.make_act(state), agent.env, agent.env_params
    limit = params.max_steps_in_episode
    return evaluate(act, jax.random.key(1), env, params, EPISODES, limit)[1].mean()


def add_convolution(agent: Any) -> Any:
    """Put purejaxppo's convolution for small images in front of Rejax's MLPs."""
    import flax.linen as nn
    from rejax import networks

    class Torso(networks.MLP):
        @nn.compact
        def __call__(self, obs: jax.Array) -> jax.Array:
            return super().__call__(nn.relu(nn.Conv(16, (3, 3), padding="VALID")(obs)))

    class Actor(networks.DiscretePolicy):
        def setup(self) -> None:
            self.features = Torso(self.hidden_layer_sizes, self.activation)
            self.action_logits = nn.Dense(self.action_dim)

    class Critic(Torso):
        @nn.compact
        def __call__(self, obs: jax.Array) -> jax.Array:
            return nn.Dense(1)(super().__call__(obs))[:, 0]

    layers = agent.actor.hidden_layer_sizes, agent.actor.activation
    return agent.replace(actor=Actor(agent.actor.action_dim, *layers), critic=Critic(*layers))


def create_rejax_trainer(workload: Workload) -> Trainer:
    network = (workload.activation, workload.hidden_sizes)
    agent = create_rejax_agent(
        workload.env, workload.steps_per_run, *network, **workload.get_shared_settings()
    )

    agent = add_convolution(agent) if workload.network == "cnn" else agent

    def score(state: Any) -> float:
        state = jax.tree.map(lambda x: x[0], state) if workload.seeds > 1 else state
        return float(evaluate_rejax(agent, state))

    return vmap_over_seeds(jax.jit(lambda key: agent.train(key)[0]), workload.seeds), score
