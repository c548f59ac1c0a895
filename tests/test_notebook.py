import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import nbformat
import pytest
from nbclient import NotebookClient

import purejaxppo as ppo

pytestmark = pytest.mark.optimized

NOTEBOOK = Path(__file__).parent.parent / "docs" / "colab.ipynb"
SMALL_SIZES = """
config = config.replace(
    num_envs=4, num_steps=32, num_epochs=1, num_minibatches=1, total_timesteps=512
)
num_seeds, setting_count = 2, 3
"""


@pytest.fixture
def notebook():
    return nbformat.read(NOTEBOOK, as_version=4)


def get_cell(notebook, name):
    return next(cell for cell in notebook.cells if cell.id == name)


def test_notebook_is_valid_and_stores_no_outputs(notebook):
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


def test_notebook_runs_at_a_small_size(notebook, tmp_path):
    get_cell(notebook, "device").source += SMALL_SIZES
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    def get_stdout(name):
        outputs = get_cell(notebook, name).outputs
        return "".join(output.text for output in outputs if output.get("name") == "stdout")

    def get_mime_types(name):
        return {
            kind for output in get_cell(notebook, name).outputs for kind in output.get("data", ())
        }

    assert " found " in get_stdout("device")
    assert "image/png" in get_mime_types("seeds") & get_mime_types("sweep")
    assert "best of 6 runs" in get_stdout("sweep")
    assert "image/gif" in get_mime_types("watch")
    assert "stopped after 256 steps\nfinished after 512 steps" in get_stdout("resume")
    loaded, exported = (line.split(":")[1].strip() for line in get_stdout("save").splitlines())
    assert loaded == exported


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerator_gets_the_gpu_preset_and_hundreds_of_runs(notebook, monkeypatch, platform):
    monkeypatch.setattr(ppo, "tune_cpu", Mock())
    monkeypatch.setattr("jax.devices", lambda: [Mock(platform=platform)])
    namespace = {}
    exec(get_cell(notebook, "device").source, namespace)
    assert namespace["config"] == ppo.preset("CartPole-v1", scale="gpu")
    run_count = namespace["setting_count"] * namespace["num_seeds"]
    assert run_count >= 200
    assert f"{run_count} runs" in get_cell(notebook, "sweep-text").source


@pytest.fixture
def pip_commands(tmp_path, monkeypatch):
    commands = []

    def record_command(args, **_):
        commands.append(args)
        return subprocess.CompletedProcess(args, 0)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "run", record_command)
    return commands


def test_install_needs_a_source_unless_the_package_is_present(notebook, pip_commands, monkeypatch):
    source = get_cell(notebook, "install").source
    exec(source, {})
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match="set SOURCE"):
        exec(source, {})
    assert not pip_commands


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ("jax_cuda12_plugin", ["jax[cuda12]"]),
        ("jax-cuda13-plugin", ["jax[cuda13]"]),
        ("libtpu", ["jax[tpu]"]),
        ("jaxlib", []),
    ],
)
def test_install_upgrades_the_accelerator_package_with_jax(
    notebook, pip_commands, tmp_path, monkeypatch, installed, expected
):
    (tmp_path / "purejaxppo").mkdir()
    source = get_cell(notebook, "install").source.replace('SOURCE = ""', 'SOURCE = "purejaxppo"')
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda _: None)
        patch.setattr(
            importlib.metadata, "distributions", lambda: [SimpleNamespace(name=installed)]
        )
        exec(source, {})
    (command,) = pip_commands
    # An absolute path: the bare name would mean a package index.
    assert command[4:] == [str(tmp_path / "purejaxppo"), *expected, "flatbuffers"]


def test_install_asks_for_a_restart_if_an_imported_package_was_upgraded(notebook, monkeypatch):
    monkeypatch.setattr("numpy.__version__", "2.0.2")
    with pytest.raises(RuntimeError, match=r"numpy was upgraded .* restart the session"):
        exec(get_cell(notebook, "install").source, {})


def test_each_cell_that_writes_flushes_drive(notebook, monkeypatch):
    drive = Mock()
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=drive))
    namespace = {"sys": sys, "Path": Path, "device": SimpleNamespace(platform="gpu")}
    exec(get_cell(notebook, "storage").source, namespace)
    namespace["flush_drive"]()
    assert [call[0] for call in drive.method_calls] == ["mount", "flush_and_unmount", "mount"]
    writing_cells = [cell for cell in notebook.cells if "output_directory /" in cell.source]
    assert writing_cells
    assert all("flush_drive()" in cell.source for cell in writing_cells)
