"""The optional suites: whether their presets learn, and speed beside Brax's own PPO.

python benchmarks/suites.py learn [NAME ...] [--seeds N]
python benchmarks/suites.py speed [NAME ...]
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import evaluate_random_policy, select_names

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs.suite_presets import SUITE_PRESETS

# The other tasks must beat the random policy by many standard errors.
TARGETS = {
    "brax/inverted_pendulum": 950,
    "playground/CartpoleBalance": 900,
    "jaxmarl/overcooked": 220,
    "gymnasium/Acrobot-v1": -100,
    "gymnasium/HalfCheetah-v5": 1443,
}
# Against a random player, moving first and moving second: the highest rate of losses, and the
# lowest of wins.
GAME_TARGETS = {"pgx/tic_tac_toe": (0.01, 0.0), "pgx/connect_four": (1.0, 0.95)}
GAME_COUNT = 10_000
TRAINING_SEED = 2027  # tuning used 0
MIN_STANDARD_ERRORS = 10
EPISODE_COUNT, EVALUATION_SEED = 64, 1000

# Environments; Ant is sized for a GPU. Both trainers get the same sizes, networks and normaliser.
SPEED_TASKS = {"brax/inverted_pendulum": 256, "playground/CartpoleBalance": 256, "brax/ant": 4096}
NUM_STEPS, NUM_MINIBATCHES, NUM_EPOCHS = 20, 8, 4
HIDDEN_SIZES, LEARNING_RATE, ENTROPY = (64, 64), 3e-4, 0.01
ROUND_COUNT, UPDATES_PER_ROUND = 3, 20


def check_learning(name: str, seed_count: int) -> bool:
    """Train a preset, print its score beside a random policy's, and return whether it passed."""
    config = ppo.Config(env=name, **SUITE_PRESETS[name])
    passed = True
    for seed in range(TRAINING_SEED, TRAINING_SEED + seed_count):
        start, cpu_start = time.perf_counter(), time.process_time()
        policy = jax.block_until_ready(ppo.train(jax.random.key(seed), config)).policy
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        key, deterministic = jax.random.key(EVALUATION_SEED), name in TARGETS
        if name in GAME_TARGETS:
            passed &= check_games(name, ppo.evaluate(key, policy, config, GAME_COUNT).returns)
            continue
        evaluation = ppo.evaluate(key, policy, config, EPISODE_COUNT, deterministic)
        returns, extras = evaluation.returns, evaluation.extras
        random_returns = evaluate_random_policy(EVALUATION_SEED, policy, config, EPISODE_COUNT)
        standard_error = np.sqrt((returns.var() + random_returns.var()) / EPISODE_COUNT)
        target = TARGETS.get(name, random_returns.mean() + MIN_STANDARD_ERRORS * standard_error)
        passed &= bool(returns.mean() >= target)
        print(
            f"{name} seed {seed}: {returns.mean():.2f}, random {random_returns.mean():.2f}, "
            f"target {target:.2f}; {seconds:.0f} s, {cpu_seconds:.0f} CPU-s",
            *(f"{entry}={values.mean():.2f}" for entry, values in extras.items()),
            flush=True,
        )
    return passed


def check_games(name: str, returns: np.ndarray) -> bool:
    by_player = returns.reshape(-1, 2)
    losses, wins = (by_player < 0).mean(0), (by_player > 0).mean(0)
    print(f"{name}, moving first and second: wins {wins}, losses {losses}", flush=True)
    max_losses, min_wins = GAME_TARGETS[name]
    return bool(losses.max() < max_losses and wins.min() > min_wins)


def time_purejaxppo(name: str, steps: int) -> list[float]:
    """The timestamps before the first round of `steps` steps, and after each."""
    config = ppo.Config(
        env=name,
        total_timesteps=steps * (1 + ROUND_COUNT),
        num_envs=SPEED_TASKS[name],
        num_steps=NUM_STEPS,
        num_minibatches=NUM_MINIBATCHES,
        num_epochs=NUM_EPOCHS,
        hidden_sizes=HIDDEN_SIZES,
        activation="swish",
        learning_rate=LEARNING_RATE,
        anneal_lr=False,
        ent_coef=ENTROPY,
    )
    timestamps = [time.perf_counter()]
    state = ppo.init(jax.random.key(0), config)
    for _ in range(1 + ROUND_COUNT):
        state = jax.block_until_ready(ppo.advance(state, config, UPDATES_PER_ROUND)).state
        timestamps.append(time.perf_counter())
    return timestamps


def time_brax(name: str, steps: int) -> list[float]:
    from brax.training.agents.ppo import networks, train

    wrap_env = None
    if name.startswith("playground/"):
        from mujoco_playground import wrapper

        wrap_env = wrapper.wrap_for_brax_training
    # Brax 0.14 calls this, which JAX has removed.
    jax.device_put_replicated = replicate_tree
    timestamps = [time.perf_counter()]
    train.train(
        envs.resolve(name).env,
        num_timesteps=steps * (1 + ROUND_COUNT),
        episode_length=1000,
        wrap_env_fn=wrap_env,
        num_envs=SPEED_TASKS[name],
        unroll_length=NUM_STEPS,
        num_minibatches=NUM_MINIBATCHES,
        batch_size=SPEED_TASKS[name] // NUM_MINIBATCHES,
        num_updates_per_batch=NUM_EPOCHS,
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=HIDDEN_SIZES,
            value_hidden_layer_sizes=HIDDEN_SIZES,
        ),
        learning_rate=LEARNING_RATE,
        entropy_cost=ENTROPY,
        discounting=0.99,
        clipping_epsilon=0.2,
        max_grad_norm=0.5,
        normalize_observations=True,
        num_evals=2 + ROUND_COUNT,
        run_evals=False,
        progress_fn=lambda *_: timestamps.append(time.perf_counter()),
    )
    return timestamps


def replicate_tree(tree: Any, devices: list[Any]) -> Any:
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    copies = jax.tree.map(lambda x: jnp.stack([x] * len(devices)), tree)
    return jax.device_put(copies, jax.NamedSharding(mesh, jax.P("i")))


TRAINERS = {"purejaxppo": time_purejaxppo, "brax": time_brax}


def measure_trainer(trainer: str, name: str) -> dict[str, float]:
    """Compile time is the first round, set-up included, minus the median of the others."""
    envs.resolve(name)
    steps = UPDATES_PER_ROUND * SPEED_TASKS[name] * NUM_STEPS
    first, *later = (end - start for start, end in pairwise(TRAINERS[trainer](name, steps)))
    median_seconds = statistics.median(later)
    return {"steps_per_second": steps / median_seconds, "compile_seconds": first - median_seconds}


def compare_speeds(name: str) -> None:
    for trainer in TRAINERS:
        command = [sys.executable, __file__, "speed", name, "--trainer", trainer]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        measurements = json.loads(output.splitlines()[-1])
        print(
            f"{name} {trainer}: {measurements['steps_per_second']:,.0f} steps/s, "
            f"compiles in {measurements['compile_seconds']:.1f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["learn", "speed"])
    parser.add_argument("names", nargs="*", help="tasks; all by default")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--trainer", choices=TRAINERS, help="time only this one, in this process")
    args = parser.parse_args()
    known = SUITE_PRESETS if args.check == "learn" else SPEED_TASKS
    failed = []
    for name in select_names(args.names, known):
        if args.check == "learn":
            failed += [] if check_learning(name, args.seeds) else [name]
        elif args.trainer:
            print(json.dumps(measure_trainer(args.trainer, name)))
        else:
            compare_speeds(name)
    if failed:
        sys.exit(f"below target: {', '.join(failed)}")


if __name__ == "__main__":
    main()
