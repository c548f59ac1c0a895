import jax
import numpy as np
import pytest
from scipy import stats

from purejaxppo.xla.prng import draw_permutations

shuffle = jax.jit(draw_permutations, static_argnums=(1, 2))
UNLIKELY = 1e-6


@pytest.mark.parametrize("size", [1, 7, 64, 8 * 1009, 2 * 4099, 2310, 65_536 * 32])
def test_every_sample_is_used_once_in_each_epoch(size):
    orders = np.asarray(shuffle(jax.random.key(size), 2, size))
    assert orders.shape == (2, size) and orders.dtype == np.int32
    assert all((np.bincount(order, minlength=size) == 1).all() for order in orders)
    assert size < 64 or (orders[0] != orders[1]).mean() > 0.8


@pytest.fixture(scope="module", params=[64, 9 * 11, 8 * 37])
def orders(request):
    return np.asarray(shuffle(jax.random.key(0), 8000, request.param))


def test_a_sample_is_equally_likely_in_every_place(orders):
    size = orders.shape[1]
    counts = np.bincount((orders + size * np.arange(size)).ravel(), minlength=size**2)
    # The counts of each place, and of each sample, have a fixed sum.
    statistic = stats.chisquare(counts).statistic * (size - 1) / size
    assert stats.chi2.sf(statistic, (size - 1) ** 2) > UNLIKELY


@pytest.mark.parametrize("gap", [1, 8, 11, 37])
def test_neighbours_share_a_minibatch_as_often_as_by_chance(orders, gap):
    size, rows = orders.shape[1], orders.shape[1] // 4
    in_first = np.argsort(orders, axis=1) < rows
    together = (in_first[:, gap:] & in_first[:, :-gap]).mean(1)
    chance = rows * (rows - 1) / (size * (size - 1))
    assert stats.ttest_1samp(together, chance).pvalue > UNLIKELY
