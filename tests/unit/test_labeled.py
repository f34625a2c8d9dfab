import random

import pytest

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.labels import LabelScheme, infer_topic_scheme
from sentmill.jobs.data.splitting import split_examples
from sentmill.jobs.training.audit import audit_examples
from sentmill.storage.errors import InputError


def parse_topics(cells, separator=None, names=None):
    return infer_topic_scheme(cells, separator, names).parse(cells)


def test_relevance_labels_are_truth_values_or_need_a_positive():
    parsed = LabelScheme(pairs=True).parse(["1", "0.0", "TRUE", "No", ""])
    assert parsed == [("relevant",), ("not_relevant",), ("relevant",), ("not_relevant",), None]
    with pytest.raises(InputError, match="--positive"):
        LabelScheme(pairs=True).parse(["1", "2"])
    assert LabelScheme(pairs=True, positive="b").parse(["a", "B"]) == [("not_relevant",), ("relevant",)]
    with pytest.raises(InputError, match="No row has the label 'c'"):
        LabelScheme(pairs=True, positive="c").parse(["a", "b"])


def test_labels_that_differ_in_case_or_spaces_are_one_class():
    assert (
        parse_topics(["Card lost", "card  lost", "Card lost", "3", "3.0", "3"]) == [("Card lost",)] * 3 + [("3",)] * 3
    )


@pytest.mark.parametrize(
    "cells", [["1", "2", "1,2"], ["joy", "joy; fear"], ["a|b", "b|c", "a|c", "a|b|c"], ["1 2", "2"]]
)
def test_labels_that_look_like_lists_are_refused(cells):
    with pytest.raises(InputError, match="--label-separator"):
        parse_topics(cells)
    assert parse_topics(cells, "none") == [(cell,) for cell in cells]


def test_lists_come_from_list_cells_or_a_separator_and_may_be_empty():
    assert (
        parse_topics(['["b", "a"]', "['a']", "[]"]) == parse_topics(["b; a", "a", ""], ";") == [("a", "b"), ("a",), ()]
    )
    assert parse_topics(["Food, drink", "card lost", "card"]) == [("Food, drink",), ("card lost",), ("card",)]


@pytest.mark.parametrize("list_cell", ["[1 2]", "[ 1  2]", "['1' '2']", "('1', '2')", "{1,2}", '{"1","2"}', "[1, 2]"])
@pytest.mark.parametrize("separator", [None, ","])
def test_lists_are_read_as_any_program_writes_them(list_cell, separator):
    assert parse_topics([list_cell, "2", "1"], separator) == [("1", "2"), ("2",), ("1",)]


def test_brackets_that_are_no_list_of_labels_are_not_read_as_one():
    assert parse_topics(["[deleted]", "news"]) == [("[deleted]",), ("news",)]
    with pytest.raises(InputError, match="rows of flags"):
        parse_topics(["[0, 1, 0]", "[1, 1, 0]"])


def test_label_names_count_from_zero_or_one_but_are_never_guessed(tmp_path):
    names = tmp_path / "names.txt"
    names.write_text("World\nSport, live\nMoney\n")
    assert parse_topics(["0", "1"], names=names) == [("World",), ("Sport, live",)]
    assert parse_topics(["1", "3"], names=names) == [("World",), ("Money",)]
    for ambiguous_cells in (["1", "2"], ["0", "3"]):
        with pytest.raises(InputError, match="holds 3 names"):
            parse_topics(ambiguous_cells, names=names)


def test_the_split_is_stratified_and_rare_classes_stay_in_training():
    sizes = [382, 347, 99, 99, 64, 7, 1, 1]
    labels = [(f"class{index}",) for index, size in enumerate(sizes) for _ in range(size)]
    examples = Examples([(f"text {row}",) for row in range(len(labels))], labels)
    train, valid = split_examples(examples, 0.1, seed=0)
    assert [valid.count_labels()[f"class{index}"] for index in range(8)] == [38, 35, 10, 10, 6, 1, 0, 0]
    assert sorted(train.inputs + valid.inputs) == sorted(examples.inputs)
    assert "class6, class7" in audit_examples(examples)[1][-1]


@pytest.mark.parametrize("seed", range(5))
def test_no_query_or_reversed_pair_is_in_both_splits(seed):
    rng = random.Random(seed)
    pairs = [(f"Query {rng.randrange(150)}", f"passage {row}") for row in range(600)]
    pairs += [(second, first.upper()) for first, second in pairs[:40]]
    train, valid = split_examples(Examples(pairs, [(rng.choice("abbb"),) for _ in pairs]), 0.2, seed)
    assert 100 < len(valid) < 160
    texts = [{text.lower() for pair in split.inputs for text in pair} for split in (train, valid)]
    assert not texts[0] & texts[1]


def test_the_audit_counts_duplicates_and_conflicts():
    examples = Examples([("Hello!",), ("hello ",), ("bye",), ("bye",)], [("a",), ("b",), ("a",), ("a",)])
    assert audit_examples(examples)[0] == {"classes": {"a": 3, "b": 1}, "duplicates": 2, "conflicting_labels": 1}
