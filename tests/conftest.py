import gc
import sys
from types import SimpleNamespace

import jax
import pytest

from purejaxppo.kernels.selection import find_target
from purejaxppo.xla import platform

pytest.register_assert_rewrite("fused_cases")

# Before JAX starts, so that any test can shard. Unsharded work stays on the first device.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True, scope="module")
def compile_quickly(request):
    """Most tests spend their time compiling, so they skip XLA's machine-code optimisation.

    A module marked `optimized` is compiled as users' programs are.
    """
    quick = request.node.get_closest_marker("optimized") is None
    jax.config.update("jax_disable_most_optimizations", quick)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(quick)))  # for child processes
        yield


@pytest.fixture(autouse=True, scope="module")
def release_resources():
    """Free each module's executables and figures.

    An executable holds memory mappings, of which Linux allows a process 65,530 by default.
    """
    yield
    jax.clear_caches()
    gc.collect()
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(scope="module")
def float32_matmuls():
    """Full precision on an accelerator, for tests of exact values; it also selects XLA."""
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield


@pytest.fixture
def accelerator(monkeypatch):
    """Trace the XLA program that a GPU or TPU would get."""
    monkeypatch.setattr(platform, "get_default_device", lambda: SimpleNamespace(platform="gpu"))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def plant_fault(monkeypatch):
    """As `monkeypatch.setattr`, for code whose traces JAX caches."""
    jax.clear_caches()
    yield monkeypatch.setattr
    monkeypatch.undo()
    jax.clear_caches()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and isinstance(cause := find_target(), str):
        pytest.skip(cause)
