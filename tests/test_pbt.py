import jax
import numpy as np
import pytest
from scheduler_problem import LEVER_CONFIG, assert_same_sweep, interrupt_sweep
from sweep_problem import sweep
from test_sweeps import record_events, sweep_in_two_processes

import purejaxppo as ppo
from purejaxppo.sweeps import pbt
from purejaxppo.sweeps.batching import plan_batches
from purejaxppo.sweeps.lineage import Round, create_replay_config, trace_ancestors

NAN, INF = np.nan, np.inf
SPACE = {"learning_rate": ppo.LogUniform(1e-4, 0.3), "gamma": ppo.Uniform(0.5, 1)}
SIZE = 7  # with 2 seeds, 14 runs do not divide over 4 devices


def train_population(**options):
    defaults = {"config": LEVER_CONFIG, "grid": SPACE, "samples": SIZE, "num_seeds": 2}
    return sweep(**defaults | {"scheduler": ppo.PBT(num_rounds=4)} | options)


@pytest.fixture(scope="module")
def population():
    return train_population()


def select_parents(fitness, values=None, knots=(0, 1), seed=0, **options):
    values = {"x": np.float32(np.full(len(fitness), 0.5) if values is None else values)}
    arguments = (jax.random.key(seed), np.float32(fitness), values, {"x": np.float32(knots)})
    parents, perturbed = pbt._exploit_and_explore(ppo.PBT(**options), *arguments)
    return np.asarray(parents), np.asarray(perturbed["x"])


def test_the_worst_quarter_copies_the_best_quarter():
    parents = np.array([select_parents([5, 0, 7, 3, 1, 6, 2, 4], seed=s)[0] for s in range(20)])
    assert [set(column) for column in parents.T] == [{0}, {2, 5}, {2}, {3}, {2, 5}, {5}, {6}, {7}]


@pytest.mark.parametrize(
    ("fitness", "expected"),
    [
        ([1, 1, 1, 1], [0, 1, 2, 3]),  # a tie is no reason to copy
        ([-INF, -INF, -INF, 2], [3, 3, 3, 3]),  # every diverged member is replaced
        ([NAN, 1, NAN, 2], [0, 3, 2, 3]),  # no episode has ended in two
        ([NAN, -INF, NAN, NAN], [0, 1, 2, 3]),
    ],
)
def test_only_a_known_better_member_is_copied(fitness, expected):
    assert select_parents(fitness)[0].tolist() == expected


def test_perturbations_follow_the_range_s_scale_and_stay_in_it():
    knots, fitness = pbt._list_knots(ppo.LogUniform(1e-5, 1)), np.zeros(500)
    exponents = np.log10(select_parents(fitness, np.full(500, 1e-3), knots)[1])
    np.testing.assert_allclose(np.quantile(exponents, [0, 0.5, 1]), [-4, -3, -2], atol=0.1)
    at_the_bound = select_parents(fitness, np.ones(500), knots)[1]
    assert at_the_bound.max() == 1 and 0.1 <= at_the_bound.min() < 0.12


def test_the_lineage_has_every_round_and_only_copies_change_values(population):
    lineage = population.lineage
    assert lineage["update"].tolist() == [0, 3, 6, 9] * SIZE
    is_copy = (lineage["parent"] != lineage["setting"]).reshape(SIZE, 4)
    assert is_copy.sum(0).tolist() == [0, 2, 2, 2]
    rates = lineage["learning_rate"].reshape(SIZE, 4)
    np.testing.assert_array_equal(np.diff(rates) != 0, is_copy[:, 1:])
    assert [setting["learning_rate"] for setting in population.settings] == rates[:, -1].tolist()


def test_the_recorded_values_are_those_that_trained(population):
    rates = population.lineage["learning_rate"].reshape(SIZE, 4)
    annealed = np.repeat(rates, 3, axis=1) * (1 - np.arange(12) / 12)
    for result, expected in zip(population.results, annealed, strict=True):
        np.testing.assert_allclose(result.metrics.learning_rate, [expected] * 2, rtol=1e-5)
        assert result.config.learning_rate[0] == pytest.approx(expected[9] * 4)


def test_the_population_beats_the_same_settings_alone(population):
    def get_last_returns(result):
        return [each.metrics.episode_return[:, -3:].mean() for each in result.results]

    alone = get_last_returns(train_population(scheduler=None))
    assert np.mean(get_last_returns(population)) > np.mean(alone) + 0.5


def test_a_copy_has_its_parent_s_state_and_its_own_seed(population):
    saved = [(result.state, result.metrics) for result in population.results]
    keys = jax.random.split(jax.random.PRNGKey(0), 2)
    (batch,) = plan_batches([LEVER_CONFIG] * SIZE, saved, keys, 0)
    state, parents = batch.start()[0], np.array([0, 6, 2, 3, 6, 0, 6])
    cloned = batch.fetch_runs(batch.clone_settings(state, parents, jax.random.key(0)))
    for member, parent in enumerate(parents):
        actual, expected = cloned[2 * member : 2 * member + 2], saved[parent][0]
        trees = [(x.policy.params, x.optimizer_state) for x in (actual, expected)]
        jax.tree.map(np.testing.assert_array_equal, *trees)
        assert (actual.seed == expected.seed).any() == (member == parent)
    assert len(np.unique(cloned.seed[[2, 3, 8, 9, 10, 11]], axis=0)) == 6


def test_a_copy_continues_from_what_its_parent_has_learnt():
    grid = {"learning_rate": [0, 1e-12, 2e-12, 3e-12, 4e-12, 5e-12, 0.3], "gamma": [0.9]}
    scheduler = ppo.PBT(num_rounds=2, fraction=0.1, perturbation=0)
    result = train_population(grid=grid, samples=None, scheduler=scheduler)
    ((copy, parent),) = [(i, x[1].parent) for i, x in enumerate(result.rounds) if x[1].parent != i]
    assert parent == 6 and result.settings[copy]["learning_rate"] == pytest.approx(0.3)
    before, after = result.results[copy].metrics.episode_return[:, 5:7].mean(0)
    assert before < 3 < after  # an untrained policy gets 2, and the best 4


def test_a_schedule_follows_the_ancestors():
    def create_rounds(*parents):
        return [Round(5 * number, parent, {}) for number, parent in enumerate(parents)]

    lineage = [create_rounds(0, 0, 1), create_rounds(1, 2, 1), create_rounds(2, 2, 2)]
    assert [trace_ancestors(lineage, index)[0] for index in range(3)] == [
        [2, 1, 0],
        [2, 1, 1],
        [2, 2, 2],
    ]


def test_a_member_s_config_replays_its_schedule_in_one_run(population):
    index = next(i for i, rounds in enumerate(population.rounds) if rounds[-1].parent != i)
    schedule = population.trace_schedule(index)
    assert schedule["timesteps"].tolist() == [0, 96, 192, 288]
    assert schedule["setting"][-2] == population.rounds[index][-1].parent
    rates = ppo.train(jax.random.key(1), population.configs[index]).metrics.learning_rate
    expected = np.repeat(schedule["learning_rate"], 3) * (1 - np.arange(12) / 12)
    np.testing.assert_allclose(rates, expected, rtol=1e-5)


def test_a_replay_keeps_the_config_s_own_schedule():
    config = LEVER_CONFIG.replace(schedules={"ent_coef": lambda progress: 1 - progress})
    rounds = [Round(0, 0, {"ent_coef": 0.0}), Round(6, 0, {"ent_coef": 0.4})]
    replay = create_replay_config(config, rounds)
    assert replay.ent_coef == 0.4
    assert [
        0.4 * replay.schedules["ent_coef"](np.float32(n / 12)) for n in (5, 6, 9)
    ] == pytest.approx([0, 0.2, 0.1])


def test_another_population_compiles_nothing(population):
    with record_events("backend_compile") as compiled:
        other = train_population(seed=1)
    assert compiled == [] and other.rounds != population.rounds


@pytest.mark.parametrize("chunk_count", [2, 3, 4, 9, 12])
def test_an_interrupted_population_resumes_to_the_same_bits(population, tmp_path, chunk_count):
    interrupt_sweep(train_population, chunk_count, directory=tmp_path)
    assert len(ppo.load_sweep(tmp_path).trace_schedule()["update"]) == (chunk_count + 2) // 3
    assert_same_sweep(train_population(directory=tmp_path), population)
    assert_same_sweep(ppo.load_sweep(tmp_path), population)


@pytest.mark.parametrize("name", ["lineage.json", "setting-3.safetensors"])
def test_a_directory_that_lacks_a_file_is_refused(population, tmp_path, name):
    interrupt_sweep(train_population, 4, directory=tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(ValueError, match="the directory lacks"):
        train_population(directory=tmp_path)


def test_another_sweep_ignores_a_leftover_lineage(population, tmp_path):
    train_population(directory=tmp_path)
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    assert train_population(directory=tmp_path, scheduler=None).rounds is None
    assert ppo.load_sweep(tmp_path).rounds is None


def test_variants_are_separate_populations(population):
    result = train_population(variants={"plain": {}, "entropy": {"ent_coef": 0.5}})
    assert result.rounds[:SIZE] == population.rounds
    assert min(each.parent for rounds in result.rounds[SIZE:] for each in rounds) >= SIZE


def test_two_processes_train_the_same_population(population, tmp_path):
    for output in sweep_in_two_processes("test_pbt", "train_population", tmp_path):
        assert repr(population) in output
    assert ppo.load_sweep(tmp_path).rounds == population.rounds


def test_members_may_shard_their_own_environments():
    result = train_population(config=LEVER_CONFIG.replace(num_devices=2), samples=2, num_seeds=1)
    assert any(result.lineage["parent"] != result.lineage["setting"])
    assert np.isfinite(result.scores).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": SPACE | {"num_epochs": [1, 2]}}, "not possible for num_epochs"),
        ({"grid": {"env_params.reward": ppo.Uniform(1, 2)}}, "not possible for env_params.reward"),
        ({"grid": {"log_std_init": ppo.Uniform(-1, 0)}}, "not possible for log_std_init"),
        ({"grid": SPACE | {"clip_eps": [None, 0.1]}}, "needs numbers for clip_eps"),
        ({"samples": 1}, "at least 2 settings"),
        ({"grid": None, "samples": None, "variants": {"a": {}, "b": {}}}, "at least 2 settings"),
    ],
)
def test_a_search_that_cannot_adapt_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train_population(**options)


def test_several_environments_are_refused():
    grid = SPACE | {"env": ["CartPole-v1", "Acrobot-v1"]}
    with pytest.raises(ValueError, match="one environment"):
        train_population(config=ppo.Config("CartPole-v1"), grid=grid)


@pytest.mark.parametrize(
    "options", [{"num_rounds": 1}, {"fraction": 0}, {"fraction": 0.6}, {"perturbation": -1}]
)
def test_invalid_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        ppo.PBT(**options)


def test_a_sweep_without_pbt_has_no_schedule():
    with pytest.raises(ValueError, match="scheduler=PBT"):
        train_population(scheduler=None).trace_schedule()
