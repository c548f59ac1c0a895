"""Names of the optional suites, whether or not those are installed."""

import subprocess
import sys

import pytest

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs.suite_presets import SUITE_PRESETS


@pytest.fixture
def no_extras(monkeypatch):
    for package in envs.SUITES.values():
        monkeypatch.setitem(sys.modules, package, None)


@pytest.mark.parametrize("name", SUITE_PRESETS)
def test_a_missing_extra_gives_the_install_command(name, no_extras):
    suite = name.partition("/")[0]
    with pytest.raises(ModuleNotFoundError, match=rf"pip install '\.\[{suite}\]'"):
        ppo.Config(env=name)


def test_only_installed_suites_are_listed(no_extras):
    names = envs.list_installed_names()
    assert "CartPole-v1" in names
    assert not any("/" in name for name in names)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Brax/ant", "did you mean 'brax'"),
        ("antelope", "start with brax/"),
        ("ant", "did you mean 'brax/ant'"),
        ("LunarLander-v3", "did you mean 'gymnasium/LunarLander-v3'"),
        ("ALE/Pong-v5", "did you mean 'gymnasium/ALE/Pong-v5'"),
        ("gymnasium/connect_four", "did you mean 'pgx/connect_four'"),
        ("overcooked", "did you mean 'jaxmarl/overcooked'"),
        ("Navix-Empty-5x5-v0", "did you mean 'navix/Navix-Empty-5x5-v0'"),
        ("MiniGrid-Empty-5x5", "did you mean 'xminigrid/MiniGrid-Empty-5x5'"),
        ("Cartpole-v1", "did you mean 'CartPole-v1'"),
    ],
)
def test_a_wrong_or_missing_prefix_is_reported(name, message):
    with pytest.raises(ValueError, match=message):
        ppo.Config(env=name)


@pytest.mark.parametrize("name", SUITE_PRESETS)
def test_presets_are_valid_settings(name):
    assert ppo.Config(env="CartPole-v1", **SUITE_PRESETS[name]).num_updates >= 100


def test_a_config_with_a_gymnax_name_imports_no_suite():
    code = (
        "import sys, purejaxppo as ppo; ppo.Config(env='CartPole-v1'); "
        f"print(*sys.modules.keys() & {{'gymnax', *{list(envs.SUITES.values())}}})"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert output.stdout.split() == []
