"""A value that a callback returns stops the run, is harmless or is refused."""

import jax
import pytest
from runs import CONFIG, count_updates

import purejaxppo as ppo

KEY = jax.random.key(3)


async def log_asynchronously(result):
    pass


def yield_result(result):
    yield result


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda result: result.config.replace(gamma=0.5), "returned a Config"),
        (lambda result: (result.state, CONFIG), "returned a Config"),
        (lambda result: result.replace(config=CONFIG), "returned a Result"),
        (lambda result: result.state.replace(update=0), "returned a State"),
        (lambda result: result.policy.clear_divergence(), "returned a Policy"),
        (lambda result: {"gamma": 0.5}, "the Config fields gamma"),
        (log_asynchronously, "log_asynchronously returned a coroutine"),
        (yield_result, "yield_result returned a generator"),
    ],
)
def test_a_change_to_the_run_is_refused_after_saving(callback, message, tmp_path):
    with pytest.raises(TypeError, match=message):
        ppo.run(KEY, CONFIG, directory=tmp_path, callbacks=callback, callback_every=2)
    assert count_updates(ppo.load(tmp_path)) == 2


def test_other_values_are_ignored():
    callbacks = [lambda x: x, lambda x: x.policy, lambda _: {"gamma": 1, "score": 2}, lambda _: 7]
    assert count_updates(ppo.run(KEY, CONFIG, callbacks=callbacks)) == CONFIG.num_updates
