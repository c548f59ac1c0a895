"""The commands, end to end. All share one small program."""

import functools
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image
from probes import Probe

import purejaxppo as ppo
from purejaxppo import cli
from purejaxppo.cli import commands
from purejaxppo.cli.arguments import parse_arguments

SMALL = """CartPole-v1 --num-envs 4 --num-steps 32 --num-epochs 1 --num-minibatches 1
    --hidden-sizes 8 --total-timesteps 384 --eval-episodes 8"""
CONFIG = ppo.preset(
    "CartPole-v1",
    num_envs=4,
    num_steps=32,
    num_epochs=1,
    num_minibatches=1,
    hidden_sizes=(8,),
    total_timesteps=384,
)
cpu_only = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="needs CPU devices")


@pytest.fixture(scope="module", autouse=True)
def skip_process_configuration():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cli, "configure_jax", lambda: None)
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    assert cli.main([*shlex.split(f"train {SMALL} --seed 3 --out"), str(output_directory)]) == 0
    return output_directory


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty directory; returns stdout, or stderr if `status` is not 0."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, *paths, status=0):
        capsys.readouterr()
        actual_status = cli.main([*shlex.split(line), *map(str, paths)])
        out, err = capsys.readouterr()
        assert actual_status == status, err
        return err if status else out

    return run_command


def parse_number(name, output):
    return float(re.search(rf"^{name}: (\S+)", output, re.M)[1].replace(",", ""))


def assert_same_weights(one, other):
    jax.tree.map(np.testing.assert_array_equal, one.policy.params, other.policy.params)


def test_train_writes_what_run_gives(command):
    command(f"train {SMALL} --seed 3 --num-devices 1 --out single")
    saved = ppo.load("single")
    assert saved.config == CONFIG
    assert_same_weights(saved, ppo.run(jax.random.key(3), CONFIG, progress=False))


@cpu_only
def test_train_splits_the_networks_and_learns_what_one_device_does(command, monkeypatch):
    results, run = [], ppo.run
    monkeypatch.setattr(ppo, "run", lambda *a, **k: results.append(run(*a, **k)) or results[-1])
    command(f"train {SMALL} --seed 3 --out default")
    assert len(results[0].state.update.devices()) == 2
    saved, expected = ppo.load("default"), run(jax.random.key(3), CONFIG, progress=False)
    assert saved.config == CONFIG
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6),
        (saved.policy.params, saved.metrics.value_loss, saved.metrics.episodes),
        (expected.policy.params, expected.metrics.value_loss, expected.metrics.episodes),
    )


@cpu_only
def test_a_split_run_trains_on_and_resumes_with_another_device_count(command, trained):
    script = """
import sys, jax, purejaxppo as ppo
from purejaxppo.cli import main
assert jax.device_count() == 1
saved = ppo.load("copy")
assert ppo.advance(saved.state, saved.config.replace(total_timesteps=640), 1).state.update == 4
sys.exit(main(sys.argv[1:]))
"""
    shutil.copytree(trained, "copy")
    line = f"train {SMALL} --seed 3 --eval-episodes 0 --out copy --total-timesteps"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    environment.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.abspath("cache"))
    subprocess.run(
        [sys.executable, "-c", script, *line.split(), "512"], env=environment, check=True
    )
    assert ppo.load("copy").state.update == 4
    command(f"{line} 640")
    value_loss = ppo.load("copy").metrics.value_loss
    assert len(value_loss) == 5
    np.testing.assert_array_equal(value_loss[:3], ppo.load(trained).metrics.value_loss)


@pytest.mark.parametrize(
    "flags",
    [
        "--num-devices 1",
        "--split envs",
        "--num-seeds 2",
        "--critic shared",
        "--kl-stop 0.02",
        "--num-envs 64 --total-timesteps 4096",
    ],
)
def test_the_networks_are_not_split_against_a_flag_or_where_it_gains_nothing(flags):
    options = parse_arguments(shlex.split(f"train {SMALL} {flags}"))[1]
    assert not commands.should_split_networks(options, commands.build_config(options))


def test_train_ends_with_return_and_speed_and_keeps_the_run(command, tmp_path):
    output = command(f"train {SMALL} --seed 5")
    (output_directory,) = tmp_path.glob("runs/CartPole-v1-*")
    assert f"saved in {output_directory.relative_to(tmp_path)}" in output
    assert re.search(r"\nevaluated return: .*\nsteps per second: [\d,]+\n$", output)
    evaluation = command("evaluate --seed 5 --episodes 8", output_directory)
    assert (
        parse_number("evaluated return", evaluation)
        == parse_number("evaluated return", output)
        >= 8
    )
    assert parse_number("episode length", evaluation) == parse_number(
        "evaluated return", evaluation
    )


def test_out_none_writes_nothing(command, tmp_path):
    assert "evaluated return" in command(f"train {SMALL} --out none")
    assert not list(tmp_path.iterdir())


def test_the_same_command_resumes_and_another_is_refused(command, trained):
    before = ppo.load(trained)
    assert "nothing was left to train" in command(f"train {SMALL} --seed 3 --out", trained)
    assert "gamma" in command(f"train {SMALL} --seed 3 --gamma 0.5 --out", trained, status=1)
    assert_same_weights(ppo.load(trained), before)


def test_several_seeds(command, tmp_path):
    output = command(f"train {SMALL} --num-seeds 2 --out seeds")
    run_returns = [float(x) for x in re.search(r"each run: (.*)", output)[1].split()]
    assert parse_number("evaluated return", output) == pytest.approx(np.mean(run_returns), rel=1e-3)
    second = command("evaluate seeds --run 1 --episodes 8")
    assert parse_number("evaluated return", second) == run_returns[1]
    changed = command("evaluate seeds --episodes 8 --env-params max_steps_in_episode=3")
    assert "each run: 3 3" in changed
    assert "from 0 to 1" in command("render seeds --run 2", status=1)
    command("export seeds --run 1")
    act = jax.export.deserialize(bytearray((tmp_path / "seeds/policy.jaxexport").read_bytes())).call
    obs = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
    np.testing.assert_array_equal(act(obs), ppo.load("seeds")[1].policy.act(obs))


def test_plot_and_render(command, trained, tmp_path):
    command("plot", trained)
    with Image.open(trained / "plot.png") as image:
        assert image.width > 500
    line = "render --env-params max_steps_in_episode=4 --out new/a.gif"
    assert "return 4" in command(line, trained)
    with Image.open(tmp_path / "new/a.gif") as gif:
        assert gif.n_frames > 1


def test_a_policy_saved_alone_needs_an_environment(command, trained):
    ppo.save("policy.safetensors", ppo.load(trained).policy)
    assert "--env" in command("evaluate policy.safetensors", status=2)
    assert "policy alone" in command("plot policy.safetensors", status=1)
    alone = command("evaluate policy.safetensors --env CartPole-v1 --episodes 8")
    assert alone == command("evaluate --episodes 8", trained)
    assert "would overwrite" in command(
        "export policy.safetensors --out policy.safetensors", status=1
    )
    assert isinstance(ppo.load("policy.safetensors"), ppo.Policy)


def test_sweep_ranks_and_its_directory_loads(command, tmp_path):
    grid = "--grid env_params.max_steps_in_episode=3,5,4"
    output = command(f"sweep {SMALL} --num-seeds 2 --out swept {grid}")
    assert re.search(r"^best: --env-params max_steps_in_episode=5$", output, re.M)
    assert parse_number("evaluated return", command("evaluate swept --run 0 --episodes 8")) == 5
    command("plot swept --out curves.svg")
    assert "max_steps_in_episode=4" in (tmp_path / "curves.svg").read_text(encoding="utf-8")


def test_sweep_compares_and_retrains_variants(command):
    variants = " ".join(
        f"--variant {name} env_params.max_steps_in_episode={limit}"
        for name, limit in {"short": 3, "long": 5, "medium": 4}.items()
    )
    output = command(f"sweep {SMALL} --num-seeds 2 --retrain 1 --out swept {variants}")
    assert re.search(r"^ +1 +long +5 +5 +5 +5 +2 +0$", output, re.M)
    assert "probability that long beats short: 1.00 (95% interval 1.00 to 1.00)" in output
    assert output.endswith("best: --env-params max_steps_in_episode=5 # variant long\n")
    assert parse_number("evaluated return", command("evaluate swept --run 0 --episodes 8")) == 5


def test_sweep_takes_a_scheduler_and_its_options(command):
    line = f"sweep {SMALL} --num-seeds 2 --samples 3 --grid gamma=uniform:0.5:1 --scheduler"
    command(f"{line} halving --scheduler-options num-rungs=2 --out halved")
    assert ppo.load_sweep("halved").table()["timesteps"].tolist() == [384, 128, 128]
    output = command(f"{line} pbt --out population")
    assert re.search(r"^best: setting \d\n +update +timesteps +setting +gamma$", output, re.M)
    assert ppo.load_sweep("population").trace_schedule()["update"].tolist() == [0, 1, 2]


def test_an_untrained_checkpoint_is_refused_and_an_unfinished_one_states_its_progress(
    command, capsys, tmp_path
):
    def copy_first_checkpoint(_):
        shutil.copytree("unfinished", "untrained")
        return True

    key = jax.random.key(3)
    ppo.run(key, CONFIG, directory="unfinished", callbacks=copy_first_checkpoint, progress=False)
    for name in ("evaluate", "export", "render", "plot"):
        assert "untrained: it was saved at update 0 of 3" in command(f"{name} untrained", status=1)
    assert not (tmp_path / "untrained/policy.jaxexport").exists()
    assert cli.main(["evaluate", "unfinished", "--episodes", "8"]) == 0
    assert "unfinished: it holds 1 of 3 updates" in capsys.readouterr().err


def test_evaluate_refuses_nan_and_unread_env_params(command, trained):
    assert "to NaN" in command("evaluate --env-params gravity=nan", trained, status=1)
    assert "never reads" in command("evaluate --env-params masscart=2", trained, status=1)


def test_plot_needs_no_environment(command, trained, tmp_path):
    saved = ppo.load(trained)
    ppo.save("custom.safetensors", saved.replace(config=saved.config.replace(env=Probe())))
    command("plot custom.safetensors --out custom.svg")
    assert "Probe" in (tmp_path / "custom.svg").read_text(encoding="utf-8")


def test_envs(command, monkeypatch):
    monkeypatch.setattr(ppo.envs, "SUITES", {})  # importing every suite takes long
    assert {"CartPole-v1", "Breakout-MinAtar"} <= set(command("envs").splitlines())


def test_divergence_is_an_error(command):
    message = command(f"train {SMALL} --learning-rate 1e38 --out none", status=1)
    assert "NaN or infinite in update" in message.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("trian", 2, "did you mean 'train'?"),
        ("train", 2, "name an environment"),
        ("train Cartpole-v0", 1, "did you mean 'CartPole-v1'?"),
        ("train CartPole-v1 extra", 2, "'extra' was not expected"),
        ("train CartPole-v1 --learning-rat=1", 2, "did you mean '--learning-rate'?"),
        ("train CartPole-v1 --gamma 1.5", 1, "gamma must be between 0 and 1, not 1.5"),
        ("train CartPole-v1 --gamma", 2, "--gamma"),
        ("train CartPole-v1 --clip-eps x", 2, "--clip-eps: expected a number or None, not 'x'"),
        ("train CartPole-v1 --num-envs 1.5", 2, "expected an integer, not '1.5'; see"),
        ("train CartPole-v1 --activation rlu", 2, "relu"),
        ("train CartPole-v1 --anneal-lr false", 2, "--no-NAME"),
        ("train CartPole-v1 --num-minibatches 7", 1, "such as 8"),
        ("train CartPole-v1 --num-seeds 0", 1, "--num-seeds must be at least 1"),
        ("train CartPole-v1 --eval-episodes -1", 1, "--eval-episodes must be at least 0"),
        ("train CartPole-v1 --seed 4294967296", 2, "--seed must be from 0"),
        ("train CartPole-v1 --env-params gravty=1", 1, "did you mean 'gravity'?"),
        ("train CartPole-v1 --env-params gravity 1", 2, "NAME=VALUE"),
        ("train CartPole-v1 --config missing.toml", 1, "missing.toml"),
        ("train CartPole-v1 --process-id 0", 2, "go together"),
        ("sweep CartPole-v1", 2, "--grid"),
        ("sweep CartPole-v1 --variant gamma=0.9", 2, "--variant starts with a name"),
        ("sweep CartPole-v1 --variant a --variant a", 2, "--variant a is given twice"),
        ("sweep CartPole-v1 --variant a gama=0.9", 1, "variant 'a': unknown Config field"),
        ("sweep CartPole-v1 --variant a --retrain -1", 1, "--retrain must be at least 0"),
        ("sweep CartPole-v1 --variant a --scheduler bpt", 2, "halving or pbt"),
        ("sweep CartPole-v1 --variant a --scheduler-options factor=2", 2, "needs --scheduler"),
        ("sweep X --variant a --scheduler pbt --scheduler-options rounds=2", 2, "'num_rounds'?"),
        ("sweep CartPole-v1 --grid num_epochs=1,2 --scheduler pbt", 1, "not possible for num_e"),
        ("sweep CartPole-v1 --grid gama=0.9", 1, "did you mean 'gamma'?"),
        ("sweep CartPole-v1 --grid gamma=0.9:1", 2, "uniform:LOW:HIGH"),
        ("sweep CartPole-v1 --grid gamma=0.91 gamma=0.99", 2, "as in gamma=0.91,0.99"),
        ("sweep CartPole-v1 --grid vf-coef=1 --grid vf_coef=2", 2, "vf_coef twice"),
        ("train CartPole-v1 --env-params gravity=1 gravity=2", 2, "gravity twice"),
        ("train CartPole-v1 --log-info discount=sum discount=mean", 2, "discount twice"),
        ("train CartPole-v1 --env-params masscart=2", 1, "masscart, which CartPole-v1 never"),
        ("sweep CartPole-v1 --grid env_params.masscart=1,2", 1, "never reads"),
        ("train CartPole-v1 --env-params gravity=nan", 1, "sets gravity to NaN"),
        ("train Acrobot-v1 --env-params available_torque=[1,nan,0]", 1, "to NaN"),
        ("sweep CartPole-v1 --grid env_params.gravity=1,nan", 1, "sets gravity to NaN"),
        ("train CartPole-v1 --num-envs 1e9", 1, "num_envs must be at most 100,000,000"),
        ("train CartPole-v1 --num-seeds 1e7", 1, "--num-seeds must be at most 100,000"),
        ("train CartPole-v1 --num-seeds 1e4 --num-envs 1e5", 1, "num_seeds=10000 x num_envs"),
        ("train CartPole-v1 --eval-episodes 1e9", 1, "--eval-episodes must be at most"),
        ("sweep CartPole-v1 --grid gamma=uniform:0:1 --samples 1e7", 1, "samples must be at most"),
        ("sweep CartPole-v1 --grid gamma=uniform:0:1 --samples 20 --num-seeds 1e5", 1, "20 sett"),
        ("evaluate", 2, "SOURCE"),
        ("evaluate nowhere", 1, "nowhere"),
        ("render .", 1, "checkpoint"),
    ],
)
def test_an_error_is_one_line_and_creates_no_file(line, status, expected, command, tmp_path):
    (message,) = command(line, status=status).splitlines()
    assert message.startswith("purejaxppo: ")
    assert expected in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gama = 0.9", "a.toml: unknown setting 'gama'; did you mean 'gamma'?"),
        ("gamma = 0.9\nanneal_lr = False", "a.toml is not valid TOML: Invalid value (at line 2"),
        ("env_params = 3", "a table, [env_params]"),
        ("[gamma]\nx = 1", "gamma = VALUE"),
        ("[grid]\ngamma = [0.9]", "purejaxppo sweep"),
        ("vf_coef = 1\nvf-coef = 2", "a.toml sets vf_coef twice"),
        ("seed = 0.5", "a.toml: "),
    ],
)
def test_an_error_in_the_config_file(text, expected, command, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    (message,) = command("train CartPole-v1 --config a.toml", status=2).splitlines()
    assert expected in message


def test_interruptions_and_tracebacks(command, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(commands, "run_envs", interrupt)
    assert command("envs", status=130) == "purejaxppo: interrupted\n"
    with pytest.raises(ValueError, match="gamma"):
        command("train CartPole-v1 --gamma 2 --traceback")


@pytest.mark.skipif(
    sys.platform != "linux", reason="moves the user's cache directory as Linux does"
)
def test_the_cache_replaces_truncated_entries_and_then_nothing_compiles(tmp_path):
    script = """
import sys, jax
from purejaxppo.cli import main
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
assert main(sys.argv[1:]) == 0
assert 0 < jax.config.jax_compilation_cache_max_size <= 2**30
print("compiled:", events.count("compile_requests_use_cache") - events.count("cache_hits"))
"""
    environment = {name: x for name, x in os.environ.items() if "CACHE" not in name.split("_")}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")

    def count_compilations(seed):
        args = [sys.executable, "-c", script, "train", *SMALL.split(), "--seed", seed]
        process = subprocess.run(
            args, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return parse_number("compiled", process.stdout)

    assert count_compilations("0") > 0
    entries = sorted((tmp_path / "cache/purejaxppo").glob("*-cache"), key=os.path.getsize)
    os.truncate(entries[-1], entries[-1].stat().st_size // 2)
    os.truncate(entries[0], 0)
    assert count_compilations("0") > 0
    assert count_compilations("1") == 0


def test_two_processes_train_one_run(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    environment.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    line = f"-m purejaxppo train {SMALL} --coordinator {address} --num-processes 2 --process-id"
    processes = [
        subprocess.Popen(
            [sys.executable, *line.split(), index],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in "01"
    ]
    try:
        first, second = (process.communicate(timeout=900)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "evaluated return" in first
    assert "evaluated return" not in second
    (output_directory,) = tmp_path.glob("runs/*")
    assert ppo.load(output_directory).config.num_devices == 2


def test_an_error_says_which_of_its_values_came_from_the_preset(command):
    error = command("train Snake-misc --num-devices 2 --split networks", status=1)
    assert "critic='shared' ties" in error and "(the preset sets critic)" in error
