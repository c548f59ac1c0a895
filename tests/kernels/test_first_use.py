"""What the check at first use covers, and its record on disk."""

import jax
import numpy as np
import platformdirs
import pytest
from simulated_gpu.targets import A100, H100

from purejaxppo.kernels import verification
from purejaxppo.kernels.probe import create_probe


@pytest.fixture
def verify(monkeypatch, tmp_path):
    """Return a function that checks as a new process would, and whether the kernels ran."""
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)

    def verify_in_new_process(target=A100, driver="580.1", cause=None):
        calls = []
        monkeypatch.setattr(verification, "_get_driver_version", lambda: driver)
        monkeypatch.setattr(verification, "find_disagreement", lambda x: calls.append(x) or cause)
        assert verification.verify_once.__wrapped__(target) == cause
        return bool(calls)

    return verify_in_new_process


def test_a_machine_pays_once(verify, monkeypatch):
    assert [verify(), verify()] == [True, False]
    assert verify(target=H100) and verify(driver="590.2")
    for module in (jax, verification):
        monkeypatch.setattr(module, "__version__", "99")
        assert [verify(), verify()] == [True, False]


def test_a_failure_or_an_unknown_driver_is_not_recorded(verify):
    assert verify(cause="wrong") and verify(cause="wrong")
    assert verify(driver=None) and verify(driver=None)


def test_a_cache_that_cannot_be_written_is_no_error(verify, tmp_path):
    (tmp_path / "purejaxppo").touch()
    assert verify() and verify()


def test_the_discrete_probe_ends_episodes_both_ways_and_is_far_from_ties():
    probe = create_probe(is_discrete=True)
    _, record = jax.jit(verification._step_environments, static_argnums=0)(None, probe)
    assert record.step.terminated.any() and record.step.truncated.any()
    assert not record.step.done[0].any() and set(np.unique(record.sample)) == {0, 1, 2}
    scores = np.sort(record.head + probe.noise)
    assert (scores[..., -1] - scores[..., -2]).min() > 0.02
