"""Two real processes under `jax.distributed`, over loopback."""

import contextlib
import json
import os
import signal
import socket
import sys

import jax
import pytest
from runs import (
    CONFIG,
    TIMEOUT_SECONDS,
    assert_logged,
    assert_same_run,
    count_updates,
    start_python,
)

import purejaxppo as ppo
from purejaxppo import distributed

PRELUDE = """
import json, os, signal, sys
import jax, purejaxppo as ppo
from purejaxppo import distributed

port, index, directory = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_num_cpu_devices", 1)
distributed.initialize(f"127.0.0.1:{port}", 2, index, heartbeat_seconds=int(sys.argv[4]))
from runs import CONFIG, count_updates

key, config = jax.random.key(3), CONFIG.replace(num_devices=2)
# The second process is given its own directory, as on hosts that share no disk.
local_directory = f"{directory}/{index}"
"""
KILL_SCRIPT = """
def kill_process(result):
    if index == 1 and count_updates(result) == 4:
        os.kill(os.getpid(), signal.SIGKILL)

ppo.run(
    key, config, directory=local_directory, checkpoint_seconds=0, callbacks=kill_process,
    callback_every=1,
)
"""
RESUME_SCRIPT = """
def get_outcome(key=key, config=config, at=None, second=None):
    def callback(result):
        return second() if index == 1 and count_updates(result) == at else None

    try:
        result = ppo.run(
            key, config, directory=local_directory, callbacks=callback, callback_every=1
        )
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    ppo.save(f"{directory}/result-{index}", result)
    return count_updates(result)

outcomes = {
    "batch policy": sys.platform != "linux" or os.sched_getscheduler(0) == os.SCHED_BATCH,
    "gpu": jax.config.values["jax_cuda_visible_devices"],
    "one device": get_outcome(config=CONFIG),
    "keys differ": get_outcome(key=jax.random.key(index)),
    "config changed": get_outcome(config=config.replace(gamma=0.5)),
    "stop": get_outcome(at=5, second=lambda: True),
    "error": get_outcome(at=6, second=lambda: 1 / 0),
    "signal": get_outcome(at=7, second=lambda: signal.raise_signal(signal.SIGTERM)),
    "saved": index == 0 and count_updates(ppo.load(local_directory)),
    "end": get_outcome(),
}
with open(f"{directory}/outcomes-{index}.json", "w") as file:
    json.dump(outcomes, file)
"""


def run_two_processes(script, directory, heartbeat_seconds):
    """Run both processes to their end; return the exit code and standard error of each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    logs = [directory / f"stderr-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        processes = []
        for index, log in enumerate(logs):
            options = {"cache": directory / "cache", "stderr": stack.enter_context(log.open("w"))}
            process = start_python(
                PRELUDE + script, port, index, directory, heartbeat_seconds, **options
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [process.wait(TIMEOUT_SECONDS) for process in processes], [
            x.read_text() for x in logs
        ]


def test_two_processes_fail_stop_and_resume_together(tmp_path):
    codes, logs = run_two_processes(KILL_SCRIPT, tmp_path, heartbeat_seconds=15)
    assert codes[1] == -signal.SIGKILL, logs
    assert codes[0] != 0 and count_updates(ppo.load(tmp_path / "0")) == 3, logs

    codes, logs = run_two_processes(RESUME_SCRIPT, tmp_path, heartbeat_seconds=TIMEOUT_SECONDS)
    assert codes == [0, 0], logs
    first, second = [json.loads((tmp_path / f"outcomes-{i}.json").read_text()) for i in range(2)]
    for outcomes in (first, second):
        assert outcomes["batch policy"]
        assert "num_devices=1 does not divide equally over 2 processes" in outcomes["one device"]
        assert "same key and settings" in outcomes["keys differ"]
        assert "ValueError" in outcomes["config changed"]
        assert "gamma was 0.99 and is now 0.5" in outcomes["config changed"]
        assert [outcomes[name] for name in ("stop", "signal", "end")] == [5, "SystemExit: 143", 12]
    assert (first["gpu"], second["gpu"]) == ("0", "1") or sys.platform != "linux"
    assert "failed in another process" in first["error"]
    assert "ZeroDivisionError" in second["error"]
    assert first["saved"] == 7

    assert not (tmp_path / "1").exists()
    assert "100%" in logs[0] and "steps" not in logs[1]

    on_two_devices = ppo.run(jax.random.key(3), CONFIG.replace(num_devices=2))
    for name in ("0", "result-0", "result-1"):
        assert_same_run(ppo.load(tmp_path / name), on_two_devices)
    assert_logged(tmp_path / "0", on_two_devices)


@pytest.fixture
def jax_initialize(monkeypatch):
    calls = []
    monkeypatch.setattr(distributed, "_set_batch_scheduler", lambda: None)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
    return calls


def test_a_local_coordinator_listens_on_loopback_only(jax_initialize):
    distributed.initialize("localhost:1234", 2, 0)
    distributed.initialize("node0:1234", 2, 0)
    assert [k["coordinator_bind_address"] for _, k in jax_initialize] == ["localhost:1234", None]


def test_jax_detects_omitted_arguments(jax_initialize):
    distributed.initialize()
    distributed.initialize("node0:1234", 2, 0)
    assert [k["cluster_detection_method"] for _, k in jax_initialize] == [None, "deactivate"]
    with pytest.raises(ValueError, match="HOST:PORT, not 'node0'"):
        distributed.initialize("node0", 2, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="GPUs are assigned on Linux only")
@pytest.mark.parametrize(
    ("hosts", "masks", "expected"),
    [
        ("abab", ["0,1"] * 4, ["0", "0", "1", "1"]),
        ("aab", ["0,1"] * 3, ["0", "1", "all"]),
        ("aa", ["0", "1"], ["all", "all"]),
    ],
)
def test_processes_that_share_gpus_open_one_each(
    jax_initialize, monkeypatch, hosts, masks, expected
):
    # The markers last as long as this process, so each case has a port of its own.
    coordinator, updates = f"node0:{os.getpid()}{len(hosts)}", {}
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)

    def get_visible_devices(index):
        updates.clear()
        monkeypatch.setattr(socket, "gethostname", lambda: hosts[index])
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", masks[index])
        distributed.initialize(coordinator, len(hosts), index)
        return updates.get("jax_cuda_visible_devices", "all")

    for index in range(len(hosts)):  # in the first pass they announce their GPUs
        get_visible_devices(index)
    assert [get_visible_devices(index) for index in range(len(hosts))] == expected
