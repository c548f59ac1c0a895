"""What is reported of agents that finish at different steps."""

import jax
import numpy as np
import pytest
from multi_agent_toys import Staggered
from runs import assert_logged, create_tiny_config
from toys import trace_init

import purejaxppo as ppo
from purejaxppo.algorithm.metrics import Evaluation

KEY = jax.random.key(0)
REDUCTIONS = {
    "success": "final",
    "cost": "sum",
    "agent_time": "mean",
    "team_cost": "sum",
    "team_time": "mean",
}
EXPECTED = {
    "success": 1,
    "cost": 3,
    "agent_time": (1 + 1.5 + 3.5) / 3,
    "team_cost": 6,
    "team_time": 3.5,
    "agent_return/0": 35,
    "agent_return/1": -35,
    "agent_return/2": 0,
}
# Episodes of 6 steps span the rollouts of 8. Without normalisation nothing clips an observation.
CONFIG = create_tiny_config(
    ppo.MultiAgent(Staggered()),
    updates=3,
    env_params={"finished_value": 0.0},
    log_info=REDUCTIONS,
    centralized_critic=True,
    normalize_obs=False,
    activation="relu",
    num_evals=1,
    episodes_per_eval=2,
)


def run_with(finished_value, **arguments):
    config = CONFIG.replace(env_params={"finished_value": finished_value})
    return ppo.run(KEY, config, progress=False, **arguments)


@pytest.mark.parametrize("finished_value", [0.0, np.inf, -3e38])
def test_each_agent_counts_until_it_finishes_whatever_it_then_observes(finished_value, tmp_path):
    result = run_with(finished_value, directory=tmp_path)
    metrics, curve = result.metrics, result.evaluations
    assert metrics.episodes.tolist() == [4, 4, 8]
    for record in (metrics, curve):
        assert record.extras.keys() == EXPECTED.keys()
        for name, expected in EXPECTED.items():
            np.testing.assert_allclose(record.extras[name], expected, rtol=1e-6, err_msg=name)
    assert metrics.agent_returns.tolist() == [[35, -35, 0]] * 3
    assert curve.agent_returns.tolist() == [[[35, -35, 0]] * 2]
    assert (metrics.episode_return == 0).all() and (curve.returns == 0).all()
    assert (metrics.episode_length == 6).all() and (curve.lengths == 6).all()
    assert_logged(tmp_path, result)
    jax.tree.map(np.testing.assert_array_equal, result.policy, run_with(0.0).policy)


def test_the_plot_has_one_panel_for_all_agents():
    panels = {ax.get_title(): ax for ax in ppo.plot(run_with(0.0)).axes}
    assert [line.get_ydata()[-1] for line in panels["return of each agent"].lines] == [35, -35, 0]
    assert not any(title.startswith("agent return") for title in panels)


def test_agents_are_listed_in_numerical_order_and_one_agent_has_one_column():
    sums = {f"agent_return/{agent}": np.full(1, agent, np.float32) for agent in range(12)}
    evaluation = jax.device_get(Evaluation(np.full(1, 5.5), np.ones(1), sums, np.ones(1, bool)))
    assert evaluation.agent_returns.tolist() == [list(range(12))]
    assert list(evaluation.extras) == list(sums)
    assert evaluation.replace(info_sums={}).agent_returns.tolist() == [[5.5]]


def test_a_hook_cannot_overwrite_an_agents_return():
    def compute_loss(outputs, batch, config):
        return outputs.value.mean(), {"agent_return/0": 0.0}

    config = CONFIG.replace(loss=compute_loss)
    with pytest.raises(ValueError, match="'agent_return/0' is reported by more than one"):
        jax.eval_shape(lambda state: ppo.advance(state, config, 1), trace_init(config))


class NaNWhenFinished(Staggered):
    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action, params.replace(finished_value=np.nan))


def test_check_env_ignores_the_observations_of_finished_agents():
    ppo.check_env(ppo.MultiAgent(NaNWhenFinished()))


def test_a_sweep_ranks_by_the_return_of_one_agent():
    sweep = ppo.sweep(KEY, CONFIG, num_seeds=1, metric="agent_return/1", eval_episodes=2)
    np.testing.assert_allclose(sweep.scores, [[-35]], rtol=1e-6)
