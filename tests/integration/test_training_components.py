import copy
import random

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from msgspec.structs import replace
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from sentmill.jobs.core.progress import Note, ProgressReporter
from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT, Examples
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model_cache import ModelCache, load_tokenizer
from sentmill.jobs.inference.torch.engine import get_output_layer
from sentmill.jobs.kinds.relatedness.training_spec import RelatednessTrainingSpec
from sentmill.jobs.kinds.relevance.training_spec import RelevanceTrainingSpec
from sentmill.jobs.kinds.topics.training_spec import TopicsTrainingSpec
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.training import augmentation, entrypoints
from sentmill.jobs.training.classifier_objective import ClassifierObjective, compute_label_log_odds
from sentmill.jobs.training.loop import Schedule, run_training_loop
from sentmill.jobs.training.network import create_classifier, prune_unused_embeddings
from sentmill.jobs.training.payloads import SupervisedPlan
from sentmill.storage.errors import InputError, SentmillError
from tests.support.models import generate_sentences, save_transformer
from tests.support.requests import build_step_request
from tests.support.skipthought import save_skip_thought

LABELS = [NOT_RELEVANT, RELEVANT]
PAIRS = Examples(
    list(zip(generate_sentences(40, 1), generate_sentences(40, 2), strict=True)),
    [(LABELS[row < 4],) for row in range(40)],
)
RNG = np.random.default_rng


def create_objective(directory, tmp_path, spec=None, train=PAIRS, valid=PAIRS):
    model_config = read_model_config(directory, "base")
    torch.manual_seed(0)
    network = create_classifier(model_config, LABELS, False, 0)
    tokenizer = load_tokenizer(model_config, ModelCache(tmp_path / "cache"))
    spec = spec or RelevanceTrainingSpec(name="m")
    return ClassifierObjective(Accelerator(cpu=True), network, tokenizer, spec, train, valid), model_config


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "mpnet"])
def test_pruning_unused_embeddings_changes_no_weight(tmp_path, family):
    objective, model_config = create_objective(save_transformer(tmp_path / "base", family), tmp_path)
    baseline = copy.deepcopy(objective.network)

    def run_step(network):
        objective.compute_loss(network.eval(), list(range(8)), RNG(0)).backward()
        torch.optim.SGD(network.parameters(), lr=0.1).step()

    run_step(baseline)
    with prune_unused_embeddings(objective.network, model_config, objective.collect_token_ids()):
        assert objective.network.num_parameters() < baseline.num_parameters()
        run_step(objective.network)
    torch.testing.assert_close(objective.network.state_dict(), baseline.state_dict(), atol=1e-4, rtol=0)


def test_a_cross_encoder_base_starts_from_its_own_scores(tiny_models, tmp_path):
    from sentence_transformers import CrossEncoder

    logits = create_objective(tiny_models.cross_encoder(), tmp_path)[0].compute_valid_logits()
    expected = CrossEncoder(str(tiny_models.cross_encoder())).predict(PAIRS.inputs, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose(logits[:, 1] - logits[:, 0], expected, atol=1e-4)


def test_each_imbalance_strategy_gives_its_loss_or_sampling_rate(tiny_models, tmp_path):
    def objective(**options):
        created, _ = create_objective(
            tiny_models.base_without_dropout(), tmp_path, RelevanceTrainingSpec(name="m", **options)
        )
        return created, lambda rows: created.compute_loss(created.network, rows, RNG(0)).item()

    baseline, baseline_loss = objective(imbalance="none")
    assert objective()[1]([0]) == pytest.approx(
        5 * baseline_loss([0])
    )  # One row in ten is relevant, so auto weighs them.
    assert objective(imbalance="weights")[1]([0, 39]) == pytest.approx(
        baseline_loss([0]) * 5 + baseline_loss([39]) * 5 / 9
    )
    probability = float(np.exp(-baseline_loss([0])))
    dice = 1 - (2 * probability + 1) / (probability**2 + 2) + 1 - 1 / ((1 - probability) ** 2 + 1)
    assert objective(imbalance="dice")[1]([0]) == pytest.approx(dice, abs=1e-5)
    sampler, _ = objective(imbalance="sampling")
    assert np.mean([np.array(sampler.sample_epoch_rows(RNG(seed))) < 4 for seed in range(50)]) == pytest.approx(
        0.5, abs=0.04
    )
    assert sorted(baseline.sample_epoch_rows(RNG(0))) == list(range(40))


def test_the_contrastive_term_leaves_known_matches_out(tiny_models, tmp_path):
    rows = Examples(
        [("a dog", "the cat"), ("a dog", "my bird"), ("a bus", "red rain")], [(RELEVANT,)] * 2 + [(NOT_RELEVANT,)]
    )
    losses = {}
    for weight in (0, 1):
        objective, _ = create_objective(
            tiny_models.base_without_dropout(), tmp_path, RelevanceTrainingSpec(name="m", contrastive=weight), rows
        )
        losses[weight] = [objective.compute_loss(objective.network, batch, RNG(0)).item() for batch in ([0, 1], [0, 2])]
    assert losses[1][0] == pytest.approx(losses[0][0])
    assert losses[1][1] == pytest.approx(losses[0][1] + np.log(2), abs=0.2)


def test_label_hints_reach_training_rows_only(tiny_models, tmp_path):
    rows = Examples([(text,) for text in generate_sentences(200)], PAIRS.labels * 5)
    baseline, hinted = (
        create_objective(
            tiny_models.base_without_dropout(), tmp_path, TopicsTrainingSpec(name="m", label_hint=fraction), rows, rows
        )[0]
        for fraction in (0, 0.5)
    )
    assert 70 < sum(len(a.ids) > len(b.ids) for a, b in zip(hinted._encoded, baseline._encoded, strict=True)) < 130
    assert np.array_equal(hinted.compute_valid_logits(), baseline.compute_valid_logits())


def test_early_stopping_restores_the_best_epoch(tiny_models, tmp_path):
    # Validation contradicts training, so each epoch is worse than the one before.
    inverted = Examples(PAIRS.inputs, [(LABELS[labels == (NOT_RELEVANT,)],) for labels in PAIRS.labels])
    spec = RelevanceTrainingSpec(name="m", patience=2, batch_size=8)
    objective, _ = create_objective(tiny_models.base_without_dropout(), tmp_path, spec, valid=inverted)
    events = []
    metadata = run_training_loop(
        Accelerator(cpu=True),
        objective,
        spec,
        Schedule(30, 3e-3),
        build_step_request(tmp_path),
        ProgressReporter(events.append),
    )
    history = [event for event in events if isinstance(event, Note)][-1].metrics["history"]
    assert metadata["epochs"] == metadata["best_epoch"] + 2 < 30
    assert objective.validate()["loss"] == pytest.approx(history[metadata["best_epoch"] - 1]["valid_loss"], abs=1e-5)


def test_running_out_of_memory_is_explained(tiny_models, tmp_path):
    objective, _ = create_objective(tiny_models.base_without_dropout(), tmp_path)
    objective.network.register_forward_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(SentmillError, match=r"Out of memory at step 1\..*--batch-size"):
        run_training_loop(
            Accelerator(cpu=True),
            objective,
            RelevanceTrainingSpec(name="m"),
            Schedule(1, 1e-3),
            build_step_request(tmp_path),
            ProgressReporter(print),
        )


def test_gradient_accumulation_matches_a_whole_batch(tiny_models, tmp_path):
    spec, logits = RelevanceTrainingSpec(name="m", batch_size=8), []
    for rows in (None, 3):
        objective, _ = create_objective(tiny_models.base_without_dropout(), tmp_path, spec)
        before, request = objective.compute_valid_logits(), build_step_request(tmp_path, micro_batch_size=rows)
        run_training_loop(Accelerator(cpu=True), objective, spec, Schedule(1, 1e-3), request, ProgressReporter(print))
        logits.append(objective.compute_valid_logits())
    assert logits[1] == pytest.approx(logits[0], abs=1e-4)
    assert logits[1] != pytest.approx(before, abs=1e-2)


SENTENCE = "I can't buy the large, cheap house in 2024!"
SKEWED = Examples([(SENTENCE,)] * 300 + [("the common row",)] * 900, [("rare",)] * 300 + [("common",)] * 900)


def test_only_rare_rows_are_augmented_at_the_stated_rates():
    def append_marker(texts, positions, rng):
        selected_positions.extend(positions)
        return [f"{text} again" for text in texts]

    selected_positions = []
    extra = augmentation.augment_examples(SKEWED, append_marker, seed=0)
    assert extra.count_labels().keys() == {"rare"}
    assert len(extra) / 300 == pytest.approx(0.4, abs=0.07)
    assert {position for word_positions in selected_positions for position in word_positions} == {2, 4, 5, 6}
    assert sum(map(len, selected_positions)) / (4 * len(selected_positions)) == pytest.approx(0.3, abs=0.06)


def test_synonyms_keep_contractions_and_punctuation():
    import nltk
    from nltk.corpus import wordnet

    try:
        nltk.data.find("corpora/wordnet.zip")
        nltk.data.find("taggers/averaged_perceptron_tagger_eng")
    except LookupError:
        pytest.skip("NLTK_DATA does not hold WordNet and the English tagger")
    rewrite = augmentation.create_synonym_rewriter()
    [text] = rewrite([SENTENCE], [[2]], random.Random(0))
    synonym = text.removeprefix("I can't ").removesuffix(" the large, cheap house in 2024!")
    assert synonym in {name.replace("_", " ") for sense in wordnet.synsets("buy") for name in sense.lemma_names()} - {
        "buy"
    }


def test_masked_words_are_replaced_by_the_models_predictions(tiny_models, tmp_path):
    torch.manual_seed(0)
    with pytest.raises(InputError, match="not a masked language model"):
        augmentation.create_masked_rewriter(tiny_models.base(), Device("cpu", 1))
    AutoModelForMaskedLM.from_pretrained(tiny_models.base()).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny_models.base()).save_pretrained(tmp_path)
    rewrite = augmentation.create_masked_rewriter(tmp_path, Device("cpu", 1))
    texts = [f"Well, {text}!" for text in generate_sentences(40)]
    results = rewrite(texts, [[2]] * 40, random.Random(0))
    changed = [
        [index for index, (a, b) in enumerate(zip(*map(str.split, pair), strict=True)) if a != b]
        for pair in zip(texts, results, strict=True)
    ]
    assert {tuple(word_positions) for word_positions in changed} - {()} == {(2,)}


def test_rows_that_the_encoder_cannot_read_count_as_errors(tmp_path):
    rows = Examples([("the dog", "a cat")] * 8 + [("qux", "a cat")] * 2, [("3",)] * 10).save(tmp_path / "rows")
    models, files = {"model": save_skip_thought(tmp_path / "m")[0]}, {"train": rows, "valid": rows}
    request = build_step_request(tmp_path, RelatednessTrainingSpec(name="m"), SupervisedPlan(), models, files)
    allowed = entrypoints.prepare(
        replace(request, spec=RelatednessTrainingSpec(name="m", max_errors=0.2)), Device("cpu", 1), None
    )
    assert allowed.counts.rejected == 4
    with pytest.raises(InputError, match="4 of 20 rows"):
        entrypoints.prepare(request, Device("cpu", 1), None)


def test_training_from_a_relatedness_model_reinitializes_its_output_layer(tmp_path):
    directory = save_transformer(tmp_path / "m", labels=["relatedness"], problem_type="regression")
    weight = get_output_layer(create_classifier(read_model_config(directory, "m"), ["relatedness"], False, 0)).weight
    assert weight.std() < 0.05  # The stored one's is 0.2.


@pytest.mark.parametrize("base_labels", [["contradiction", "ENTAILMENT", "neutral"], ["not_entailment", "entailment"]])
@torch.no_grad()
def test_relevance_starts_from_the_entailment_logit_of_an_nli_model(tmp_path, base_labels):
    directory, token_ids = save_transformer(tmp_path / "m", labels=base_labels), torch.randint(5, 40, (6, 9))
    expected = AutoModelForSequenceClassification.from_pretrained(directory)(token_ids).logits
    logits = create_classifier(read_model_config(directory, "m"), LABELS, False, 0)(token_ids).logits
    torch.testing.assert_close(logits, torch.stack([expected[:, ::2].mean(1), expected[:, 1]], 1))


def test_rare_labels_are_weighted_but_their_frequency_stays_the_best_constant_score(tiny_models, tmp_path):
    base = read_model_config(tiny_models.base(), "base")
    examples = Examples([("dog",)] * 998, [("common",)] * 499 + [("rare",)] * 9 + [()] * 490)
    truth = examples.build_indicators(["common", "rare"])
    network = create_classifier(base, ["common", "rare"], True, 0, initial_bias=compute_label_log_odds(truth))
    output_layer = get_output_layer(network)
    np.testing.assert_allclose(output_layer.bias.detach().sigmoid(), [0.5, 0.01], rtol=1e-4)
    output_layer.weight.data.zero_()
    output_layer.bias.data = torch.from_numpy(truth.mean(0)).float().logit()
    arguments = network, load_tokenizer(base, ModelCache(tmp_path)), TopicsTrainingSpec(name="m"), examples, examples
    objective = ClassifierObjective(Accelerator(cpu=True), *arguments)

    def compute_gradient(rows):
        return torch.autograd.grad(objective.compute_loss(network, list(rows), None), output_layer.bias)[0]

    np.testing.assert_allclose(compute_gradient(range(998)), 0, atol=0.01)
    assert compute_gradient([500])[1] == pytest.approx(-9.1, abs=0.1)
