import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy import stats

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.ratings import compute_levels, infer_scale, parse_rating
from sentmill.jobs.inference.pair_features import standardize_vectors
from sentmill.jobs.kinds.relatedness.head import HEAD_FILE, RelatednessHead
from sentmill.jobs.kinds.relatedness.objectives import HeadNetwork, compute_soft_targets
from sentmill.jobs.metrics.correlation import compute_pearson, measure_ratings
from sentmill.storage.errors import InputError


def test_a_rating_is_a_plain_number_with_a_point_or_a_comma():
    assert [*map(parse_rating, ["4.5", " 4,5 ", "4", ".5", "-1", "1e-1"])] == [4.5, 4.5, 4, 0.5, -1, 0.1]
    assert {*map(parse_rating, ["", "NA", "nan", "inf", "4/5", "1,234.5", "1_0"])} == {None}


@pytest.mark.parametrize(
    ("ratings", "scale", "levels"),
    [
        ([1.2, 2, 3.5, 4.9], (1, 5), [1, 2, 3, 4, 5]),
        ([0, 1.4, 3, 4, 5], (0, 5), [0, 1, 2, 3, 4, 5]),
        ([0.04, 0.3, 0.5, 0.96], (0, 1), [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ([0, 1], (0, 1), [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ([-2, -1, 0, 1, 2], (-2, 2), [-2, -1, 0, 1, 2]),
        ([0, 1, 2, 10, 40, 70, 100], (0, 100), [0, 20, 40, 60, 80, 100]),
        ([0, 30, 55, 80, 100], (0, 100), [0, 20, 40, 60, 80, 100]),
    ],
)
def test_the_scale_comes_from_the_data(ratings, scale, levels):
    assert infer_scale(ratings, "score") == scale
    assert compute_levels(scale) == pytest.approx(levels)


@pytest.mark.parametrize("codes", [[-1], [9], [45], [99], [-9], [-99], [98, 99], [-8, -9], [15, 25, 35, 45]])
def test_missing_value_codes_and_typos_do_not_extend_the_scale(codes):
    with pytest.raises(InputError, match=f"rating {codes[0]} .* --scale"):
        infer_scale([1, 2, 3, 4, 5] * 3 + codes, "score")


def test_soft_targets_are_the_papers():
    targets = compute_soft_targets(torch.tensor([1, 3.6, 5]), torch.arange(1.0, 6))
    np.testing.assert_allclose(targets, [[1, 0, 0, 0, 0], [0, 0, 0.4, 0.6, 0], [0, 0, 0, 0, 1]], atol=1e-6)
    levels, ratings = torch.tensor(compute_levels((0, 1))), torch.rand(50)
    torch.testing.assert_close(compute_soft_targets(ratings, levels) @ levels, ratings)


@torch.no_grad()
def test_a_stored_head_gives_its_networks_expectation_in_either_order(tmp_path):
    network = HeadNetwork(8, compute_levels((1, 5)), torch.rand(16)).eval()
    save_file(network.export_weights(), tmp_path / HEAD_FILE)
    first, second = np.random.default_rng(0).standard_normal((2, 300, 8), np.float32)
    expected = (
        network(*(torch.from_numpy(standardize_vectors(vectors)) for vectors in (first, second))).softmax(1)
        @ network.levels
    )
    for vector_pair in ((first, second), (second, first)):
        np.testing.assert_allclose(RelatednessHead(tmp_path)(*vector_pair), expected, atol=1e-5)


def test_correlations_match_scipy_despite_ties():
    rng = np.random.default_rng(0)
    ratings = rng.integers(1, 6, 200).astype(float)
    scores, examples = (
        (ratings + rng.normal(size=200)).round(),
        Examples([("a", "b")] * 200, [(f"{r}",) for r in ratings]),
    )
    expected = {"pearson": stats.pearsonr(scores, ratings)[0], "spearman": stats.spearmanr(scores, ratings)[0]}
    assert measure_ratings(scores, examples, False) == pytest.approx(expected, abs=1e-4)
    assert measure_ratings(scores, examples, True)["mse"] == pytest.approx(np.mean((scores - ratings) ** 2), abs=1e-4)
    assert compute_pearson(np.full(200, 3.3), ratings) == 0
