"""URLs are refused wherever a path is expected."""

from pathlib import Path

import jax
import pytest
from runs import CONFIG

import purejaxppo as ppo
from purejaxppo.runtime.files import parse_local_path, write_atomically

KEY = jax.random.key(3)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("convert", [str, Path, lambda url: Path(url).absolute()])
@pytest.mark.parametrize("scheme", ["gs", "s3", "S3", "https", "git+ssh", "simplecache::s3"])
def test_a_url_is_refused_in_every_spelling(scheme, convert):
    url = f"{scheme}://bucket/run"
    with pytest.raises(ValueError) as error:
        parse_local_path(convert(url))
    assert str(error.value).startswith(f"{url} is a URL")


@pytest.mark.parametrize("path", ["C:/runs", "runs/12:30:00/a", "lr:0.1/a", "/tmp//a", "gs/a"])
def test_a_local_path_with_a_colon_is_accepted(path):
    assert parse_local_path(path) == Path(path)


def test_a_directory_named_like_a_scheme_is_reached_by_its_absolute_path(tmp_path):
    (tmp_path / "gs:" / "bucket").mkdir(parents=True)
    assert parse_local_path(tmp_path / "gs:" / "bucket").is_dir()
    with pytest.raises(ValueError, match="is a URL"):
        parse_local_path("gs://bucket")


@pytest.mark.parametrize(
    "call",
    [
        lambda url: ppo.run(KEY, CONFIG, directory=url),
        lambda url: ppo.sweep(KEY, CONFIG, directory=url),
        lambda url: ppo.load_sweep(url),
        lambda url: write_atomically(Path(url), b""),
    ],
)
def test_a_url_creates_no_local_directory(tmp_path, call):
    with pytest.raises(ValueError, match="gs://bucket/run is a URL"):
        call("gs://bucket/run")
    assert list(tmp_path.iterdir()) == []
