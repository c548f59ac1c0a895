"""Run and sweep directories: their kinds, locks, atomic checkpoints and older formats."""

import errno
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from runs import CONFIG, assert_logged, assert_same_run, count_updates, read_files, stop_after
from write_directory_samples import (
    DATA_DIRECTORY,
    InterruptingProgress,
    create_run_config,
    create_teacher_config,
    create_teacher_grid,
    run_sweep,
)

import purejaxppo as ppo
from purejaxppo.runtime import driver, files
from purejaxppo.runtime.checkpoint import FORMAT_VERSION
from purejaxppo.runtime.locking import DirectoryLock

KEY = jax.random.key(3)
FORMAT_1_LOSSES = json.loads((DATA_DIRECTORY / "format-1-value-losses.json").read_text())


def copy_sample(kind, tmp_path):
    return Path(shutil.copytree(DATA_DIRECTORY / f"format-1-{kind}", tmp_path / kind))


def test_a_run_and_a_sweep_refuse_each_other_s_directory(tmp_path):
    run_directory, sweep_directory = copy_sample("run", tmp_path), copy_sample("sweep", tmp_path)
    for _ in ("with the index", "without the index"):
        before = read_files(run_directory), read_files(sweep_directory)
        with pytest.raises(ValueError, match="holds a sweep, not a run"):
            ppo.run(KEY, CONFIG, directory=sweep_directory)
        with pytest.raises(ValueError, match="holds a run, not a sweep"):
            run_sweep(run_directory)
        assert (read_files(run_directory), read_files(sweep_directory)) == before
        (sweep_directory / "sweep.json").unlink(missing_ok=True)


def test_a_format_1_run_resumes_and_refuses_changed_settings(tmp_path, capsys):
    directory = copy_sample("run", tmp_path)
    policy = ppo.load(directory / "initial.safetensors")
    other_policy = policy.replace(params=jax.tree.map(np.negative, policy.params))
    for config, message in [
        (create_run_config(policy, gamma=0.5), "gamma was 0.99 and is now 0.5"),
        (create_run_config(policy, end_value=0.25), "end_value was 0.5 and is now 0.25"),
        (create_run_config(policy, advantage_scope="minibatch"), "advantage_scope was 'rollout'"),
        (create_run_config(other_policy), "initial_policy.params"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppo.run(KEY, config, directory=directory)
    result = ppo.run(KEY, create_run_config(policy), directory=directory)
    assert "env, optimizer, schedules.ent_coef could not be compared" in capsys.readouterr().err
    assert count_updates(result) == 4
    assert result.metrics.value_loss[:2].tolist() == FORMAT_1_LOSSES["run"]
    assert_logged(directory, result)


def test_a_format_1_sweep_loads_resumes_and_refuses_changed_settings(tmp_path):
    directory = copy_sample("sweep", tmp_path)
    unfinished = ppo.load_sweep(directory)
    assert "of 2 settings, 2 have started and 0 have finished" in repr(unfinished)
    with pytest.raises(ValueError, match=r"gamma was 0\.99 and is now 0\.5"):
        run_sweep(directory, gamma=0.5)
    with pytest.raises(ValueError, match=r"grid\.learning_rate was 2 items"):
        run_sweep(directory, {"learning_rate": [1e-3]})
    resumed = run_sweep(directory)
    assert [count_updates(result) for result in resumed.results] == [4, 4]
    for swept in (unfinished, resumed):
        losses = [result.metrics.value_loss[:, :3].tolist() for result in swept.results]
        assert losses == FORMAT_1_LOSSES["sweep"]
    assert ppo.load_sweep(directory).describe_progress() is None


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_a_format_1_directory_resumes_with_recurrent_policies_in_its_config(tmp_path, kind):
    samples = copy_sample("teacher", tmp_path)
    teacher, directory = ppo.load(samples / "teacher.safetensors"), samples / kind
    expected = json.loads((samples / "value-losses.json").read_text())[kind]

    def resume(**fields):
        config = create_teacher_config(teacher).replace(**fields)
        if kind == "run":
            return ppo.run(KEY, config, directory=directory)
        return run_sweep(directory, create_teacher_grid(teacher), config=config).results[0][0]

    other = teacher.replace(params=jax.tree.map(np.negative, teacher.params))
    with pytest.raises(ValueError, match=r"reference_policy\.params"):
        resume(reference_policy=other)
    result = resume()
    assert count_updates(result) == 4
    assert result.metrics.value_loss[: len(expected)].tolist() == expected
    assert result.metrics.extras["reference_kl"][-1] > 0


def test_a_sweep_index_of_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="upgrade purejaxppo"):
        ppo.load_sweep(tmp_path)


def test_a_sweep_killed_at_any_rename_resumes_bitwise(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "CHUNK_SECONDS", 0)
    directory, snapshots, replace = tmp_path / "sweep", [], os.replace
    with pytest.raises(InterruptedError):
        run_sweep(directory, progress=InterruptingProgress(show=False))

    def copy_and_replace(source, target):
        """A copy of the directory is what a kill at this moment would leave."""
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        expected = run_sweep(directory)
    update_counts = set()
    for snapshot in snapshots:
        update_counts.add(tuple(map(count_updates, ppo.load_sweep(snapshot).results)))
        for actual, result in zip(run_sweep(snapshot).results, expected.results, strict=True):
            assert_same_run(actual, result)
        assert sorted(os.listdir(snapshot)) == sorted(os.listdir(directory))
    assert update_counts == {(3, 3), (4, 4)}


def test_a_failed_transaction_keeps_every_old_file(tmp_path):
    def generate_files():
        yield "a", b"new"
        raise OSError(errno.ENOSPC, "disk full")

    files.commit_files(tmp_path, [("a", b"old"), ("b", b"old")])
    with pytest.raises(OSError, match="disk full"):
        files.commit_files(tmp_path, generate_files())
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == dict.fromkeys(
        "ab", b"old"
    )


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def flock_errno(request, monkeypatch):
    def fail(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail)
    return request.param


KILLED_HOLDER_SCRIPT = """
import fcntl, os, pathlib, runpy, socket, sys
def fail(*_):
    raise OSError(int(sys.argv[2]), "no flock")
fcntl.flock = fail
socket.gethostname = lambda: sys.argv[3]
lock = runpy.run_module("purejaxppo.runtime.locking")["DirectoryLock"](pathlib.Path(sys.argv[1]))
lock.acquire()
os._exit(0)
"""


@pytest.mark.parametrize("hostname", [socket.gethostname(), "other"], ids=["same", "other"])
def test_without_flock_a_requeued_run_resumes_on_any_host(tmp_path, flock_errno, hostname):
    ppo.run(KEY, CONFIG, directory=tmp_path, **stop_after(6))
    command = [sys.executable, "-c", KILLED_HOLDER_SCRIPT, tmp_path, str(flock_errno), hostname]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    assert len(list(tmp_path.glob(".lock-*"))) == 1
    assert count_updates(ppo.run(KEY, CONFIG, directory=tmp_path)) == 12
    assert list(tmp_path.glob(".lock-*")) == []


def test_without_flock_two_runs_never_both_write(tmp_path, flock_errno, monkeypatch):
    snapshots = []

    def start_second_run(_):
        with pytest.raises(OSError, match="another run is using"):
            ppo.run(KEY, CONFIG, directory=tmp_path)
        monkeypatch.setattr(socket, "gethostname", lambda: "other")
        with pytest.raises(ValueError, match="gamma was"):
            ppo.run(KEY, CONFIG.replace(gamma=0.5), directory=tmp_path)
        assert len(list(tmp_path.glob(".lock-*"))) == 1
        ppo.run(KEY, CONFIG, directory=tmp_path)
        snapshots.append(read_files(tmp_path))

    with pytest.raises(OSError, match="another host has taken over"):
        ppo.run(KEY, CONFIG, directory=tmp_path, callbacks=start_second_run, callback_every=2)
    assert [read_files(tmp_path)] == snapshots


def test_another_locking_error_is_raised(tmp_path):
    (tmp_path / ".lock").mkdir()
    with pytest.raises(OSError, match=r"\.lock"):
        DirectoryLock(tmp_path).acquire()


def test_sighup_waits_for_a_checkpoint(tmp_path, request):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, previous))

    def send_sighup(_):
        assert callable(signal.getsignal(signal.SIGHUP))
        signal.raise_signal(signal.SIGHUP)

    with pytest.raises(SystemExit, match="129"):
        ppo.run(KEY, CONFIG, directory=tmp_path, callbacks=send_sighup, callback_every=5)
    assert count_updates(ppo.load(tmp_path)) == 5


def test_a_closed_standard_error_does_not_end_the_run(tmp_path, monkeypatch):
    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys, "stderr", ClosedPipe())
    ppo.run(KEY, CONFIG, directory=tmp_path)
    assert count_updates(ppo.load(tmp_path)) == 12
