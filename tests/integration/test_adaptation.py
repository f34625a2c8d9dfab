"""`train topics` with a sentence encoder that it adapts to the labels."""

import random

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

import sentmill as api
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.kinds.topics.training_spec import TopicsTrainingSpec
from sentmill.jobs.training.staging import choose_held_out_rows
from sentmill.workers.client import warm_runner
from tests.support.commands import Sentmill
from tests.support.labeled import generate_tag_rows, generate_topic_rows
from tests.support.models import generate_sentences, save_encoder

ROWS, TEST_ROWS = generate_topic_rows(90)[1:], generate_topic_rows(300, seed=1)[1:]
# A random encoder needs a higher rate than a pretrained one.
OPTIONS = {"model": "encoder", "adapt": True, "learning_rate": 0.005, "epochs": 12, "batch_size": 16}
FROZEN_OPTIONS = {"model": "encoder", "frozen": True, "skip_baseline_check": True}


@pytest.fixture(scope="module", autouse=True)
def command(tmp_path_factory, shared_cache, fork_servers):
    command = Sentmill(tmp_path_factory.mktemp("adaptation"), shared_cache)
    options = {"prompts": {"topic": "the film: "}, "default_prompt_name": "topic", "truncate_dim": 4}
    encoder = save_encoder(
        command.directory / "saved",
        after=lambda modules: [modules.Dense(32, 24, activation_function=torch.nn.Identity())],
        **options,
    )
    with command.configure_current_process():
        api.add_model(encoder, name="encoder")
        yield command
    warm_runner.slots_pool.close_idle_slots()


@pytest.fixture(scope="module")
def adapted_job():
    api.train_topics(ROWS, name="frozen", **FROZEN_OPTIONS)
    return api.train_topics(ROWS, name="adapted", max_length=16, **OPTIONS)


def test_adapted_encoder_beats_the_frozen_one_and_its_estimate_holds(adapted_job):
    metrics = api.evaluate_model("adapted", TEST_ROWS, against="frozen").metrics
    assert adapted_job.metrics["training"]["adapted"]
    assert metrics["against"]["accuracy_difference"] > 0.15
    assert adapted_job.metrics["accuracy"] == pytest.approx(metrics["accuracy"], abs=0.12)
    assert len(adapted_job.metrics["history"]) == OPTIONS["epochs"]


def test_export_gives_the_same_scores_and_keeps_the_length_limit(adapted_job, command):
    texts = generate_sentences(20, max_words=35)
    api.export_model("adapted", "exported")
    logits = SentenceTransformer(str(command.directory / "exported")).encode(texts, convert_to_tensor=True)
    scores = [row["topic_score"] for row in api.score_topics(texts, model="adapted")]
    np.testing.assert_allclose(scores, logits.softmax(1).amax(1), atol=1e-3)
    assert not any(row["truncated"] for row in api.score_topics(texts, model="adapted", long="cut"))


def test_novelty_of_unseen_rows_is_scaled_by_rows_that_no_encoder_has_seen(adapted_job):
    scored = api.score_topics([text for text, _ in TEST_ROWS], model="adapted", novelty=True)
    assert 0.2 < np.median([row["novelty"] for row in scored]) < 0.7


def test_a_later_training_does_not_validate_on_the_rows_of_an_adapted_encoder(adapted_job):
    job = api.train_topics(ROWS + TEST_ROWS[:60], name="later", model="adapted", epochs=1, skip_baseline_check=True)
    assert job.metrics["data"]["overlap_with_base"] > 0


def test_no_held_out_label_reaches_the_encoder_of_its_fold():
    """The encoder memorizes random labels, so a leak would give a high estimate."""
    rng = random.Random(0)
    rows = [(text, rng.choice("abc")) for text in generate_sentences(90)]
    job = api.train_topics(rows, name="random", skip_baseline_check=True, **OPTIONS)
    assert job.metrics["accuracy"] < 0.5


def test_an_encoder_that_adaptation_harms_stays_frozen():
    options = {"model": "encoder", "valid": TEST_ROWS, "skip_baseline_check": True}
    job = api.train_topics(ROWS, name="harmed", adapt=True, learning_rate=3, **options)
    frozen_job = api.train_topics(ROWS, name="unharmed", frozen=True, **options)
    assert job.metrics["training"] == frozen_job.metrics["training"] | {"adapted": False}
    [row], [expected_row] = (api.score_topics(["a dog"], model=name) for name in ("harmed", "unharmed"))
    assert row == pytest.approx(expected_row, abs=1e-5)


def test_unlabelled_rows_are_learned_from_after_adaptation(adapted_job):
    pool = [text for text, _ in generate_topic_rows(200, seed=2)[1:]]
    training = api.train_topics(ROWS, name="semi", unlabelled=[*pool, "😡"], **OPTIONS).metrics["training"]
    assert training["adapted"] and len(training["self_training"]["accuracy_by_round"]) == 3
    assert api.evaluate_model("semi", TEST_ROWS, against="frozen").metrics["against"]["accuracy_difference"] > 0.1


def test_rows_with_several_topics_or_none():
    rows = generate_tag_rows(150) + [(f"the old team {word}", "") for word in ("wins", "runs", "eats", "sees")]
    job = api.train_topics(rows, name="tags", label_separator=",", valid_share=0.2, **OPTIONS)
    assert job.metrics["training"]["adapted"]
    api.train_topics(rows, name="frozen-tags", label_separator=",", **FROZEN_OPTIONS)
    metrics = api.evaluate_model("tags", generate_tag_rows(200, seed=1), against="frozen-tags").metrics
    assert metrics["average_precision"] > metrics["against"]["average_precision"] + 0.1


@pytest.mark.parametrize(("row_count", "fold_count"), [(100, 5), (770, 2), (2000, 1)])
def test_only_as_many_folds_are_adapted_as_hold_out_enough_rows(row_count, fold_count):
    examples = Examples([(f"text {row}",) for row in range(row_count)], [(str(row % 2),) for row in range(row_count)])
    train, held_out, actual_count = choose_held_out_rows(examples, TopicsTrainingSpec(name="m", adapt=True))
    assert (len(train), len(held_out), actual_count) == (row_count, row_count // 5 * fold_count, fold_count)
