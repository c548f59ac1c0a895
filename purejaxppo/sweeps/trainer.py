"""Trains a sweep's settings batch by batch, and keeps what each has reached on the host."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from purejaxppo import envs
from purejaxppo.algorithm.state import Result
from purejaxppo.config.pytree import Config
from purejaxppo.envs.host.lifetime import Owner
from purejaxppo.loop.training import describe_backend
from purejaxppo.runtime.driver import Advance, train_in_chunks
from purejaxppo.runtime.host_chunks import bind_host_envs
from purejaxppo.runtime.progress import Progress
from purejaxppo.sweeps.batching import Checkpoint, RunBatch, broadcast_tree, plan_batches
from purejaxppo.sweeps.lazy_list import LazyList
from purejaxppo.sweeps.lineage import Lineage
from purejaxppo.sweeps.result import SweepResult, attach_lineage
from purejaxppo.sweeps.scores import score_runs
from purejaxppo.sweeps.search import Search
from purejaxppo.sweeps.storage import SweepDirectory

# A larger sweep closes a host's environments between rungs, since each may have many processes.
MAX_PAUSED_RUNS = 32


class Options(NamedTuple):
    """The arguments of `sweep` that its search and its retraining share."""

    metric: str
    eval_episodes: int
    checkpoint_seconds: float
    progress: Progress


class Scheduler(Protocol):
    """Decides what trains when. Its decisions depend only on the key and on what is saved."""

    def check_search(self, search: Search) -> None:
        """Raise if this scheduler cannot run `search`."""

    def count_steps(self, search: Search) -> int:
        """Return the environment steps of all settings together, for one seed."""

    def run_search(self, rng: jax.Array, trainer: "Trainer") -> None:
        """Train until every setting has its score in `trainer`."""


class FullBudget:
    """The default scheduler, which trains every setting to its end."""

    def check_search(self, search: Search) -> None:
        pass

    def count_steps(self, search: Search) -> int:
        return sum(config.num_updates * config.rollout_size for config in search.configs)

    def run_search(self, rng: jax.Array, trainer: "Trainer") -> None:
        for batch in trainer.plan_batches(range(len(trainer.configs))):
            trainer.finish_batch(batch)


class Trainer:
    """A sweep in progress. Its sequences are by setting; a scheduler updates the public ones."""

    def __init__(
        self, search: Search, keys: jax.Array, options: Options, store: SweepDirectory | None
    ) -> None:
        self.search, self.options, self._keys, self._store = search, options, keys, store
        count = len(search.configs)
        saved: list[Checkpoint] = store.resume_settings(search.configs) if store else [None] * count
        self.saved = LazyList[Checkpoint](
            functools.partial(saved.__getitem__, i) for i in range(count)
        )
        self.configs = list(search.configs)
        self.scores = np.full((count, len(keys)), np.nan)
        self.rungs: list[int] | None = None
        self.lineage: Lineage | None = None
        self._counted_updates = np.zeros(count, int)
        self._has_diverged = np.zeros(self.scores.shape, bool)
        for index, checkpoint in enumerate(saved):
            self._has_diverged[index] = checkpoint[0].divergence.update if checkpoint else False
        self._backends: set[str] = set()
        self._owners = contextlib.ExitStack()  # of each batch's environments on the host
        self._get_owner = functools.cache(lambda _index: self._owners.enter_context(Owner()))
        self._is_new = not any(saved)
        if store and not self._is_new:
            options.progress.write(f"resuming {store.path}{store.describe_unverified()}")

    def run(self, rng: jax.Array, scheduler: Scheduler) -> SweepResult:
        """Train and score the settings as `scheduler` decides, and save the scores."""
        search, seed_count, progress = self.search, len(self._keys), self.options.progress
        with self._owners, progress.track(seed_count * scheduler.count_steps(search)):
            scheduler.run_search(rng, self)
        results = LazyList(
            functools.partial(_create_result, self.saved, index, config)
            for index, config in enumerate(self.configs)
        )
        result = SweepResult(
            search.settings,
            search.configs,
            results,
            self.scores,
            self.options.metric,
            variants=search.variants,
            rungs=self.rungs,
        )
        if self._store:
            self._store.save_scores(result)
        if diverged := self._has_diverged.sum():
            progress.write(f"{diverged} of {self.scores.size} runs diverged, and count as failures")
        return attach_lineage(result, self.lineage)

    def read_saved_lineage(self) -> Lineage | None:
        return self._store.resume_lineage() if self._store else None

    def plan_batches(self, indices: Sequence[int], can_split: bool = True) -> list[RunBatch]:
        """Group the settings `indices`. With `can_split`, each batch fits the devices' memory."""
        progress, eval_episodes = self.options.progress, self.options.eval_episodes
        with progress.time_compilation():
            batches = plan_batches(
                self.search.configs,
                self.saved,
                jax.random.key_data(self._keys),
                eval_episodes,
                indices=indices,
                can_split=can_split,
                checks_inputs=self._is_new,  # a directory resumes with the inputs that it has
            )
        if progress.show:
            for backend in sorted({describe_backend(x.config) for x in batches} - self._backends):
                progress.write(f"backend: {backend}")
                self._backends.add(backend)
        return batches

    def train_batch(self, batch: RunBatch, stop: int) -> None:
        """Train `batch` until it has made `stop` updates."""
        if batch.updates_done < stop:
            self._keep(batch, self._train(batch, stop, batch.advance))
        else:
            self._count_skipped(batch, stop, is_counted_by_driver=False)

    def finish_batch(
        self, batch: RunBatch, advance: Advance | None = None, alignment: int | None = None
    ) -> None:
        """Train `batch` to its end, and score it.

        `advance` replaces `batch.advance`. No chunk crosses a multiple of `alignment` updates.
        """
        result = self._train(batch, batch.config.num_updates, advance or batch.advance, alignment)
        episode_count = self.options.eval_episodes
        evaluation = batch.evaluate(result.policy, episode_count) if episode_count else None
        scores = score_runs(result, self.options.metric, evaluation)
        self.scores[batch.indices] = scores.reshape(-1, batch.seed_count)
        self._keep(batch, result)

    def _train(
        self, batch: RunBatch, stop: int, advance: Advance, alignment: int | None = None
    ) -> Result:
        """Return the result on the host, [runs, ...]."""
        progress, store = self.options.progress, self._store

        def save(result: Result) -> None:
            assert store is not None
            self._keep(batch, batch.fetch_result(result))
            results = {i: _create_result(self.saved, i, self.configs[i]) for i in batch.indices}
            store.save_settings(results, self.lineage)

        with progress.time_compilation() if not batch.updates_done else contextlib.nullcontext():
            state, metrics = batch.start()
        self._count_skipped(batch, stop, is_counted_by_driver=batch.updates_done < stop)
        if metrics is not None and batch.updates_done == stop:
            return batch.fetch_result(Result(state, metrics, batch.config))
        if store:
            store.mark_unfinished()
        env, owner = envs.resolve(batch.config.env), self._get_owner(batch.indices[0])
        result = train_in_chunks(
            *bind_host_envs(owner, env, advance, state),
            metrics,
            stop,
            progress=progress,
            save=save if store else None,
            checkpoint_seconds=self.options.checkpoint_seconds,
            callback_every=alignment,
            run_count=batch.run_count,
            block_length=batch.block_length,
            overlap=not env.runs_on_host,
        )
        if stop == batch.config.num_updates or self.scores.size > MAX_PAUSED_RUNS:
            owner.close()
        return batch.fetch_result(result)

    def _count_skipped(self, batch: RunBatch, stop: int, is_counted_by_driver: bool) -> None:
        """Count saved updates once. The driver counts all of them, also those of earlier rungs."""
        updates = (0 if is_counted_by_driver else stop) - self._counted_updates[batch.indices]
        self.options.progress.skip(
            int(updates.sum()) * batch.seed_count * batch.config.rollout_size
        )
        self._counted_updates[batch.indices] = stop

    def _keep(self, batch: RunBatch, result: Result) -> None:
        self._has_diverged[batch.indices] = np.reshape(result.diverged, (-1, batch.seed_count))
        for position, index in enumerate(batch.indices):
            rows = slice(position * batch.seed_count, (position + 1) * batch.seed_count)
            self.saved.set_factory(index, _slice_checkpoint, result, rows)


def _slice_checkpoint(result: Result, rows: slice) -> Checkpoint:
    return jax.tree.map(operator.itemgetter(rows), (result.state, result.metrics))


def _create_result(saved: Sequence[Checkpoint], index: int, config: Config) -> Result:
    """Return a setting's result, like that of `train` vmapped over the seeds."""
    checkpoint = saved[index]
    assert checkpoint is not None
    state, metrics = checkpoint
    return Result(state, metrics, broadcast_tree(config, len(state)))
