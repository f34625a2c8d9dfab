import pytest

from sentmill.jobs.evaluation.requirements import Requirement
from sentmill.storage.errors import InputError

METRICS = {
    "accuracy": 0.9,
    "macro_f1": 0.7,
    "calibration_error": float("nan"),
    "ndcg_at_10": 0.6,
    "measured_rows": 500,
    "intervals": {"ndcg_at_10": [0.55, 0.65]},
    "per_class": {"Card > lost": {"recall": 0.5}},
    "against": {"accuracy": 0.88, "macro_f1": 0.8, "accuracy_difference": 0.02, "accuracy_interval": [-0.01, 0.05]},
}


@pytest.mark.parametrize(
    ("text", "value", "is_met"),
    [
        ("accuracy>=0.9", 0.9, True),
        (" Accuracy > 90% ", 0.9, False),
        ("accuracy<=.9", 0.9, True),
        ("accuracy_difference>0", 0.02, True),
        ("accuracy_difference_low>=0", -0.01, False),
        ("macro_f1_difference>=-0.1", -0.1, True),
        ("nDCG@10>=0.6", 0.6, True),
        ("ndcg_at_10_high<0.65", 0.65, False),
        ("recall:Card > lost>=0.5", 0.5, True),
        ("measured_rows>=1000", 500, False),
        ("map<=1", None, False),
        ("map_difference_low<=1", None, False),
    ],
)
def test_a_requirement_is_checked_against_its_value(text, value, is_met):
    requirement = Requirement.parse(text)
    requirement.validate("relevance", is_multi_label=False, has_baseline=True)
    assert requirement.check(METRICS) == {"requirement": text.strip(), "value": value, "is_met": is_met}


def test_nan_meets_no_requirement():
    assert not Requirement.parse("calibration_error<1").check(METRICS)["is_met"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("accuracy", "Quote it"),
        ("accuracy=0.9", "one of >="),
        ("accuracy>=nan", "a number"),
        ("acuracy>=0.9", "no metric 'acuracy'. Choose from accuracy"),
        ("pearson>=0.9", "no metric 'pearson'"),
        ("average_precision>=0.9", "no metric"),
        ("accuracy>=90", "0.9 or 90%"),
        ("accuracy_difference>=0", "Pass --against"),
        ("accuracy_low>=0.9", "no interval"),
    ],
)
def test_an_invalid_requirement_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        Requirement.parse(text).validate("topics", is_multi_label=False, has_baseline=False)
