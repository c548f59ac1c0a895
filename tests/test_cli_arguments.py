"""Parsing of flags and files into a Config. Nothing here trains."""

import dataclasses
import shlex
import subprocess
import sys

import numpy as np
import pytest

import purejaxppo as ppo
from purejaxppo import presets
from purejaxppo.cli.arguments import parse_arguments
from purejaxppo.cli.commands import build_config, build_grid
from purejaxppo.cli.schema import COMMAND_OPTIONS
from purejaxppo.cli.values import UsageError
from purejaxppo.config.fields import Settings
from purejaxppo.sweeps.search import apply_setting

FILE = """# Pendel, größer
env = "Pendulum-v1"
total_timesteps = 1e6
gamma = 0.9
clip_eps = "none"
anneal_lr = false
hidden_sizes = [32, 16]
seed = 7
progress = false

[env_params]
g = 5
max_steps_in_episode = 100
"""
FROM_FILE = {
    "total_timesteps": 1_000_000,
    "gamma": 0.9,
    "clip_eps": None,
    "anneal_lr": False,
    "hidden_sizes": (32, 16),
    "env_params": {"g": 5, "max_steps_in_episode": 100},
}


@pytest.fixture(autouse=True)
def enter_directory_with_config_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.toml").write_text(FILE, encoding="utf-8")


def parse_options(line):
    return parse_arguments(shlex.split(line))[1]


def parse_config(line):
    return build_config(parse_options(line))


def test_help_lists_every_plain_field_and_imports_no_jax():
    script = f"""
import sys
from purejaxppo.cli import main
assert main([]) == main(["--version"]) == 0
assert all(main([command, "--help"]) == 0 for command in {list(COMMAND_OPTIONS)})
assert not {{"jax", "numpy", "matplotlib"}} & sys.modules.keys()
"""
    text = subprocess.check_output([sys.executable, "-c", script], encoding="utf-8")
    flags = [f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(Settings)]
    assert [flag for flag in flags if flag not in text] == []
    assert "The discount." in text


def test_flags_of_every_kind():
    line = """train Pendulum-v1 --total-timesteps 1e6 --num_envs=32 --clip-eps none --kl-coef 1
        --no-anneal-lr --squash-actions --bootstrap-truncation false --hidden-sizes 32 16
        --log-std-init -1 --memory gru --log-info discount=mean
        --env-params g=5 m=2.5 --env-params max_steps_in_episode=100"""
    assert parse_config(line) == ppo.preset(
        "Pendulum-v1",
        total_timesteps=1_000_000,
        num_envs=32,
        clip_eps=None,
        kl_coef=1.0,
        anneal_lr=False,
        squash_actions=True,
        bootstrap_truncation=False,
        hidden_sizes=(32, 16),
        log_std_init=-1.0,
        memory="gru",
        log_info={"discount": "mean"},
        env_params={"g": 5, "m": 2.5, "max_steps_in_episode": 100},
    )


def test_the_file_overrides_the_preset_and_flags_override_both(monkeypatch):
    tuned = {"gamma": 0.5, "num_envs": 8, "num_epochs": 2, "env_params": {"g": 1, "l": 2}}
    monkeypatch.setitem(presets.PRESETS, "Pendulum-v1", tuned)
    assert parse_config("train Pendulum-v1") == ppo.Config("Pendulum-v1", **tuned)
    merged = parse_config("train --config a.toml")
    assert (merged.gamma, merged.num_envs) == (0.9, 8)
    assert merged.env_params == {"g": 5, "l": 2, "max_steps_in_episode": 100}
    # Each of these flags repeats the default of Config.
    line = "train --gamma 0.99 --config a.toml --anneal-lr --clip-eps=0.2 --num_envs 16 --seed 0"
    merged = parse_config(line + " --env-params g=10")
    assert (merged.gamma, merged.anneal_lr, merged.clip_eps) == (0.99, True, 0.2)
    assert (merged.num_envs, merged.num_epochs, merged.hidden_sizes) == (16, 2, (32, 16))
    assert merged.env_params == {"g": 10, "l": 2, "max_steps_in_episode": 100}
    assert parse_options(line).seed == 0
    assert parse_options(line + " --progress").progress


def test_scale_selects_the_preset_from_a_flag_or_a_file(tmp_path):
    (tmp_path / "b.toml").write_text('env = "Pendulum-v1"\nscale = "gpu"')
    expected = ppo.preset("Pendulum-v1", scale="gpu", gamma=0.5)
    assert parse_config("train Pendulum-v1 --scale gpu --gamma 0.5") == expected
    assert parse_config("sweep --config b.toml --gamma 0.5") == expected
    assert parse_config("train --config b.toml --scale cpu") == ppo.preset("Pendulum-v1")


def test_a_named_environment_overrides_the_files(tmp_path):
    (tmp_path / "b.toml").write_text('env = "Pendulum-v1"\nlearning-rate = 1\n[grid]\ngamma = [1]')
    assert parse_config("sweep Acrobot-v1 --config b.toml") == ppo.preset(
        "Acrobot-v1", learning_rate=1
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_windows_saved_it(encoding, newline, tmp_path):
    (tmp_path / "b.toml").write_text(FILE, encoding=encoding, newline=newline)
    options = parse_options("train --config b.toml")
    assert build_config(options) == ppo.preset("Pendulum-v1", **FROM_FILE)
    assert (options.seed, options.progress) == (7, False)


def test_a_grid_reads_the_same_from_flags_and_from_a_file(tmp_path):
    (tmp_path / "b.toml").write_text("""[grid]
hidden_sizes = [[64], [64, 64], []]
clip_eps = [0.2, "none"]
activation = ["tanh", "relu"]
anneal_lr = [true, false]
learning_rate = "log:1e-4:1e-2"
env_params.gravity = "uniform:5:10"
""")
    flags = """hidden_sizes=[64],[64,64],[] clip_eps=0.2,None activation=tanh,relu
        anneal_lr=true,False learning_rate=log:1e-4:1e-2 env_params.gravity=uniform:5:10"""
    for line in (f"sweep CartPole-v1 --grid {flags}", "sweep CartPole-v1 --config b.toml"):
        assert build_grid(parse_options(line)) == {
            "hidden_sizes": [[64], [64, 64], []],
            "clip_eps": [0.2, None],
            "activation": ["tanh", "relu"],
            "anneal_lr": [True, False],
            "learning_rate": ppo.LogUniform(1e-4, 1e-2),
            "env_params.gravity": ppo.Uniform(5, 10),
        }


def test_variants_and_a_scheduler_read_the_same_from_flags_and_from_a_file(tmp_path):
    (tmp_path / "b.toml").write_text("""scheduler = "pbt"
scheduler_options.num_rounds = 4
[variants.clip]
[variants.kl-penalty]
clip-eps = "none"
hidden_sizes = [8, 8]
env_params.gravity = 5
""")
    flags = """--variant clip --scheduler pbt --scheduler-options num_rounds=4
        --variant kl-penalty clip-eps=None hidden_sizes=[8,8] env_params.gravity=5"""
    penalty = {"clip_eps": None, "hidden_sizes": [8, 8], "env_params.gravity": 5}
    for arguments in (flags, "--config b.toml"):
        options = parse_options(f"sweep CartPole-v1 {arguments}")
        assert options.overrides["variants"] == {"clip": {}, "kl-penalty": penalty}
        assert options.scheduler == "pbt"
        assert options.overrides["scheduler_options"] == {"num_rounds": 4}


def test_an_array_in_env_params():
    params = parse_config("train Acrobot-v1 --env-params available_torque=[-2,0,2]").env_params
    np.testing.assert_array_equal(params["available_torque"], [-2, 0, 2])


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_a_file_that_is_not_utf8_is_refused(encoding, line, tmp_path):
    (tmp_path / "b.toml").write_text('seed = 1\nout = "größer"', encoding=encoding)
    with pytest.raises(UsageError, match=rf"b.toml is not valid UTF-8 .* line {line}\)"):
        parse_options("train --config b.toml")


def test_a_grid_flag_overrides_the_files_entry_and_keeps_the_others(tmp_path):
    (tmp_path / "b.toml").write_text("[grid]\nlearning-rate = [1, 2]\ngamma = [0.5]")
    options = parse_options("sweep CartPole-v1 --config b.toml --grid learning_rate=3")
    assert build_grid(options) == {"gamma": [0.5], "learning_rate": [3]}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ('["9,8", "12,5"]', ["9,8", "12,5"]),
        ('"9,8"', ["9,8"]),
        ('["", 1]', ["", 1]),
        ('[["9,8"], ["1e-3"], "1e-3"]', [["9,8"], ["1e-3"], 1e-3]),
        ('["a:b", "a]", "it\'s"]', ["a:b", "a]", "it's"]),
        ("[{g = 1, m = 2}, {g = 3}]", [{"g": 1, "m": 2}, {"g": 3}]),
    ],
)
def test_each_item_of_a_files_grid_is_one_value(entry, expected, tmp_path):
    (tmp_path / "b.toml").write_text(f"[grid]\nenv_params.g = {entry}")
    assert build_grid(parse_options("sweep --config b.toml")) == {"env_params.g": expected}


def test_a_quoted_item_of_a_grid_flag_is_one_value():
    options = parse_options("""sweep --grid 'env_params.g="9,8","12,5"' env=a:b,c""")
    assert build_grid(options) == {"env_params.g": ["9,8", "12,5"], "env": ["a:b", "c"]}


@pytest.mark.parametrize("value", ["9,8", ["9,8", "1"], {"x": 1}])
def test_text_is_refused_for_a_number_in_env_params(value):
    with pytest.raises(TypeError, match=r"env_params\['g'\] must be a number"):
        apply_setting(ppo.Config("Pendulum-v1"), {"env_params.g": value})


@pytest.mark.parametrize("values", ["1,000", "0,05"])
def test_a_comma_inside_a_number_is_refused(values):
    with pytest.raises(UsageError, match=f"{values} is ambiguous"):
        build_grid(parse_options(f"sweep --grid env_params.g={values}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('out = ["a", "b"]', "out takes one value"),
        ("metric = true", "metric takes a value, not true"),
        ("[grid]\nvf-coef = [1]\nvf_coef = [2]", r"\[grid\] sets vf_coef twice"),
        ("[variants.a]\nvf-coef = 1\nvf_coef = 2", r"\[variants.a\] sets vf_coef twice"),
        ('[variants.a]\nenv_params.g = 1\n"env_params.g" = 2', "sets env_params.g twice"),
    ],
)
def test_a_file_entry_that_would_be_misread_is_refused(content, message, tmp_path):
    (tmp_path / "b.toml").write_text(content)
    with pytest.raises(UsageError, match=message):
        parse_options("sweep --config b.toml")


def test_a_variant_may_be_named_none():
    options = parse_options("sweep --variant none clip_eps=none")
    assert options.overrides["variants"] == {"none": {"clip_eps": None}}
