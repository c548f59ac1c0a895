import re

import jax
import jax.numpy as jnp
import optax
import pytest
from fused_cases import CASES, KEY, create_config, describe_xla_environment
from simulated_gpu.targets import A100, H100, L4, T4, use_target
from toys import Toy

import purejaxppo as ppo
from purejaxppo.kernels import selection, support, verification
from purejaxppo.loop.training import describe_backend

CONFIG = create_config("CartPole-v1", 4, 8, 1, total_timesteps=64)


def center_advantages(outputs, batch, config):
    centered = batch.replace(advantage=batch.advantage - batch.advantage.mean())
    return ppo.ppo_loss(outputs, centered, config)


def decay_weights(outputs, batch, config):
    loss, extras = ppo.ppo_loss(outputs, batch, config)
    return loss + sum(x.sum() for x in jax.tree.leaves(outputs.policy)[:1]), extras


def penalize_features(outputs, batch, config):
    loss, extras = ppo.ppo_loss(outputs, batch, config)
    return loss + sum(x.mean() for x in jax.tree.leaves(outputs.features)), extras


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "fused"),
        ({"backend": "xla"}, "xla (backend='xla')"),
        ({"memory": "gru"}, "xla (the kernels need memory=None)"),
        ({"critic": "shared"}, describe_xla_environment("the trunk is shared")),
        (
            {"hidden_sizes": (64, 129)},
            "xla (hidden_sizes=(64, 129) is not 1 to 3 layers of up to 128 units)",
        ),
        (
            {"env": "Breakout-MinAtar"},
            describe_xla_environment("400 network inputs exceed the kernels' limit of 64"),
        ),
        (
            {"env": Toy(show=lambda *_: jnp.zeros(1025))},
            "xla (1,025 network inputs exceed the kernels' limit of 1,024)",
        ),
        ({"optimizer": optax.sgd}, "fused"),
        ({"num_devices": 2, "split": "networks"}, "fused"),
        ({"env": "Pendulum-v1", "distribution": "state_dependent_gaussian"}, "fused"),
        ({"value_head": "hl_gauss"}, "xla (the kernels need value_head='scalar')"),
        (
            {"advantage_scope": "minibatch"},
            "fused rollout, xla epochs (the kernels need advantage_scope='rollout')",
        ),
        (
            {"loss": decay_weights},
            "fused rollout, xla epochs (the loss does not fuse: it reads outputs.policy)",
        ),
        (
            {"loss": penalize_features},
            "fused rollout, xla epochs (the loss does not fuse: it reads outputs.features)",
        ),
        (
            {"loss": center_advantages},
            "fused rollout, xla epochs (the loss does not fuse: it relates the samples",
        ),
    ],
)
def test_auto_gives_the_cause_of_xla_and_fused_raises_it(changes, expected):
    config = CONFIG.replace(**changes)
    with use_target(H100, "trace"):
        description = describe_backend(config)
        assert description == expected or (description.startswith(expected) and "loss" in changes)
        if "xla" in expected and "fused epochs" not in expected and "backend" not in changes:
            with pytest.raises(ValueError, match="backend='fused' does not fit") as raised:
                ppo.train(KEY, config.replace(backend="fused"))
            assert expected.partition("(")[2][:-1] in str(raised.value)


def print_loss(outputs, batch, config):
    loss, extras = ppo.ppo_loss(outputs, batch, config)
    jax.debug.print("{}", loss)
    return loss, extras


@pytest.mark.parametrize(
    ("pay", "loss", "cause"),
    [
        (lambda state, *_: jax.debug.print("{}", state.cue) or 1.0, ppo.ppo_loss, "side effect"),
        (lambda *_: 1.0, print_loss, "the loss does not fuse: it has a side effect"),
        (
            lambda state, *_: jnp.convolve(state.cue, jnp.ones(2)).sum(),
            ppo.ppo_loss,
            "primitive conv",
        ),
        (lambda state, *_: jnp.fft.rfft(state.cue).real.sum(), ppo.ppo_loss, "primitive fft"),
        (lambda state, *_: state.cue.view(jnp.uint8).sum(), ppo.ppo_loss, "xla environment"),
    ],
)
def test_code_that_no_kernel_can_hold_runs_on_xla(pay, loss, cause):
    config = CONFIG.replace(env=Toy(pay=pay), loss=loss)
    with use_target(H100, "trace"):
        assert cause in describe_backend(config)
        assert "fused_kernel" in str(ppo.train.trace(KEY, config).jaxpr)  # for the other part


def test_bytes_and_flags_keep_their_types_in_the_rollout():
    with use_target(H100, "trace"):
        program = str(
            ppo.train.trace(KEY, CASES["shared trunk on 1,024 bytes and flags"].config).jaxpr
        )
    assert "u8[13,5,16,32]" in program and "bool[13,5,16,32]" in program
    assert "f32[13,5,16,32]" not in program


def test_a_request_for_more_precision_is_honored():
    with use_target(H100, "trace"), jax.default_matmul_precision("highest"):
        assert describe_backend(CONFIG) == "xla (jax_default_matmul_precision is 'highest')"


def test_the_shared_memory_of_the_device_is_respected():
    config = CONFIG.replace(env=Toy(show=lambda *_: jnp.zeros(48)), hidden_sizes=(64, 64, 64))
    with use_target(H100, "trace"):
        assert not selection.select_parts(ppo.init, config).has_wide_epochs
    with use_target(L4, "trace"):
        assert selection.select_parts(ppo.init, config).has_wide_epochs
    with use_target(T4, "trace"):
        pattern = r"fused rollout, xla epochs \(.* bytes of shared memory .* capability 8\)"
        assert re.fullmatch(pattern, describe_backend(config))


def test_a_t4_fuses_the_default_config_and_the_classic_control_presets():
    names = [
        "CartPole-v1",
        "Acrobot-v1",
        "MountainCar-v0",
        "MountainCarContinuous-v0",
        "Pendulum-v1",
    ]
    configs = [ppo.preset(name, scale=scale) for name in names for scale in ("cpu", "gpu")]
    with use_target(T4, "trace"):
        assert set(map(describe_backend, [ppo.Config("CartPole-v1"), *configs])) == {"fused"}
        assert "fused" not in describe_backend(CONFIG.replace(hidden_sizes=(128,)))


def test_the_backend_is_selected_once(monkeypatch):
    calls, check = [], support.check_networks
    monkeypatch.setattr(support, "check_networks", lambda *x: calls.append(None) or check(*x))
    config = CONFIG.replace(hidden_sizes=(9,))
    with use_target(H100, "trace"):
        describe_backend(config)
        ppo.train.trace(KEY, config.replace(gamma=0.5))
        jax.eval_shape(jax.vmap(lambda x: ppo.train(KEY, config.replace(gamma=x))), jnp.ones(2))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("capability", "is_target"),
    [
        ("7.0", False),
        ("7.5", True),
        ("13.0", False),
        ("gfx942", False),
        ("8.0", True),
        ("12.0", True),
    ],
)
def test_which_devices_are_targets(monkeypatch, capability, is_target):
    fields = dict(
        compute_capability=capability,
        device_kind="card",
        core_count=1,
        shared_memory_per_block_optin=1,
    )
    monkeypatch.setattr(selection, "get_default_device", lambda: type("Device", (), fields))
    assert isinstance(selection.find_target(), selection.Target) == is_target


def test_an_untested_architecture_is_checked_first(monkeypatch):
    monkeypatch.setattr(verification, "verify_once", lambda target: f"wrong on {target.capability}")
    monkeypatch.setattr(selection, "find_target", lambda: A100._replace(capability="8.6"))
    assert describe_backend(CONFIG) == "xla (wrong on 8.6)"


def test_on_a_cpu_run_names_the_device_and_fused_raises(capsys, tmp_path):
    with jax.default_device("cpu"):
        with pytest.raises(ValueError, match=r"does not fit: .*the device is cpu"):
            ppo.run(KEY, CONFIG.replace(backend="fused"), directory=tmp_path / "run")
        assert not (tmp_path / "run").exists()
        ppo.run(KEY, CONFIG)
    assert "backend: xla (the kernels need an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.parametrize("name", CASES)
def test_every_kernel_lowers_for_cuda_and_none_for_a_cpu(name):
    with use_target(CASES[name].target, "trace"):
        traced = ppo.train.trace(KEY, CASES[name].config)
    on_cuda, on_cpu = (traced.lower(lowering_platforms=(x,)).as_text() for x in ("cuda", "cpu"))
    kernels = set(re.findall(r'@mosaic_gpu\w*\(.*?kernel_hash = (".*?"), ', on_cuda))
    # Two scans, a rollout with its values or one policy step, and one to three for the epochs.
    counts = {"agents that finish early": 4, "wide inputs on an XLA rollout": 5}
    counts |= dict.fromkeys(["spread with kl_stop", "two devices", "128 units", "Breakout"], 6)
    counts |= {"shared trunk on 1,024 bytes and flags": 6, "masks in a fused policy": 6}
    counts["own inputs and optimizer on two devices"] = 6
    assert len(kernels) == counts.get(name, 5)
    assert "xf16" not in on_cpu
