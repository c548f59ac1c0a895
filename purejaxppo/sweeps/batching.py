"""Trains as one program all settings whose configs differ only in leaves."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from purejaxppo import envs
from purejaxppo.algorithm.metrics import Evaluation, Metrics
from purejaxppo.algorithm.sharding import Devices
from purejaxppo.algorithm.state import Result, State
from purejaxppo.config.limits import MAX_RUNS
from purejaxppo.config.pytree import Config
from purejaxppo.distributed import to_local
from purejaxppo.loop.evaluation import evaluate
from purejaxppo.loop.initialization import init
from purejaxppo.loop.input_checks import check_training_inputs
from purejaxppo.loop.reseeding import reseed
from purejaxppo.loop.training import advance_up_to, evaluate_if_due
from purejaxppo.policy import Policy
from purejaxppo.runtime.blocks import advance_in_blocks, get_block_length
from purejaxppo.runtime.driver import MAX_CHUNK_UPDATES
from purejaxppo.support.trees import PyTree, flatten_with_names, select_tree
from purejaxppo.sweeps.layout import Layout, count_bytes, estimate_memory, get_device_memory

# The minibatch rows, summed over the runs that one core vmaps, at this many hidden units or more.
# Smaller networks fit more rows in the cache, and need them to amortise each kernel's overhead.
CPU_MAX_ROWS, CPU_UNITS = 4096, 128
# Fractions of an accelerator's memory. States and metrics are held twice while a chunk runs.
STATE_FRACTION, WORK_FRACTION = 0.2, 0.5
EVALUATION_STREAM = 2**31 - 1  # far from the keys that `init` splits off a run's key

type Checkpoint = tuple[State, Metrics] | None
"""What one setting has trained so far, on the host, as [seeds, ...]."""
type Varied = dict[int, PyTree]
"""The leaves of `Config` that differ between settings, [settings, ...] by leaf index."""


def plan_batches(
    configs: Sequence[Config],
    saved: Sequence[Checkpoint],
    keys: jax.Array,
    eval_episodes: int,
    *,
    indices: Iterable[int] | None = None,
    can_split: bool = True,
    checks_inputs: bool = True,
) -> list["RunBatch"]:
    """Group the settings `indices`, or all, into batches. Tracing raises for a bad config."""
    batches = []
    for members, config, varied in _group_by_program(configs, saved, indices):
        if checks_inputs and saved[members[0]] is None:
            _check_inputs(config, varied)
        max_runs, max_width = _get_limits(config, keys[0], eval_episodes)
        size = max(1, max_runs // len(keys)) if can_split else len(members)
        for rows in (slice(start, start + size) for start in range(0, len(members), size)):
            own = {index: values[rows] for index, values in varied.items()}
            batches.append(RunBatch(members[rows], config, own, saved, keys, max_width))
    return batches


def check_settings(configs: Sequence[Config]) -> None:
    """As `check_training_inputs`, for many configs."""
    for _, config, varied in _group_by_program(configs, [None] * len(configs), None):
        _check_inputs(config, varied)


class RunBatch:
    """Every seed of the settings `indices`. Its trees are [layout.size, ...], setting-major."""

    def __init__(
        self,
        indices: list[int],
        config: Config,
        varied: Varied,
        saved: Sequence[Checkpoint],
        keys: jax.Array,
        max_width: int,
    ) -> None:
        self.indices, self.seed_count, self.run_count = indices, len(keys), len(indices) * len(keys)
        envs.resolve(config.env).check_run_count(self.run_count)
        self.config, self._capacity = config, min(config.num_updates, MAX_CHUNK_UPDATES)
        self._saved = [checkpoint for index in indices if (checkpoint := saved[index])]
        self.updates_done = self._saved[0][1].episodes.shape[-1] if self._saved else 0
        self.layout = Layout.plan(self.run_count, _count_devices(config), max_width)
        self.block_length = get_block_length(config, self.layout.per_device)
        self._keys = self.layout.shard(np.tile(keys, (len(indices), 1)))
        self._varied = self._shard_by_setting(varied)
        if not self._saved:  # raise before any batch compiles; JAX keeps the traces
            state = _map_runs.eval_shape(*self._bind(init, self._keys))
            capacity = self.block_length or self._capacity
            _map_runs.eval_shape(*self._bind(_advance, state, capacity), np.int32(0))

    def start(self) -> tuple[State, Metrics | None]:
        """Return the state to train from, and the metrics so far."""
        if (saved := self.concatenate_checkpoints()) is None:
            return self._shard_envs(_map_runs(*self._bind(init, self._keys))), None
        state, metrics = self.layout.shard(saved)
        return self._shard_envs(state), metrics

    def concatenate_checkpoints(self) -> Checkpoint:
        """Return what the settings had trained before this batch, on the host, as [runs, ...]."""
        return jax.tree.map(_concatenate, *self._saved) if self._saved else None

    def advance(self, state: State, count: ArrayLike, _capacity: int) -> Result:
        """As `advance_up_to`, with a whole run's capacity, so that all rungs share a trace.

        The result's config is that of the first setting.
        """

        def advance_runs(state: State, count: ArrayLike, capacity: int) -> Result:
            state, metrics = _map_runs(*self._bind(_advance, state, capacity), count)
            return Result(state, metrics, self.config)

        def evaluate_runs(state: State) -> State:
            return self._shard_envs(_map_runs(*self._bind(evaluate_if_due, state)))

        blocks = (advance_runs, evaluate_runs, self.config, self.block_length)
        return advance_in_blocks(*blocks, state, count, self._capacity)

    def evaluate(self, policy: Policy, episode_count: int) -> Evaluation:
        """Run fresh episodes [runs, episodes], from the same initial states for every setting."""
        runs = (self._keys, self.layout.shard(policy))
        return self.fetch_runs(_map_runs(*self._bind(_evaluate, runs, episode_count)))

    def set_fields(self, fields: dict[str, np.ndarray]) -> None:
        """Give float fields new values [settings] from the next chunk on, without recompiling."""
        names, dtype = list(flatten_with_names(self.config)), jnp.result_type(float)
        varied = {names.index(name): values.astype(dtype) for name, values in fields.items()}
        self._varied = self._varied | self._shard_by_setting(varied)

    def clone_settings(self, state: State, parents: np.ndarray, rng: jax.Array) -> State:
        """Give the setting at each position the runs at `parents[position]`, on the devices."""
        sources = np.arange(self.layout.size)
        by_setting = sources[: self.run_count].reshape(-1, self.seed_count)
        sources[: self.run_count] = by_setting[parents].ravel()
        key_data = np.asarray(jax.random.key_data(rng))  # on the host, for all processes' devices
        return self._shard_envs(_clone_runs(self.layout, state, sources, key_data))

    def fetch_result(self, result: Result) -> Result:
        return Result(*self.fetch_runs((result.state, result.metrics)), self.config)

    def fetch_runs[T](self, tree: T) -> T:
        """Copy `tree` to the host, without the padding."""
        return jax.tree.map(lambda x: x[: self.run_count], jax.device_get(to_local(tree)))

    def _shard_by_setting(self, varied: Varied) -> Varied:
        positions = np.arange(self.run_count) // self.seed_count
        return self.layout.shard({index: values[positions] for index, values in varied.items()})

    def _shard_envs(self, state: State) -> State:
        if self.config.num_devices == 1:
            return state
        return Devices.from_config(self.config).shard_state(state)

    def _bind(self, function: Callable[..., PyTree], batched: PyTree, *static: int) -> PyTree:
        """Return the leading arguments of `_map_runs`."""
        layout = self.layout
        if get_device_memory() is None and function is not _advance:
            layout = layout._replace(width=1)  # too brief to repay the compilation of a vmap
        return function, static, layout, (batched, self._varied), self.config


def broadcast_tree[T](tree: T, count: int) -> T:
    """Give every leaf a leading axis, as `vmap` does, without copying it."""

    def broadcast_leaf(leaf: PyTree) -> PyTree:
        if _is_key(leaf):
            return jnp.broadcast_to(leaf, (count, *leaf.shape))
        return np.broadcast_to(np.asarray(leaf, jnp.result_type(leaf)), (count, *np.shape(leaf)))

    return jax.tree.map(broadcast_leaf, tree)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _map_runs(
    function: Callable[..., PyTree],
    static: tuple[int, ...],
    layout: Layout,
    runs: PyTree,
    *shared: PyTree,
) -> PyTree:
    """Stack `function(run, config, *arguments, *static)`; `shared` is `(config, *arguments)`."""

    def apply(run: PyTree, shared: PyTree) -> PyTree:
        (run, varied), (config, *arguments) = run, shared
        return function(run, _replace_leaves(config, varied), *arguments, *static)

    return layout.map(apply, runs, shared)


@functools.partial(jax.jit, static_argnums=0)
def _clone_runs(layout: Layout, state: State, sources: jax.Array, rng: jax.Array) -> State:
    """Replace each run by the run at its index in `sources`. A copy gets a new seed."""
    state = jax.tree.map(lambda x: x[sources], state)
    is_copy = sources != jnp.arange(len(sources))
    seeds = select_tree(is_copy, reseed(state, rng).seed, state.seed)
    return layout.constrain(state.replace(seed=seeds))


def _advance(
    state: State, config: Config, count: ArrayLike, capacity: int
) -> tuple[State, Metrics]:
    result = advance_up_to(state, config, count, capacity)
    return result.state, result.metrics


def _evaluate(run: PyTree, config: Config, episode_count: int) -> Evaluation:
    key, policy = run
    return evaluate(jax.random.fold_in(key, EVALUATION_STREAM), policy, config, episode_count)


def _group_by_program(
    configs: Sequence[Config], saved: Sequence[Checkpoint], indices: Iterable[int] | None
) -> Iterator[tuple[list[int], Config, Varied]]:
    """Yield the indices of each group, its first config, and the leaves in which they differ."""
    groups: dict[Hashable, dict[int, list[PyTree]]] = {}
    for index in range(len(configs)) if indices is None else indices:
        leaves, structure = jax.tree.flatten((configs[index], saved[index]))
        types = [(getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves]
        groups.setdefault((structure, *types), {})[index] = leaves
    for group in groups.values():
        config = jax.device_get(configs[next(iter(group))])
        leaf_count = len(jax.tree.leaves(config))
        yield list(group), config, _stack_varied_leaves(list(group.values()), leaf_count)


def _check_inputs(config: Config, varied: Varied) -> None:
    """Check all settings of one program at once."""

    def check_setting(varied: Varied) -> None:
        check_training_inputs(_replace_leaves(config, varied))

    (jax.vmap(check_setting) if varied else check_setting)(varied)


def _get_limits(config: Config, key: jax.Array, eval_episodes: int) -> tuple[int, int]:
    """Return how many runs a batch may hold, and how many of them a device may vmap."""
    if envs.resolve(config.env).runs_on_host:  # each run of a batch keeps its own environments
        return 1, 1
    if (memory := get_device_memory()) is None:
        row_count = CPU_MAX_ROWS * max(1, CPU_UNITS // max(sum(config.hidden_sizes), 8))
        return MAX_RUNS, max(1, row_count * config.num_minibatches // config.rollout_size)

    def train_and_evaluate(key: jax.Array, config: Config) -> PyTree:
        capacity = min(config.num_updates, MAX_CHUNK_UPDATES)
        state, metrics = _advance(init(key, config), config, np.int32(0), capacity)
        run = (key, state.policy)
        return state, metrics, _evaluate(run, config, eval_episodes) if eval_episodes else None

    program = jax.make_jaxpr(train_and_evaluate)(key, config)
    state_bytes, work_bytes = count_bytes(program.out_avals), estimate_memory(program.jaxpr)
    max_runs = int(STATE_FRACTION * memory * _count_devices(config) / state_bytes)
    return max_runs, max(1, int(WORK_FRACTION * memory / work_bytes))


def _count_devices(config: Config) -> int:
    """Runs are distributed unless they shard their own environments, or step them on the host."""
    is_local = config.num_devices > 1 or envs.resolve(config.env).runs_on_host
    return 1 if is_local else jax.device_count()


def _stack_varied_leaves(rows: list[list[PyTree]], leaf_count: int) -> Varied:
    """Stack those of the first `leaf_count` columns of `rows` whose values differ."""
    varied = {}
    for index in range(leaf_count):
        values = [row[index] for row in rows]
        first = values[0]
        if not all(x is first or (np.isscalar(x) and x == first) for x in values):
            dtype = jnp.result_type(first)
            varied[index] = jnp.stack(values) if _is_key(first) else np.array(values, dtype)
    return varied


def _replace_leaves(config: Config, varied: Varied) -> Config:
    leaves, structure = jax.tree.flatten(config)
    return jax.tree.unflatten(structure, [varied.get(i, leaf) for i, leaf in enumerate(leaves)])


def _is_key(leaf: PyTree) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)  # which NumPy cannot hold


def _concatenate(*arrays: PyTree) -> PyTree:
    return (jnp if _is_key(arrays[0]) else np).concatenate(arrays)
