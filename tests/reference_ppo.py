"""A plain PPO in float64 that shares no code with the package, only the names of its parameters.

Arrays of samples are [L, S, ...]: S sequences of L steps. Without memory, L is 1 in a minibatch.

The loss has kinks, at relu and at the two clips, where the gradient is discontinuous. If the
argument of one is within rounding error of zero, both sides are correct results. So `update`
reports these kinks, and takes the other side at those that it is asked to flip.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

ADAM_EPSILON = 1e-5
KINK_MARGIN = 3e-5
MAX_FLIPS = 4
# The error of a float32 gradient, as a fraction of the largest element of the network's gradient.
GRADIENT_ERROR = 1e-5


class Kink(NamedTuple):
    step: int
    index: int  # among all arguments of `Branches.is_positive` in that gradient step
    distance: float


class Branches:
    """Evaluates the conditions of one loss, and records each one's distance from its kink."""

    def __init__(self, flipped_indices=()):
        self.flipped_indices, self.distances = flipped_indices, [jnp.zeros(0)]

    def is_positive(self, x):
        offset = sum(map(len, self.distances))
        self.distances.append(abs(x).ravel())
        is_flipped = jnp.isin(offset + jnp.arange(x.size), jnp.asarray(self.flipped_indices))
        return (x > 0) ^ is_flipped.reshape(x.shape)

    def apply_relu(self, x):
        return jnp.where(self.is_positive(x), x, 0.0)


def apply_dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def reshape_kernel(kernel, window):
    """From [window * window * inputs, outputs] to [height, width, inputs, outputs]."""
    return kernel.reshape(window, window, -1, kernel.shape[1])


def apply_convolutions(layers, x, branches):
    """MinAtar's layer, or from 36 pixels on Nature DQN's, on images [B, H, W, C]."""
    windows_and_strides = [(3, 1)]
    if min(x.shape[1:3]) >= 36:
        windows_and_strides = [(8, 4), (4, 2), (3, 1)]
        x = jnp.pad(x, [(0, 0), *((0, (4 - side) % 8) for side in x.shape[1:3]), (0, 0)])
    for name, (window, stride) in zip(sorted(layers), windows_and_strides, strict=True):
        kernel, axes = reshape_kernel(layers[name]["kernel"], window), ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, [stride] * 2, "VALID", dimension_numbers=axes)
        x = branches.apply_relu(x + layers[name]["bias"])
    return x


def step_gru(layers, carry, x):
    (hidden,) = carry
    reset_x, update_x, candidate_x = jnp.split(apply_dense(layers["input"], x), 3, -1)
    reset_h, update_h, candidate_h = jnp.split(apply_dense(layers["hidden"], hidden), 3, -1)
    reset, update = jax.nn.sigmoid(reset_x + reset_h), jax.nn.sigmoid(update_x + update_h)
    return jnp.stack([(1 - update) * jnp.tanh(candidate_x + reset * candidate_h) + update * hidden])


def step_lstm(layers, carry, x):
    hidden, cell = carry
    gates = apply_dense(layers["input"], x) + apply_dense(layers["hidden"], hidden)
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, -1)
    cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jnp.stack([jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell])


# Each cell's step, and the number of arrays in its carry [arrays, S, memory_size].
CELLS = {"gru": (step_gru, 1), "lstm": (step_lstm, 2)}


def compute_features(config, params, obs, carry, episode_start, branches):
    """Return features [L, S, F], and the carry after each step [arrays, L, S, memory_size]."""
    x = obs.reshape(-1, *obs.shape[2:])
    if "cnn" in params["torso"]:
        x = apply_convolutions(params["torso"]["cnn"], x, branches)
    x = x.reshape(*episode_start.shape, -1)
    activate = {"tanh": jnp.tanh, "relu": branches.apply_relu}[config.activation]
    for _, layer in sorted(params["torso"]["mlp"].items()):
        x = activate(apply_dense(layer, x))
    if config.memory is None:
        return x, None

    def step(carry, inputs):
        x, start = inputs
        carry = CELLS[config.memory][0](params["memory"], jnp.where(start[:, None], 0, carry), x)
        return carry, carry

    carries = jax.lax.scan(step, carry, (x, episode_start))[1].swapaxes(0, 1)
    return carries[0], carries


def apply_networks(config, params, obs, memory, episode_start, branches=None):
    """Return the actor's head [L, S, A], values [L, S], and each network's carries."""
    features, carries, branches = {}, {}, branches or Branches()
    for role, carry in memory.items():
        features[role], carries[role] = compute_features(
            config, params[role], obs, carry, episode_start, branches
        )
    value = apply_dense(params["critic"]["head"], features.get("critic", features["actor"]))
    return apply_dense(params["actor"]["head"], features["actor"]), value[..., 0], carries


def compute_categorical_terms(logits, old_logits, action):
    """Return the action's log probability ratio, the entropy and KL(old || new)."""
    new, old = jax.nn.log_softmax(logits), jax.nn.log_softmax(old_logits)
    log_ratio = jnp.take_along_axis(new - old, action[..., None], -1)[..., 0]
    return log_ratio, -(jnp.exp(new) * new).sum(-1), (jnp.exp(old) * (old - new)).sum(-1)


def compute_gaussian_terms(mean, std, old_mean, old_std, action):
    log_ratio = norm.logpdf(action, mean, std) - norm.logpdf(action, old_mean, old_std)
    kl = jnp.log(std / old_std) + (old_std**2 + (old_mean - mean) ** 2) / (2 * std**2) - 0.5
    return log_ratio.sum(-1), jnp.log(std * np.sqrt(2 * np.pi * np.e)).sum(), kl.sum(-1)


def compute_surrogate(ratio, advantage, is_outside, clip_eps):
    """The paper's min(r A, clip(r) A), with its branch made explicit."""
    clipped = 1 + jnp.sign(ratio - 1) * clip_eps
    return jnp.where(is_outside & ((ratio - 1) * advantage > 0), clipped, ratio) * advantage


def has_one_gradient_norm(config):
    return config.critic == "shared" or config.grad_norm_scope == "global"


def compute_loss(config, params, old_params, batch, memory, flipped_indices):
    obs, episode_start, action, old_head, old_value, advantage, target = batch
    branches = Branches(flipped_indices)
    head, value, _ = apply_networks(config, params, obs, memory, episode_start, branches)
    if "log_std" in params["actor"]:
        std, old_std = (jnp.exp(p["actor"]["log_std"]) for p in (params, old_params))
        log_ratio, entropy, kl = compute_gaussian_terms(head, std, old_head, old_std, action)
    else:
        log_ratio, entropy, kl = compute_categorical_terms(head, old_head, action)

    if config.normalize_advantage and config.advantage_scope == "minibatch":
        advantage = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)  # as in PyTorch
    ratio = jnp.exp(log_ratio)
    surrogate, is_outside = ratio * advantage, jnp.zeros(ratio.shape, bool)
    if config.clip_eps is not None:
        is_outside = branches.is_positive(abs(ratio - 1) - config.clip_eps)
        surrogate = compute_surrogate(ratio, advantage, is_outside, config.clip_eps)

    error = (value - target) ** 2
    if config.vf_clip is not None:
        change = value - old_value
        clipped_error = (old_value + jnp.sign(change) * config.vf_clip - target) ** 2
        is_clipped = branches.is_positive(abs(change) - config.vf_clip)
        is_larger = branches.is_positive(clipped_error - error)
        error = jnp.where(is_clipped & is_larger, clipped_error, error)

    loss = -surrogate.mean() + config.vf_coef * error.mean() - config.ent_coef * entropy.mean()
    metrics = {
        "policy_loss": -surrogate.mean(),
        "value_loss": error.mean(),
        "entropy": entropy.mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": is_outside.mean(),
    }
    return loss + (config.kl_coef or 0) * kl.mean(), (metrics, jnp.concatenate(branches.distances))


def compute_advantages(delta, done, discount):
    advantage, following = np.zeros(delta.shape), 0
    for t in reversed(range(len(delta))):
        advantage[t] = following = delta[t] + discount * ~done[t] * following
    return advantage


def find_episode_starts(previous_done, done):
    return np.concatenate([previous_done[None], done[:-1]])


def compute_delta(reward, value, next_value, rollout, gamma):
    return reward + gamma * ~rollout.terminated * next_value - value


def split_minibatches(permutations, minibatch_count):
    return [rows for epoch in permutations for rows in np.split(epoch, minibatch_count)]


def convert_to_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64) if x.dtype.kind == "f" else x, tree)


def merge_time(x, axis=0):
    """From [T, N] to [1, T * N], starting at `axis`."""
    return x.reshape(*x.shape[:axis], 1, -1, *x.shape[axis + 2 :])


@dataclasses.dataclass(frozen=True)
class History:
    """What one update passes to the next, apart from the parameters."""

    memory: dict
    done: np.ndarray  # [N], at the last step
    discounted_return: np.ndarray  # [N]
    observations: tuple = ()  # [T * N, ...] for each update
    returns: tuple = ()  # [N] for each step
    adam_moments: dict = dataclasses.field(default_factory=dict)


class Outcome(NamedTuple):
    params: dict
    tolerances: dict  # for each parameter: GRADIENT_ERROR, as Adam's steps amplify it
    metrics: dict
    kinks: list[Kink]
    history: History


class ReferencePPO:
    def __init__(self, config):
        self.config = config
        self.apply_networks = jax.jit(functools.partial(apply_networks, config))
        loss = functools.partial(compute_loss, config)
        self.compute_gradient = jax.jit(jax.grad(loss, has_aux=True))

    def create_history(self):
        config, carry = self.config, None
        if config.memory is not None:
            carry = np.zeros((CELLS[config.memory][1], config.num_envs, config.memory_size))
        roles = ["actor"] if config.critic == "shared" else ["actor", "critic"]
        done, discounted_return = np.ones(config.num_envs, bool), np.zeros(config.num_envs)
        return History(dict.fromkeys(roles, carry), done, discounted_return)

    def scale_observations(self, obs, history, reset_obs):
        if not self.config.normalize_obs:
            return obs
        samples = np.concatenate(history.observations or [reset_obs])
        mean, variance = samples.mean(0), samples.var(0) * (1 if history.observations else 4**2)
        if self.config.actor == "cnn":
            mean, variance = mean.mean((0, 1)), variance.mean((0, 1)) + mean.var((0, 1))
        return np.clip((obs - mean) / np.sqrt(variance), -10, 10)

    def compute_reward_unit(self, history):
        if not self.config.normalize_reward:
            return 1.0
        return max(np.std(history.returns), abs(np.mean(history.returns)) / 8)

    def record_rollout(self, history, rollout, carries):
        returns, discounted_return = list(history.returns), history.discounted_return
        for reward, done in zip(rollout.reward, rollout.done, strict=True):
            returns.append(self.config.gamma * discounted_return + reward)
            discounted_return = returns[-1] * ~done
        return dataclasses.replace(
            history,
            memory=jax.tree.map(lambda x: x[:, -1], carries),
            done=rollout.done[-1],
            discounted_return=discounted_return,
            observations=(*history.observations, np.concatenate(rollout.obs)),
            returns=tuple(returns),
        )

    def update(self, history, params, rollout, permutations, flips=()):
        """Run one update from `params`, taking the other side of the kinks in `flips`."""
        with jax.enable_x64():
            params, rollout = convert_to_float64((params, rollout))
            batch, next_history, metrics = self.create_batch(history, params, rollout)
            outcome = self.run_epochs(history, params, batch, permutations, flips)
        next_history = dataclasses.replace(next_history, adam_moments=outcome.history.adam_moments)
        return outcome._replace(metrics=outcome.metrics | metrics, history=next_history)

    def create_batch(self, history, params, rollout):
        config, episode_start = self.config, find_episode_starts(history.done, rollout.done)
        obs, next_obs = (
            self.scale_observations(x, history, rollout.obs[0])
            for x in (rollout.obs, rollout.next_obs)
        )
        head, value, carries = jax.device_get(
            self.apply_networks(params, obs, history.memory, episode_start)
        )
        # Each `next_obs` continues its own episode, from the carry after its step.
        memory = jax.tree.map(lambda x: merge_time(x, axis=1)[:, 0], carries)
        no_start = np.zeros((1, value.size), bool)
        next_value = self.apply_networks(params, merge_time(next_obs), memory, no_start)[1]
        next_value = np.asarray(next_value).reshape(value.shape)

        history = self.record_rollout(history, rollout, carries)
        reward = rollout.reward / self.compute_reward_unit(history)
        delta = compute_delta(reward, value, next_value, rollout, config.gamma)
        advantage = compute_advantages(delta, rollout.done, config.gamma * config.gae_lambda)
        target = value + advantage
        metrics = {"explained_variance": 1 - advantage.var() / target.var()}
        if config.normalize_advantage and config.advantage_scope == "rollout":
            advantage = (advantage - advantage.mean()) / advantage.std()
        batch = [obs, episode_start, rollout.sample, head, value, advantage, target]
        return batch if config.memory else [merge_time(x) for x in batch], history, metrics

    def run_epochs(self, history, old_params, batch, permutations, flips):
        config, update_index = self.config, len(history.observations)
        annealing = 1 - update_index / config.num_updates
        learning_rates = {
            "actor": annealing * config.learning_rate,
            "critic": annealing * (config.critic_learning_rate or config.learning_rate),
        }
        paths, structure = jax.tree.flatten_with_path(old_params)
        roles, weights = [path[0].key for path, _ in paths], [leaf for _, leaf in paths]
        networks = np.array(["both" if has_one_gradient_norm(config) else role for role in roles])
        moments, tolerances = dict(history.adam_moments), [0.0] * len(weights)
        minibatches, kinks, rows = split_minibatches(permutations, config.num_minibatches), [], []

        for step, indices in enumerate(minibatches):
            flipped = [kink.index for kink in flips if kink.step == step]
            gradients, (metrics, distances) = jax.device_get(
                self.compute_gradient(
                    structure.unflatten(weights),
                    old_params,
                    *jax.tree.map(
                        lambda x, indices=indices: x[:, indices], (batch, history.memory)
                    ),
                    np.array(flipped + [-1] * (MAX_FLIPS - len(flipped))),
                )
            )
            near = np.flatnonzero((distances > 0) & (distances < KINK_MARGIN))
            kinks += [Kink(step, index, distances[index]) for index in near]
            gradients = jax.tree.leaves(gradients)
            squares = np.array([np.square(gradient).sum() for gradient in gradients])
            maxima = np.array([abs(gradient).max() for gradient in gradients])
            rows.append(metrics | {"grad_norm": np.sqrt(squares.sum())})

            count = update_index * len(minibatches) + step + 1
            for i, (role, gradient) in enumerate(zip(roles, gradients, strict=True)):
                in_network = networks == networks[i]
                gradient_norm, limit = np.sqrt(squares[in_network].sum()), config.max_grad_norm
                factor = 1 if limit is None else limit / max(gradient_norm, limit)
                first, second = moments.get(i, (0, 0))
                first = 0.9 * first + 0.1 * factor * gradient
                second = 0.999 * second + 0.001 * (factor * gradient) ** 2
                moments[i] = first, second
                gain = learning_rates[role] / (np.sqrt(second / (1 - 0.999**count)) + ADAM_EPSILON)
                weights[i] = weights[i] - gain * first / (1 - 0.9**count)
                tolerances[i] += gain * GRADIENT_ERROR * factor * maxima[in_network].max()

        metrics = {name: np.mean([row[name] for row in rows]) for name in rows[0]}
        history = dataclasses.replace(history, adam_moments=moments)
        return Outcome(*map(structure.unflatten, (weights, tolerances)), metrics, kinks, history)
