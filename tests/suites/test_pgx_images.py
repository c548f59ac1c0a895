"""The layout of Pgx's boards."""

import pytest

from purejaxppo.envs.task import Task


def test_pgx_declares_that_its_channels_come_last():
    pytest.importorskip("pgx")
    task = Task("pgx/animal_shogi")
    specs = {spec.name: spec for spec in task.input_specs(task.get_obs_shapes())}
    assert (specs["obs"].shape, specs["obs"].image_axes) == ((4, 3, 194), (0, 1))
