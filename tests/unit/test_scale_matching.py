import pytest

from sentmill.jobs.data.ratings import is_same_scale


@pytest.mark.parametrize(
    ("model_scale", "scale", "is_inferred", "expected"),
    [
        ((0, 100), (5, 98), True, True),
        ((3, 97), (0, 100), True, True),
        ((3, 97), (0, 100), False, True),
        ((1, 5), (2, 5), True, True),
        ((1, 5), (2, 5), False, False),
        ((1, 5), (0, 5), True, False),
        ((0, 100), (1, 5), True, False),
        ((0, 10), (0, 5), True, False),
        (None, (1, 5), True, False),
    ],
)
def test_ratings_need_not_reach_the_bounds_of_the_model_scale(model_scale, scale, is_inferred, expected):
    assert is_same_scale(model_scale, scale, is_inferred) == expected
