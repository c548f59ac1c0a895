import contextlib
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sweep_problem import CONFIG, GRID, SEEDS, sweep

import purejaxppo as ppo
from purejaxppo.runtime.progress import Progress
from purejaxppo.support.trees import flatten_with_names
from purejaxppo.sweeps import batching, layout
from purejaxppo.sweeps.layout import Layout

KEYS = np.asarray(jax.random.split(jax.random.PRNGKey(0), SEEDS))


@pytest.fixture(scope="module")
def swept():
    return sweep()


@contextlib.contextmanager
def record_events(event):
    """Collect the names of the functions that JAX traces ("jaxpr_trace") or compiles."""
    names = []

    def record(name, _seconds, fun_name="", **_):
        if event in name:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def get_learned_arrays(result):
    return flatten_with_names((result.policy.params, result.metrics))


def assert_same_runs(first, second, **tolerance):
    for one, other in zip(first, second, strict=True):
        for name, values in get_learned_arrays(one).items():
            np.testing.assert_allclose(
                values, get_learned_arrays(other)[name], **{"rtol": 0} | tolerance
            )


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir() if file.name != ".lock"}


def plan_grid(grid, config=CONFIG):
    configs = [config.replace(**setting) for setting in grid]
    return batching.plan_batches(configs, [None] * len(configs), KEYS, eval_episodes=4)


class SigintProgress(Progress):
    def advance(self, *arguments):
        super().advance(*arguments)
        signal.raise_signal(signal.SIGINT)


def test_scores_are_evaluated_returns_and_diverged_runs_rank_last(swept):
    np.testing.assert_array_equal(swept.scores, [[-6] * 3, [np.nan] * 3, [15] * 3] * 2)
    table = swept.table()
    assert table["setting"].tolist() == [2, 5, 0, 3, 1, 4]
    assert table["diverged"].tolist() == [0, 0, 0, 0, 3, 3]
    assert swept.best == CONFIG.replace(learning_rate=1e-3, env_params={"reward": 2.5})


@pytest.mark.parametrize("setting", [0, 5])
def test_each_run_matches_train_with_the_same_seed(swept, setting):
    keys = jax.random.split(jax.random.key(0), SEEDS)
    alone = [ppo.train(key, swept.configs[setting]) for key in keys]
    assert_same_runs(swept.results[setting], alone, atol=1e-4, rtol=1e-4)
    run = swept.results[setting][2]
    assert run.config == swept.configs[setting]
    assert run.policy.act(np.ones(2)) == alone[2].policy.act(np.ones(2))


def test_settings_are_evaluated_on_the_same_episodes():
    luck = sweep(metric="luck").scores
    assert len(set(luck[0])) == SEEDS
    np.testing.assert_array_equal(luck[0], luck[5])


def test_a_minus_ranks_the_lowest_first_and_failures_still_last():
    table = sweep(metric="-return").table()
    assert table["iqm"].tolist() == [-6, -6, 15, 15, np.inf, np.inf]


def test_without_evaluation_the_last_training_episodes_count(swept):
    unevaluated = sweep(eval_episodes=0, metric="luck")
    # Episodes of 6 steps end in the updates 2, 3 and 5, of 4 steps each.
    last = swept.results[0].metrics.extras["luck"][:, 4]
    np.testing.assert_allclose(unevaluated.scores[0], last, rtol=1e-6)


def test_new_values_and_seeds_neither_trace_nor_compile(swept):
    grid = {"learning_rate": [0.1, 0.2], "env_params.reward": [1.0, 2.0, 3.0]}
    with record_events("jaxpr_trace") as traced, record_events("backend_compile") as compiled:
        again = sweep(seed=1, grid=grid)
    assert traced == compiled == []
    assert again.scores[:, 0].tolist() == [6, 12, 18] * 2


def test_each_static_setting_has_its_own_batch():
    grid = [{"gamma": g, "clip_eps": c} for g in (0.5, 0.9) for c in (0.1, None, 0.2)]
    assert [batch.indices for batch in plan_grid(grid)] == [[0, 2, 3, 5], [1, 4]]


def test_settings_that_a_kill_left_at_different_updates_resume_apart(swept):
    state, metrics = swept.results[0].state, swept.results[0].metrics
    ahead, behind = ((state, jax.tree.map(lambda x, n=n: x[:, :n], metrics)) for n in (4, 2))
    batches = batching.plan_batches(swept.configs[:4], [ahead, ahead, behind, None], KEYS, 0)
    assert [(b.indices, b.updates_done) for b in batches] == [([0, 1], 4), ([2], 2), ([3], 0)]


def test_a_static_grid_with_a_config_that_splits_its_environments():
    result = sweep(grid={"env_params.width": [3]}, config=CONFIG.replace(num_devices=2))
    assert result.scores.tolist() == [[6] * SEEDS]
    assert result.results[0].state.workers.episode.obs.shape == (SEEDS, 2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"gamma": [0.9, 1.5]}}, "gamma must be between 0 and 1"),
        ({"grid": {"num_minibatches": [1, 3]}}, "do not divide"),
        ({"grid": {"env_params.rewad": [1.0]}}, "did you mean 'reward'"),
        ({"grid": {"loss": [ppo.ppo_loss, lambda *_: 0.0]}}, "loss must return"),
        ({"metric": "retrun"}, "did you mean 'return'"),
        ({"num_seeds": 0}, "num_seeds must be at least 1"),
        ({"eval_episodes": -1}, "eval_episodes must be at least 0"),
        ({"config": GRID}, "must be a Config"),
    ],
)
def test_invalid_input_raises_before_anything_compiles(options, message):
    refusal = pytest.raises((TypeError, ValueError), match=message)
    with record_events("backend_compile") as compiled, refusal:
        sweep(**options)
    assert not [name for name in compiled if "map_runs" in name]


def test_progress_counts_the_runs_and_reports_divergence(swept, capsys):
    sweep(progress=True)
    shown = capsys.readouterr().err
    assert "100%  720/720 steps" in shown
    assert "6 of 18 runs diverged" in shown


def test_ctrl_c_in_a_batch_resumes_to_the_same_bits(swept, tmp_path, monkeypatch, request):
    monkeypatch.setattr("purejaxppo.runtime.driver.CHUNK_SECONDS", 0)
    # A job that a shell started in the background ignores Ctrl-C.
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, outer))
    with pytest.raises(KeyboardInterrupt):
        sweep(directory=tmp_path, progress=SigintProgress(show=False))
    unfinished = ppo.load_sweep(tmp_path)
    assert 0 < unfinished.results[0].metrics.episodes.shape[1] < CONFIG.num_updates
    assert unfinished.scores[2].tolist() == [15] * SEEDS

    with record_events("backend_compile") as compiled:
        resumed = sweep(directory=tmp_path)
    assert not [name for name in compiled if "map_runs" in name]
    assert_same_runs(resumed.results, swept.results)
    np.testing.assert_array_equal(resumed.scores, swept.scores)


def test_a_finished_sweep_reopens_and_is_ranked_anew_without_training(swept, tmp_path):
    sweep(directory=tmp_path)
    opened = ppo.load_sweep(tmp_path)
    assert repr(opened) == repr(swept)
    assert_same_runs(opened.results, swept.results)
    assert opened.best.learning_rate == pytest.approx(1e-3)
    assert len(ppo.load(tmp_path / "setting-2.safetensors", CONFIG)) == SEEDS

    progress = Progress(show=False)
    assert sweep(directory=tmp_path, metric="length", progress=progress).scores[0, 0] == 6
    assert progress.steps_per_second is None
    assert ppo.load_sweep(tmp_path).metric == "length"


def test_a_larger_budget_trains_on_also_with_fewer_devices(swept, tmp_path, monkeypatch):
    sweep(directory=tmp_path)
    monkeypatch.setattr(batching, "_count_devices", lambda _: 1)
    longer = sweep(directory=tmp_path, config=CONFIG.replace(total_timesteps=56), eval_episodes=0)
    metrics = longer.results[0].metrics
    assert metrics.timesteps[0].tolist() == list(range(8, 57, 8))
    np.testing.assert_array_equal(metrics.value_loss[:, :5], swept.results[0].metrics.value_loss)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was"),
        ({"num_seeds": 4}, "num_seeds was 3 and is now 4"),
        ({"config": CONFIG.replace(gamma=0.5)}, "gamma was 0.99 and is now 0.5"),
        ({"config": CONFIG.replace(total_timesteps=8)}, "can only grow"),
        ({"grid": GRID | {"learning_rate": [1e-3]}}, "grid.learning_rate was"),
        ({"grid": dict(reversed(GRID.items()))}, "learning_rate was 0.001 and is now 0.01"),
    ],
)
def test_another_sweep_is_refused_and_nothing_is_overwritten(swept, tmp_path, change, message):
    sweep(directory=tmp_path)
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match=message):
        sweep(directory=tmp_path, **change)
    assert read_files(tmp_path) == before


def test_a_damaged_index_error_names_the_fix(swept, tmp_path):
    sweep(directory=tmp_path)
    (tmp_path / "sweep.json").write_text("{")
    with pytest.raises(ValueError, match="move it away"):
        sweep(directory=tmp_path)
    (tmp_path / "sweep.json").unlink()
    assert_same_runs(sweep(directory=tmp_path).results, swept.results)


@pytest.mark.parametrize(("runs", "max_width"), [(1, 4), (3, 4), (7, 1), (13, 2), (16, 4)])
def test_a_layout_gives_each_run_its_own_output(runs, max_width):
    planned = Layout.plan(runs, 4, max_width)
    assert planned.width <= max_width and planned.size - runs < planned.per_device
    outputs = jax.jit(lambda x: planned.map(jnp.multiply, x, 10))(planned.shard(np.arange(runs)))
    assert len(outputs.devices()) == min(runs, 4)
    assert outputs[:runs].tolist() == list(range(0, 10 * runs, 10))


def test_devices_do_not_communicate_and_the_program_lowers_for_accelerators():
    (batch,) = plan_grid([{"gamma": 0.5}, {"gamma": 0.6}, {"gamma": 0.7}, {"gamma": 0.8}])
    state = jax.eval_shape(batch.start)[0]
    traced = jax.jit(lambda state: batch.advance(state, 1, 5).state).trace(state)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "manual_computation" in text
        assert not any(word in text for word in ("all_reduce", "all_gather", "collective"))


def test_an_accelerator_is_as_wide_as_its_memory_allows(monkeypatch):
    def plan_with_memory(memory):
        for module in (batching, layout):
            monkeypatch.setattr(module, "get_device_memory", lambda: memory)
        return plan_grid([{"gamma": gamma} for gamma in np.linspace(0.5, 0.9, 40)])

    monkeypatch.setattr(batching._map_runs, "eval_shape", lambda *_: None)
    assert [batch.layout for batch in plan_with_memory(2**30)] == [Layout(4, 30, 30)]
    small = plan_with_memory(50_000)
    assert len(small) > 1 and [i for batch in small for i in batch.indices] == list(range(40))
    assert small[0].layout.width < small[0].layout.per_device


def test_the_memory_estimate_covers_what_xla_allocates(swept):
    traced = ppo.train.trace(jax.random.key(0), swept.configs[0])
    allocated = traced.lower().compile().memory_analysis()
    needed = allocated.temp_size_in_bytes + allocated.output_size_in_bytes
    assert needed <= layout.estimate_memory(traced.jaxpr.jaxpr)


PROCESS = """
import sys
import purejaxppo as ppo
from purejaxppo import distributed
ppo.tune_cpu(num_devices=2)
distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
from {module} import {function}
first, again = ({function}(directory=sys.argv[3]) for _ in range(2))
assert repr(first) == repr(again)
print(first)
"""


def sweep_in_two_processes(module, function, directory):
    """Call `function(directory=...)` twice in each process, and return what each printed."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    script = PROCESS.format(module=module, function=function)
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, address, str(rank), directory],
            cwd=Path(__file__).parent,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        return [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_processes_give_what_one_does(swept, tmp_path):
    for output in sweep_in_two_processes("sweep_problem", "sweep", tmp_path):
        assert repr(swept) in output
    assert_same_runs(ppo.load_sweep(tmp_path).results, swept.results, atol=1e-5)
