from sentmill.jobs.data.examples import Examples
from sentmill.jobs.training.augmentation import add_typos


def test_every_row_with_a_word_gets_a_reproducible_copy_with_one_wrong_letter():
    train = Examples([("payment declined",), ("42",), ("lost card",)], [("a",), ("b",), ("c",)])
    copies = add_typos(train, seed=0)
    assert copies == add_typos(train, seed=0)
    assert copies.labels == [("a",), ("c",)]
    for (copy,), original in zip(copies.inputs, ("payment declined", "lost card"), strict=True):
        assert sum(first != second for first, second in zip(copy, original, strict=True)) == 1
