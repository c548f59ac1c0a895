"""Stop a run after 20 updates, and resume it from its directory."""

import tempfile

import jax

import purejaxppo as ppo

key = jax.random.key(0)
config = ppo.preset("CartPole-v1", total_timesteps=30_000)


def stop_run(result: ppo.Result) -> bool:
    return True


with tempfile.TemporaryDirectory() as directory:
    stopped = ppo.run(key, config, directory=directory, callbacks=stop_run, callback_every=20)
    print(f"stopped after update {stopped.state.update} of {config.num_updates}")

    # The same call without the callback continues from the checkpoint, as it would after Ctrl-C.
    result = ppo.run(key, config, directory=directory)
    print(f"finished with {len(result.metrics.episode_return)} rows of metrics")
