"""Training on few labels, through the Python API, whose warm child process the tests share."""

import pytest

import sentmill as api
from sentmill.jobs.registry import get_workflow
from sentmill.workers.client import warm_runner
from tests.support.clusters import TOPICS, generate_rows, save_cluster_encoder
from tests.support.commands import Sentmill

TEST_ROWS = generate_rows(800, seed=9)


@pytest.fixture(scope="module", autouse=True)
def command(tmp_path_factory, shared_cache, fork_servers):
    command = Sentmill(tmp_path_factory.mktemp("labels"), shared_cache)
    with command.configure_current_process():
        api.add_model(save_cluster_encoder(command.directory / "static"), name="encoder")
        yield command
    warm_runner.slots_pool.close_idle_slots()


def check_submission(command, kind, rows, **options):
    """Return the spec that a job with these options would run with."""
    command.write("rows.csv", [("text", "label"), *rows])
    workflow = get_workflow(kind)
    spec = workflow.spec_class.parse({"name": "m"} | options)
    _, sources = workflow.check(command.open_workspace(), spec, [command.directory / "rows.csv"], None)
    return spec.model_copy(update=sources.chosen_options)


@pytest.mark.parametrize(
    ("rows_per_class", "model", "options", "expected_method"),
    [
        (3, "encoder", {}, "frozen"),
        (4, "encoder", {}, "adapt"),
        (99, "encoder", {}, "adapt"),
        (100, "encoder", {}, "fine_tune"),
        (100, "encoder", {"adapt": True, "epochs": 2}, "adapt"),
        (10, "encoder", {"unlabelled": "rows.csv", "batch_size": 32}, "adapt"),
        (100, "encoder", {"unlabelled": "rows.csv"}, "frozen"),
        (10, "encoder", {"adapt": False, "fine_tune": False, "epochs": None}, "adapt"),
        (10, "encoder", {"valid_share": 0}, "frozen"),
        (10, "encoder", {"frozen": True, "unlabelled": "rows.csv"}, "frozen"),
        (10, "encoder", {"fine_tune": True}, "fine_tune"),
        (10, "encoder", {"epochs": 2}, "fine_tune"),
        (10, "encoder", {"batch_size": 32}, "fine_tune"),
        (10, "encoder", {"imbalance": "dice"}, "fine_tune"),
        (10, "base", {}, "fine_tune"),
        (10, "classifier", {}, "fine_tune"),
        (100, None, {}, "frozen"),
    ],
)
def test_method_follows_the_rows_the_base_and_the_options(
    command, tiny_models, rows_per_class, model, options, expected_method
):
    base = str(getattr(tiny_models, model)()) if model else "encoder"
    rows = generate_rows(4 * rows_per_class, word_count=6)
    spec = check_submission(command, "train topics", rows * 2, model=base, **options)
    assert ("adapt" if spec.adapt else "frozen" if spec.frozen else "fine_tune") == expected_method


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": True, "fine_tune": True}, "--frozen fits a logistic regression, which has no --fine-tune"),
        ({"unlabelled": "rows.csv", "epochs": 2}, "--unlabelled has no --epochs. Add --adapt"),
        ({"frozen": True, "adapt": True}, "--frozen fits a logistic regression, which has no --adapt"),
        ({"adapt": True, "fine_tune": True}, "--adapt has no --fine-tune. Leave one of them out"),
        ({"adapt": True}, "has no transformer to train"),
        ({"unlabelled": "missing.csv"}, "missing.csv"),
        ({"unlabelled": {"a": ["one text here"], "b": ["and more text"]}}, "--unlabelled needs the text column"),
        ({"unlabelled": [text.upper() for text, _ in generate_rows(20)]}, "no text that is not a labeled row"),
        ({"unlabelled": ["cards1 cards2", "", ""]}, "2 of the 3 --unlabelled rows cannot be used"),
        ({"unlabelled": ["cards1 cards2"], "label_separator": ","}, "needs one topic for each row"),
    ],
)
def test_contradictory_options_and_unusable_unlabelled_rows_are_refused(options, message):
    with pytest.raises(api.SentmillError, match=message):
        api.train_topics(generate_rows(20), name="refused", model="encoder", **options)


def test_few_rows_are_all_fitted_and_cross_validated():
    rows = generate_rows(60)
    metrics = api.train_topics(rows, name="few", model="encoder").metrics
    assert (metrics["data"]["train_rows"], metrics["data"]["valid_rows"], metrics["data"]["folds"]) == (60, 60, 5)
    assert sum(scores["rows"] for scores in metrics["per_class"].values()) == 60
    test_accuracy = api.evaluate_model("few", TEST_ROWS).metrics["accuracy"]
    training_accuracy = api.evaluate_model("few", rows).metrics["accuracy"]
    assert training_accuracy > metrics["accuracy"] == pytest.approx(test_accuracy, abs=0.12)


def test_unlabelled_rows_raise_accuracy_and_count_as_seen():
    rows, pool = generate_rows(20), generate_rows(600, seed=1)
    out_of_scope = generate_rows(100, topics=["other"], word_count=20)
    api.train_topics(rows, name="supervised", model="encoder")
    job = api.train_topics(
        rows, name="semi", model="encoder", unlabelled=[text for text, _ in rows + pool + out_of_scope]
    )
    assert job.metrics["data"]["valid_rows"] == 20
    assert 400 < job.metrics["training"]["self_training"]["rows"] < 650 < job.metrics["data"]["unlabeled_rows"] <= 700
    metrics = api.evaluate_model("semi", TEST_ROWS + pool[:50], against="supervised").metrics
    assert metrics["against"]["accuracy_difference"] > 0.04
    assert metrics["overlap_rows"] >= 50


def test_a_mistyped_copy_without_a_known_word_is_left_out():
    job = api.train_topics(generate_rows(200, word_count=1), name="typos", model="encoder", augment="typos")
    assert job.metrics["data"]["augmented"] < 100
    assert job.metrics["accuracy"] > 0.4


def test_one_file_can_hold_both_the_labeled_and_the_unlabelled_rows(command):
    rows = [(text, label if index < 20 else "") for index, (text, label) in enumerate(generate_rows(100, word_count=8))]
    command.write("mixed.csv", [("text", "label"), *rows])
    data = api.train_topics("mixed.csv", name="mixed", model="encoder", unlabelled="mixed.csv").metrics["data"]
    assert (data["train_rows"], data["unlabeled_rows"]) == (20, 80)


def test_too_few_rows_to_cross_validate_get_one_round_of_self_training():
    pool = [text for text, _ in generate_rows(100, seed=1, word_count=10)]
    job = api.train_topics(generate_rows(8, word_count=10), name="tiny", model="encoder", unlabelled=pool)
    assert "accuracy" not in job.metrics
    assert job.metrics["training"]["self_training"]["rounds"] == 1
    assert api.evaluate_model("tiny", generate_rows(100, seed=2, word_count=10)).metrics["accuracy"] > 0.9


def test_frozen_relevance_model_scores_explains_and_evaluates():
    def generate_pairs(count, seed):
        first, second = (
            generate_rows(count, seed, word_count=12),
            generate_rows(count, seed + 1, TOPICS[::-1] + TOPICS, 12),
        )
        return [(a, b, int(label == other)) for (a, label), (b, other) in zip(first, second, strict=True)]

    job = api.train_relevance(generate_pairs(200, 0), name="pairs", model="encoder", frozen=True)
    test_pairs = generate_pairs(80, 5)
    accuracy = api.evaluate_model("pairs", test_pairs).metrics["accuracy"]
    assert min(job.metrics["accuracy"], accuracy) > 0.85
    scored = api.score_relevance([pair[:2] for pair in test_pairs], model="pairs")
    assert sum(row["relevant"] == pair[2] for row, pair in zip(scored, test_pairs, strict=True)) == round(80 * accuracy)
    [swapped] = api.score_relevance([test_pairs[0][1::-1]], model="pairs", explain=True)
    assert swapped["relevance"] == pytest.approx(scored[0]["relevance"], abs=1e-5)
    assert swapped["first_words"]
    with pytest.raises(api.InputError, match="has no --contrastive"):
        api.train_relevance(test_pairs, name="pairs", frozen=True, contrastive=0.5)
