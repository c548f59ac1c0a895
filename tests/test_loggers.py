import json
import sys
from unittest.mock import Mock, call

import jax
import numpy as np
import pytest
from runs import CONFIG, ROLLOUT_SIZE, read_csv, stop_after

import purejaxppo as ppo
from purejaxppo.runtime import loggers

KEY = jax.random.key(3)


@pytest.fixture(scope="module")
def trained():
    return ppo.run(KEY, CONFIG, progress=False)


def read_events(directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory)).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def get_points(result, name):
    pairs = zip(result.metrics.timesteps, result.metrics.columns()[name], strict=True)
    return [(int(step), float(value)) for step, value in pairs if not np.isnan(value)]


def test_tensorboard_shows_each_update_once_after_a_crash(tmp_path, trained):
    board = ppo.TensorBoard(tmp_path / "board")
    ppo.run(KEY, CONFIG, directory=tmp_path, **stop_after(3))
    early = (tmp_path / "checkpoint.safetensors").read_bytes()
    ppo.run(KEY, CONFIG, directory=tmp_path, callbacks=[board, lambda _: True], callback_every=8)
    (tmp_path / "checkpoint.safetensors").write_bytes(early)  # as if killed before the next one
    ppo.run(KEY, CONFIG, directory=tmp_path, callbacks=board)
    events = read_events(tmp_path / "board")
    assert events.keys() == trained.metrics.columns().keys() - {"timesteps"}
    for name in events:
        np.testing.assert_allclose(events[name], get_points(trained, name), rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("key", "config"), [(jax.random.key(4), CONFIG), (KEY, CONFIG.replace(gamma=0.5))]
)
def test_a_second_run_in_one_tensorboard_directory_keeps_the_first(tmp_path, trained, key, config):
    ppo.run(KEY, CONFIG, callbacks=ppo.TensorBoard(tmp_path))
    for _ in range(2):
        second = ppo.run(key, config, callbacks=ppo.TensorBoard(tmp_path))
    (subdirectory,) = tmp_path.glob("run-*")
    for directory, result in ((tmp_path, trained), (subdirectory, second)):
        logged = read_events(directory)["value_loss"]
        np.testing.assert_allclose(logged, get_points(result, "value_loss"), rtol=1e-6)


SHORT_CONFIG = CONFIG.replace(total_timesteps=6 * ROLLOUT_SIZE)


def assert_curve(directory, result):
    logged = read_events(directory)["value_loss"]
    np.testing.assert_allclose(logged, get_points(result, "value_loss"), rtol=1e-6)


@pytest.mark.parametrize("case", ["finished", "killed", "other release", "second run"])
def test_an_extended_run_continues_its_tensorboard_curve(tmp_path, trained, case):
    board, checkpoint = tmp_path / "board", tmp_path / "checkpoint.safetensors"
    if case == "second run":
        ppo.run(KEY, CONFIG, callbacks=ppo.TensorBoard(board))
    ppo.run(KEY, SHORT_CONFIG, directory=tmp_path, **stop_after(3))
    early = checkpoint.read_bytes()
    ppo.run(KEY, SHORT_CONFIG, directory=tmp_path, callbacks=ppo.TensorBoard(board))
    if case == "killed":
        checkpoint.write_bytes(early)
        (file,) = board.glob("*tfevents*")
        file.write_bytes(file.read_bytes()[:-9])
    elif case == "other release":
        (board / loggers.RUN_ID_FILE).write_text("0123abcd")
    directories = [board, *board.glob("run-*")]
    config = SHORT_CONFIG.replace(total_timesteps=9 * ROLLOUT_SIZE)
    extended = ppo.run(KEY, config, directory=tmp_path, callbacks=ppo.TensorBoard(board))
    assert [board, *board.glob("run-*")] == directories
    assert_curve(directories[-1], extended)
    if case == "second run":
        assert_curve(board, trained)


@pytest.mark.parametrize("configs", [(CONFIG, SHORT_CONFIG), (SHORT_CONFIG, CONFIG)])
@pytest.mark.parametrize("callback_every", [1, 6])
def test_a_new_run_of_another_length_keeps_the_first_curve(tmp_path, configs, callback_every):
    options = {"callbacks": ppo.TensorBoard(tmp_path), "callback_every": callback_every}
    first, second = (ppo.run(KEY, config, **options) for config in configs)
    (subdirectory,) = tmp_path.glob("run-*")
    assert_curve(tmp_path, first)
    assert_curve(subdirectory, second)


def test_a_long_run_is_averaged_with_every_episode_counted_once(tmp_path, trained, monkeypatch):
    monkeypatch.setattr(loggers, "MAX_POINTS", 3)
    callbacks = [ppo.TensorBoard(tmp_path), lambda result: result.state.update == 10]
    ppo.run(KEY, CONFIG, callbacks=callbacks, callback_every=1)
    metrics, windows = jax.device_get(trained.metrics), [slice(0, 4), slice(4, 8), slice(8, 10)]
    events = read_events(tmp_path)
    expected = [(w.stop * ROLLOUT_SIZE, metrics.value_loss[w].mean()) for w in windows]
    np.testing.assert_allclose(events["value_loss"], expected, rtol=1e-6)
    expected = [
        (w.stop * ROLLOUT_SIZE, metrics.return_sum[w].sum() / metrics.episodes[w].sum())
        for w in windows
        if metrics.episodes[w].any()
    ]
    assert expected
    np.testing.assert_allclose(events["episode_return"], expected, rtol=1e-6)


def test_a_batch_is_logged_as_its_mean(tmp_path, trained):
    doubled = trained.replace(metrics=trained.metrics.replace(entropy=3 * trained.metrics.entropy))
    board = ppo.TensorBoard(tmp_path)
    board(jax.tree.map(lambda *leaves: np.stack(leaves), trained, doubled))
    board.close()
    values = [value for _, value in read_events(tmp_path)["entropy"]]
    np.testing.assert_allclose(values, 2 * trained.metrics.entropy, rtol=1e-6)


def test_csv_keeps_large_counts_and_names_that_need_quoting(tmp_path, trained):
    count = trained.metrics.step_count
    extras = dict.fromkeys(['a, "b"', "update", "é"], trained.metrics.entropy)
    metrics = trained.metrics.replace(step_count=count.add(2**40), hook_metrics=extras)
    loggers.CSV(tmp_path / "metrics.csv")(trained.replace(metrics=metrics))
    logged = read_csv(tmp_path)
    assert logged["timesteps"][0] == 2**40 + ROLLOUT_SIZE
    assert logged["update"][-1] == 12
    assert {'a, "b"', "extras/update", "é"} < logged.keys()


def test_no_csv_header_is_a_formula(tmp_path, trained):
    names = ["=1+1", "+a", "-a", "@a", "\t=a", "extras/=1+1"]
    extras = {name: trained.metrics.entropy * 0 + index for index, name in enumerate(names)}
    metrics = trained.metrics.replace(hook_metrics=extras)
    loggers.CSV(tmp_path / "metrics.csv")(trained.replace(metrics=metrics))
    logged = read_csv(tmp_path)
    assert [name for name in logged if name.lstrip()[0] in "=+-@"] == []
    assert sorted(logged[name][0] for name in logged if "extras/" in name) == [0, 1, 2, 3, 4, 5]


def read_wandb(directory):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = directory.glob("wandb/offline-run-*/*.wandb")
    content, position, records = file.read_bytes(), 7, []
    assert len(content) < 32768  # one block of the log, so no record is in pieces
    while position < len(content):
        size = int.from_bytes(content[position + 4 : position + 6], "little")
        records.append(Record.FromString(content[position + 7 : position + 7 + size]))
        position += 7 + size

    def parse_values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    rows = [parse_values(r.history.item) for r in records if r.HasField("history")]
    return rows, parse_values(item for record in records for item in record.config.update)


def test_wandb_gets_the_config_and_the_whole_history(tmp_path, trained, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
    logger = ppo.WandB(project="test", config={"note": "mine"}, settings=quiet)
    try:
        ppo.run(KEY, CONFIG, directory=tmp_path / "run", **stop_after(3))
        ppo.run(KEY, CONFIG, directory=tmp_path / "run", callbacks=logger)
        assert wandb.run is None
        with wandb.init(dir=tmp_path / "own", settings=quiet) as own:
            ppo.run(KEY, CONFIG, callbacks=ppo.WandB())
            second = ppo.run(KEY, CONFIG.replace(gamma=0.5), callbacks=ppo.WandB())
            assert wandb.run is own
            own.log({"afterwards": 1})
    finally:
        wandb.teardown()
    rows, config = read_wandb(tmp_path)
    for name in ("value_loss", "episode_return"):
        logged = [(row["_step"], row[name]) for row in rows if name in row]
        np.testing.assert_allclose(logged, get_points(trained, name), rtol=1e-6)
    assert config["env"] == "CartPole-v1"
    assert (config["learning_rate"], config["env_params"]) == (3e-4, {"gravity": 9.8})
    rows, config = read_wandb(tmp_path / "own")
    logged = [(row["timesteps"], row["value_loss"]) for row in rows[:-1]]
    expected = get_points(trained, "value_loss") + get_points(second, "value_loss")
    np.testing.assert_allclose(logged, expected, rtol=1e-6)
    assert config[f"config_from_step_{12 * ROLLOUT_SIZE + 1}"]["gamma"] == 0.5


@pytest.fixture
def wandb_run(monkeypatch):
    import wandb

    run = Mock(spec=wandb.Run, step=0, resumed=False)
    monkeypatch.setattr(wandb, "init", lambda **_: run)
    return run


def test_wandb_marks_only_a_run_that_raised_as_failed(wandb_run):
    try:
        ppo.run(KEY, CONFIG, callbacks=[ppo.WandB(), lambda _: 1 / 0])
    except ZeroDivisionError:
        ppo.run(KEY, CONFIG, callbacks=ppo.WandB())
    assert wandb_run.finish.call_args_list == [call(exit_code=1), call(exit_code=0)]


def test_a_resumed_wandb_run_continues_after_its_last_point(wandb_run):
    last = 10 * ROLLOUT_SIZE
    wandb_run.configure_mock(resumed=True, step=last + 1, summary={"timesteps": last})
    ppo.run(KEY, CONFIG, callbacks=ppo.WandB(id="run"))
    steps = [logged.kwargs["step"] for logged in wandb_run.log.call_args_list]
    assert steps == [11 * ROLLOUT_SIZE, 12 * ROLLOUT_SIZE]
    ppo.run(KEY, CONFIG, callbacks=ppo.WandB())
    assert wandb_run.log.call_count == 2 + 12


def test_an_extended_run_continues_its_curve_in_an_open_wandb_run(wandb_run, tmp_path):
    wandb_run.log.side_effect = lambda _, step, commit: wandb_run.configure_mock(step=step + 1)
    for config in (SHORT_CONFIG, CONFIG):
        ppo.run(KEY, config, directory=tmp_path, callbacks=ppo.WandB())
    steps = [logged.kwargs["step"] for logged in wandb_run.log.call_args_list]
    assert steps == [update * ROLLOUT_SIZE for update in range(1, 13)]
    assert wandb_run.config.update.call_args.args == ({"total_timesteps": 12 * ROLLOUT_SIZE},)


@pytest.mark.parametrize(
    ("module", "logger_name"), [("tensorboardX", "TensorBoard"), ("wandb", "WandB")]
)
def test_a_missing_extra_is_named_before_training(monkeypatch, tmp_path, module, logger_name):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {module}"):
        getattr(ppo, logger_name)(*[tmp_path] * (logger_name == "TensorBoard"))
