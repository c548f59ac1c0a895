import io
import os
import random
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from runs import (
    CONFIG,
    ROLLOUT_SIZE,
    assert_logged,
    assert_same_run,
    count_compilations,
    count_updates,
    create_tiny_config,
    get_raw_arrays,
    read_csv,
    read_files,
    start_python,
    stop_after,
)

import purejaxppo as ppo
from purejaxppo.runtime import driver, progress
from purejaxppo.runtime.progress import Progress

pytestmark = pytest.mark.optimized

KEY = jax.random.key(3)


@pytest.fixture(scope="module")
def trained():
    return ppo.train(KEY, CONFIG)


@pytest.fixture
def resumable_directory(tmp_path):
    ppo.run(KEY, CONFIG, directory=tmp_path, **stop_after(6))
    return tmp_path


@pytest.mark.parametrize("every", [None, 1, 5])
def test_run_equals_train_bitwise_however_often_it_evaluates_logs_and_saves(
    trained, tmp_path, every
):
    seen = []

    def evaluate(result):
        seen.append(count_updates(result))
        ppo.evaluate(KEY, result.policy, CONFIG, 2)

    result = ppo.run(
        KEY,
        CONFIG,
        directory=tmp_path,
        checkpoint_seconds=0,
        callbacks=[evaluate],
        callback_every=every,
    )
    assert_same_run(result, trained)
    assert jax.tree.structure(result) == jax.tree.structure(trained)
    assert_same_run(ppo.load(tmp_path), trained)
    assert_logged(tmp_path, trained)
    assert seen == {1: list(range(1, 13)), 5: [5, 10, 12]}.get(every, [*seen[:-1], 12])


def test_only_a_true_boolean_stops_the_run():
    def count_updates_with(return_value):
        return count_updates(
            ppo.run(KEY, CONFIG, callbacks=lambda _: return_value, callback_every=2)
        )

    assert [count_updates_with(x) for x in (True, np.True_, jnp.ones(()) > 0)] == [2, 2, 2]
    assert [count_updates_with(x) for x in (False, None, 17, "text", jnp.ones(()))] == [12] * 5


def test_no_update_with_an_io_callback_runs_past_a_callback_that_stops():
    calls = []

    def schedule(fraction):
        io_callback(lambda: calls.append("update"), None)
        return 1 - fraction

    config = create_tiny_config(schedules={"ent_coef": schedule})
    ppo.run(KEY, config, callbacks=lambda _: calls.append("stop") is None, callback_every=3)
    assert calls[-4:] == ["update"] * 3 + ["stop"]


def test_the_same_call_resumes(resumable_directory, trained):
    assert count_updates(ppo.load(resumable_directory)) == 6
    with open(resumable_directory / "metrics.csv", "a") as log:
        log.write("7,224,a row from after the checkpoint, cut sho")
    seen = []
    result = ppo.run(
        KEY, CONFIG, directory=resumable_directory, callbacks=seen.append, callback_every=1
    )
    assert [count_updates(r) for r in seen] == [7, 8, 9, 10, 11, 12]
    assert_same_run(result, trained)
    assert_logged(resumable_directory, trained)
    before = read_files(resumable_directory)
    assert_same_run(ppo.run(KEY, CONFIG, directory=resumable_directory), trained)
    assert read_files(resumable_directory) == before


def test_the_config_in_a_checkpoint_resumes_it(resumable_directory, trained):
    assert_same_run(
        ppo.run(KEY, ppo.load(resumable_directory).config, directory=resumable_directory), trained
    )


def test_checkpoints_are_written_every_checkpoint_seconds(tmp_path):
    def get_saved_counts(seconds):
        counts, directory = [], tmp_path / str(seconds)
        ppo.run(
            KEY,
            CONFIG,
            directory=directory,
            checkpoint_seconds=seconds,
            callbacks=lambda _: counts.append(count_updates(ppo.load(directory))),
            callback_every=1,  # so that no chunk's size depends on the clock
        )
        return counts

    assert get_saved_counts(float("inf")) == [0] * 12
    assert get_saved_counts(0) == list(range(12))


def test_a_larger_total_timesteps_resumes_and_keeps_every_evaluation(tmp_path, caplog):
    short = create_tiny_config(updates=4, num_evals=2, episodes_per_eval=2)
    first = ppo.run(KEY, short, directory=tmp_path)
    longer = short.replace(total_timesteps=10 * ROLLOUT_SIZE)
    with jax.log_compiles():
        result = ppo.run(KEY, longer, directory=tmp_path, callback_every=3)
    assert count_compilations(caplog) == 1
    assert get_raw_arrays(jax.tree.map(lambda x: x[:4], result.metrics)) == get_raw_arrays(
        first.metrics
    )
    np.testing.assert_allclose(
        result.metrics.learning_rate[4:] / 3e-4, [0.6, 0.5, 0.4, 0.3, 0.2, 0.1], rtol=1e-5
    )
    assert (result.evaluations.timesteps // ROLLOUT_SIZE).tolist() == [2, 4, 5, 10]
    np.testing.assert_array_equal(result.evaluations.returns[:2], first.evaluations.returns)
    assert_same_run(ppo.load(tmp_path), result)
    assert_logged(tmp_path, result)
    logged = read_csv(tmp_path)["evaluation_return"]
    assert np.flatnonzero(~np.isnan(logged)).tolist() == [1, 3, 4, 9]
    np.testing.assert_allclose(logged[[1, 3, 4, 9]], result.evaluations.returns.mean(1))


@pytest.mark.parametrize(
    ("key", "changes", "message"),
    [
        (jax.random.key(4), {}, r"seed was \[0, 3\] and is now \[0, 4\]"),
        (jax.random.split(KEY, 2), {}, "seed was"),
        (KEY, {"gamma": 0.9, "num_epochs": 2}, "num_epochs was 1 and is now 2; gamma was 0.99 and"),
        (KEY, {"env_params": {"gravity": 1}}, "env_params.gravity was 9.8 and is now 1"),
        (KEY, {"env_params": None}, "env_params was {gravity} and is now None"),
        (KEY, {"kl_stop": 0.1}, "kl_stop was None and is now 0.1"),
        (KEY, {"schedules": {"gamma": abs}}, "schedules was None"),
        (KEY, {"total_timesteps": 11 * ROLLOUT_SIZE}, "total_timesteps was 384 and is now 352"),
    ],
)
def test_another_run_is_refused_and_no_file_changes(resumable_directory, key, changes, message):
    before = read_files(resumable_directory)
    with pytest.raises(ValueError, match=message):
        ppo.run(key, CONFIG.replace(**changes), directory=resumable_directory)
    assert read_files(resumable_directory) == before


@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_damaged_checkpoint_is_reported_not_replaced(resumable_directory, keep):
    file = resumable_directory / "checkpoint.safetensors"
    os.truncate(file, int(file.stat().st_size * keep))
    before = read_files(resumable_directory)
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        ppo.run(KEY, CONFIG, directory=resumable_directory)
    assert read_files(resumable_directory) == before


def test_neither_save_nor_export_overwrites_a_checkpoint(tmp_path):
    policy, before = ppo.run(KEY, CONFIG, directory=tmp_path).policy, read_files(tmp_path)
    with pytest.raises(FileExistsError, match="resumes from"):
        ppo.save(tmp_path / "checkpoint.safetensors", policy)
    with pytest.raises(ValueError, match=r"name it checkpoint\.jaxexport"):
        ppo.export(tmp_path / "checkpoint.safetensors", policy)
    assert read_files(tmp_path) == before


def test_other_files_in_the_directory_are_safe(tmp_path, trained):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "metrics.csv").write_text("also mine")
    with pytest.raises(FileExistsError, match=r"metrics\.csv .* would be overwritten"):
        ppo.run(KEY, CONFIG, directory=tmp_path)
    (tmp_path / "metrics.csv").rename(tmp_path / "old.csv")
    ppo.save(tmp_path / "checkpoint.safetensors", trained.policy)
    with pytest.raises(ValueError, match="written by save"):
        ppo.run(KEY, CONFIG, directory=tmp_path)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(NotADirectoryError, match="is a file"):
        ppo.run(KEY, CONFIG, directory=tmp_path / "notes.txt")
    ppo.run(KEY, CONFIG, directory=tmp_path)
    assert [read_files(tmp_path)[n] for n in ("notes.txt", "old.csv")] == [b"mine", b"also mine"]


def test_a_directory_is_locked_during_a_run(tmp_path, trained):
    def start_second_run(_):
        with pytest.raises(OSError, match="another run is using"):
            ppo.run(KEY, CONFIG, directory=tmp_path)

    assert_same_run(ppo.run(KEY, CONFIG, directory=tmp_path, callbacks=start_second_run), trained)


def test_a_callback_error_is_raised_after_a_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        ppo.run(KEY, CONFIG, directory=tmp_path, callbacks=lambda _: 1 / 0, callback_every=5)
    assert count_updates(ppo.load(tmp_path)) == 5


def test_a_full_disk_leaves_the_last_checkpoint(resumable_directory, trained):
    resource = pytest.importorskip("resource")
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), read_files(resumable_directory)

    def fill_the_disk(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))

    try:
        with pytest.raises(OSError, match=r"could not write .*checkpoint.*earlier file is unch"):
            ppo.run(
                KEY,
                CONFIG,
                directory=resumable_directory,
                callbacks=fill_the_disk,
                callback_every=12,
                progress=False,
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(resumable_directory).keys() == before.keys()
    assert (
        read_files(resumable_directory)["checkpoint.safetensors"]
        == before["checkpoint.safetensors"]
    )
    assert_same_run(ppo.run(KEY, CONFIG, directory=resumable_directory), trained)


def test_divergence_reports_update_and_cause_and_keeps_the_last_checkpoint(tmp_path):
    broken = CONFIG.replace(env_params={"total_mass": 0.0})
    for _ in range(2):
        with pytest.raises(FloatingPointError, match=r"became NaN or infinite in update 1") as info:
            ppo.run(KEY, broken, directory=tmp_path)
    assert info.value.result.diverged
    assert ppo.load(tmp_path / "diverged.safetensors").diverged
    assert not ppo.load(tmp_path).diverged


def test_a_batch_of_keys_runs_as_vmap_does(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "MAX_CHUNK_UPDATES", 4)  # less than the run
    monkeypatch.setattr(driver, "MAX_CHUNK_ROWS", 0)
    keys = jax.random.split(KEY, 3)
    expected = jax.vmap(ppo.train, in_axes=(0, None))(keys, CONFIG)
    ppo.run(keys, CONFIG, directory=tmp_path, **stop_after(5))
    result = ppo.run(jax.random.key_data(keys), CONFIG, directory=tmp_path)
    assert_same_run(result, expected)
    assert_same_run(ppo.load(tmp_path)[2], expected[2])
    logged = read_csv(tmp_path)
    assert logged["seed"].tolist() == [0, 1, 2] * 12
    assert logged["update"].tolist() == np.repeat(np.arange(1, 13), 3).tolist()
    np.testing.assert_allclose(
        logged["value_loss"][1::3], expected[1].metrics.value_loss, rtol=1e-6
    )
    with pytest.raises(FloatingPointError, match="3 of 3 runs diverged, at batch indices 0, 1, 2"):
        ppo.run(keys, CONFIG.replace(env_params={"total_mass": 0.0}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rng": 0}, "must be a key"),
        ({"rng": jax.random.split(KEY, (2, 2))}, "one key or a row of keys"),
        ({"config": {"env": "CartPole-v1"}}, "must be a Config"),
        ({"checkpoint_seconds": -1}, "checkpoint_seconds"),
        ({"checkpoint_seconds": None}, "checkpoint_seconds"),
        ({"callbacks": [ppo.TensorBoard]}, "a callback must be"),
        ({"callback_every": 0}, "callback_every"),
    ],
)
def test_bad_arguments_leave_no_directory(tmp_path, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ppo.run(**{"rng": KEY, "config": CONFIG, "directory": tmp_path / "run"} | arguments)
    assert not (tmp_path / "run").exists()


def test_run_under_vmap_is_refused():
    with pytest.raises(TypeError, match="cannot be jitted or vmapped"):
        jax.vmap(lambda key: ppo.run(key, CONFIG))(jax.random.split(KEY, 2))
    with pytest.raises(TypeError, match="use sweep"):
        jax.vmap(lambda gamma: ppo.run(KEY, CONFIG.replace(gamma=gamma)))(jnp.ones(2))


def test_piped_progress_is_plain_lines(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    tracker = Progress()
    ppo.run(KEY, CONFIG, progress=tracker, callback_every=1)
    out, err = capsys.readouterr()
    lines = err.splitlines()
    assert (out, lines[0][:9], lines[1], len(lines)) == ("", "backend: ", "compiling", 14)
    assert "\r" not in err
    assert lines[-1].startswith("100%  384/384 steps, return ")
    assert lines[-1].endswith("steps/s, 00:00 left")
    assert tracker.steps_per_second > 0 and tracker.compile_seconds > 0
    ppo.run(KEY, CONFIG, progress=False)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar_that_counts_resumed_steps(resumable_directory, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    ppo.run(KEY, CONFIG, directory=resumable_directory)
    frames = terminal.getvalue().split("\r")
    assert any("compiling" in frame for frame in frames)
    assert any("224/384 steps" in frame for frame in frames)
    assert frames[-1].startswith("100%|")


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_waits_for_a_checkpoint(tmp_path, trained, number, error):
    default_handler = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    previous_handler = signal.signal(number, default_handler)
    try:
        with pytest.raises(error):
            ppo.run(
                KEY,
                CONFIG,
                directory=tmp_path,
                callbacks=lambda _: signal.raise_signal(number),
                callback_every=5,
            )
        assert signal.getsignal(number) is default_handler
    finally:
        signal.signal(number, previous_handler)
    assert count_updates(ppo.load(tmp_path)) == 5
    assert_same_run(ppo.run(KEY, CONFIG, directory=tmp_path), trained)


def test_a_program_s_own_handler_runs_after_the_checkpoint(tmp_path):
    saved = []
    previous_handler = signal.signal(
        signal.SIGTERM, lambda *_: saved.append(count_updates(ppo.load(tmp_path)))
    )
    try:
        ppo.run(
            KEY,
            CONFIG,
            directory=tmp_path,
            callbacks=lambda _: signal.raise_signal(signal.SIGTERM),
            callback_every=5,
        )
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert saved == [5, 10, 12]


def test_run_works_outside_the_main_thread(tmp_path, trained):
    thread = threading.Thread(target=ppo.run, args=(KEY, CONFIG), kwargs={"directory": tmp_path})
    thread.start()
    thread.join()
    assert_same_run(ppo.load(tmp_path), trained)


KILLED_SCRIPT = """
import itertools, sys, jax, purejaxppo as ppo
from runs import CONFIG, count_updates

for index in itertools.count():
    ppo.run(
        jax.random.key(3), CONFIG, directory=f"{sys.argv[1]}/{index}", checkpoint_seconds=0,
        callbacks=lambda result: print(index, count_updates(result), flush=True),
        callback_every=1, progress=False,
    )
"""


def test_runs_killed_at_random_moments_resume_bitwise(tmp_path, trained):
    runs, delays = tmp_path / "runs", [random.uniform(0, 0.2) for _ in range(3)]
    for delay in delays:
        with start_python(KILLED_SCRIPT, runs, cache=tmp_path / "cache") as process:
            try:
                lines = [process.stdout.readline() for _ in range(2)]
                time.sleep(delay)
            finally:
                process.kill()
            index, reached = map(
                int, [x for x in [*lines, *process.stdout] if "\n" in x][-1].split()
            )
        assert count_updates(ppo.load(runs / str(index))) in (reached - 1, reached), delays
    for directory in runs.iterdir():
        assert_same_run(ppo.run(KEY, CONFIG, directory=directory), trained)
        assert_logged(directory, trained)
        assert read_files(directory).keys() - {".lock"} == {"checkpoint.safetensors", "metrics.csv"}
