"""The package installs from a wheel and from a git URL, and runs outside the checkout."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
TRAIN = """train CartPole-v1 --num-envs 4 --num-steps 8 --num-epochs 1 --num-minibatches 1
    --total-timesteps 64 --eval-episodes 2"""


def run_process(*args, **options):
    process = subprocess.run(list(map(str, args)), capture_output=True, encoding="utf-8", **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_pip(*args):
    """The dependencies and the build backend are those of this environment: no network."""
    run_process(
        sys.executable, "-m", "pip", *args, "--no-deps", "--no-index", "--no-build-isolation"
    )


def list_files(package):
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package).as_posix() for path in files}


def run_installed(target, *args):
    environment = os.environ | {"PYTHONPATH": str(target)}
    environment.setdefault("JAX_COMPILATION_CACHE_DIR", str(target.parent / "cache"))
    return run_process(sys.executable, *args, cwd=target.parent, env=environment)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that what is not committed yet is tested too."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "purejaxppo", directory / "purejaxppo", ignore=ignore)
    return directory


def check_install(source, target):
    assert list_files(target / "purejaxppo") == list_files(source / "purejaxppo")
    assert {"py.typed", "__init__.pyi"} <= list_files(target / "purejaxppo")
    module_path = run_installed(target, "-c", "import purejaxppo; print(purejaxppo.__file__)")
    assert Path(module_path.strip()).is_relative_to(target)


def test_a_built_wheel_trains(source, tmp_path):
    run_pip("wheel", source, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    target = tmp_path / "site"
    run_pip("install", wheel, "--target", target, "--no-compile")
    check_install(source, target)
    output = run_installed(target, target / "bin" / "purejaxppo", *TRAIN.split())
    assert "evaluated return" in output
    assert "steps per second" in output


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs(source, tmp_path):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in ("init", "add .", "commit --no-gpg-sign -m source"):
        run_process(*git, *arguments.split(), cwd=source)
    target = tmp_path / "site"
    run_pip("install", f"git+{source.as_uri()}", "--target", target, "--no-compile")
    check_install(source, target)
    assert "--total-timesteps" in run_installed(target, "-m", "purejaxppo", "train", "--help")


def test_whatever_is_imported_is_declared():
    """A fresh install lacks what this environment happens to have."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "purejaxppo").rglob("*.py"))
    imported = set(re.findall(r"^(?:import|from) (\w+)", "\n".join(sources), re.M))
    providers = importlib.metadata.packages_distributions()
    undeclared = [
        name
        for name in imported & providers.keys() - sys.stdlib_module_names
        if declared.isdisjoint(map(canonicalize_name, providers[name]))
    ]
    assert undeclared == []


def test_ci_runs_the_test_command_of_the_readme():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (command,) = re.findall(r"^pip install .* pytest$", readme, re.M)
    assert command in (ROOT / ".ci" / "run").read_text(encoding="utf-8")
