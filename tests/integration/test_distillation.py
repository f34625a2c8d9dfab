"""Each kind of student, trained through the child's entry points on teachers that it can learn from."""

import csv
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.distillation import comparison, entrypoints, teacher_targets
from sentmill.jobs.distillation.payloads import DistillationPlan
from sentmill.jobs.distillation.spec import DistillationSpec
from sentmill.jobs.distillation.staging import split_validation_rows
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.similarity import load_floor
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.models.config import ModelConfig, read_model_config
from sentmill.jobs.scoring.rows import RowReader
from sentmill.jobs.training.sampling import sample_rows
from sentmill.storage.errors import InputError
from sentmill.storage.payloads import ModelSignature, NetworkSignature
from tests.support.models import generate_sentences, save_encoder, save_transformer
from tests.support.requests import build_step_request

CPU = Device("cpu", 1)
# Short, so that a tiny student can learn a random teacher's function from a few hundred rows.
TEXTS = [(text,) for text in dict.fromkeys(" ".join(text.split()[:2]) for text in generate_sentences(700))]
PAIRS = [(first[0].split()[0], first[0].split()[1]) for first in TEXTS]


def save_teacher(directory, labels, **options):
    """Save a teacher with scaled-up logits, because a random head's differ too little between texts."""
    save_transformer(directory, labels=labels, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **options)
    weights = load_file(directory / "model.safetensors")
    weights["classifier.weight"] *= 10
    weights["classifier.bias"] -= 10 * compute_logit_spread(directory, TEXTS if len(labels) > 2 else PAIRS)[0].mean(0)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


def distill_student(teacher, inputs, directory, monkeypatch, base=None, **options):
    """Return the student and the metrics of its comparison with the teacher."""
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    options = {"epochs": 12, "learning_rate": 3e-3, "precision": "fp32"} | options
    spec = DistillationSpec(model="teacher", name="m", texts="texts.csv", **options)
    models = {"model": teacher} | ({"base": base} if base else {})
    splits = dict(zip(("train", "valid"), split_validation_rows(inputs, 0.15, 0), strict=True))
    plan = DistillationPlan(task=spec.infer_task(read_model_config(teacher, "teacher")), data={"sha256": {}})
    files = {name: examples.save(directory / name) for name, examples in splits.items()}
    request = build_step_request(directory, spec, plan, models, files)
    progress = ProgressReporter(lambda message: None)
    prepared = teacher_targets.compute_teacher_targets(request, CPU, progress)
    request.files = prepared.files
    plan.data |= prepared.data
    assert not {*Examples.load(request.files["train"]).inputs} & {*Examples.load(request.files["valid"]).inputs}
    entrypoints.train(request, CPU, progress)
    metrics = comparison.compare_with_teacher(request, CPU, progress).metrics
    return Model(request.output_path, directory / "prepared", CPU), metrics


def compute_logit_spread(teacher, inputs):
    """Return the teacher's logits and their mean absolute deviation, which is a constant predictor's error."""
    logits = Model(teacher, teacher.with_name(f"{teacher.name}-cache"), CPU).run(inputs, "fp32").values
    return logits, abs(logits - logits.mean(0)).mean()


@pytest.mark.parametrize("student", ["transformer", "static"])
def test_a_student_of_several_topics_gives_its_teachers_logits(tiny_models, tmp_path, monkeypatch, student):
    teacher = save_teacher(tmp_path / "teacher", [*"uvwxyz"], problem_type="multi_label_classification")
    # A static student cannot see the order of words.
    texts = [(text,) for (text,) in TEXTS if student != "static" or text.split() == sorted(text.split())]
    model, _ = distill_student(teacher, texts, tmp_path, monkeypatch, tiny_models.encoder(), student=student, epochs=30)
    assert (model.model_config.labels, model.model_config.is_multi_label) == ([*"uvwxyz"], True)
    expected, baseline_error = compute_logit_spread(teacher, texts)
    logits = model.run(texts, "fp32").values
    assert abs(logits - expected).mean() < baseline_error / 2
    if student == "static":
        reference = SentenceTransformer(str(model.model_config.directory)).encode([text for (text,) in texts])
        np.testing.assert_allclose(logits, reference, atol=1e-4)


def test_a_relevance_student_keeps_the_named_label_and_the_threshold(tmp_path, monkeypatch):
    teacher = save_teacher(tmp_path / "teacher", ["match", "other"], num_hidden_layers=3)
    (teacher / "sentmill.json").write_text(json.dumps({"thresholds": [0.3]}))
    model, _ = distill_student(teacher, PAIRS, tmp_path, monkeypatch, positive="match")
    assert (model.model_config.task, model.model_config.layer_count, model.model_config.metadata["thresholds"]) == (
        "relevance",
        2,
        [0.3],
    )
    candidate, baseline = model.run(PAIRS, "fp32").values, compute_logit_spread(teacher, PAIRS)[0]
    assert np.corrcoef(candidate[:, 1] - candidate[:, 0], baseline[:, 0] - baseline[:, 1])[0, 1] > 0.8


def test_a_rating_student_scores_on_its_teachers_scale(tmp_path, monkeypatch):
    teacher = save_teacher(tmp_path / "teacher", ["score"])
    model, metrics = distill_student(teacher, PAIRS, tmp_path, monkeypatch, task="relatedness")
    assert model.model_config.metadata["scale"] == [1, 5]
    logits = compute_logit_spread(teacher, PAIRS)[0]
    ratings = 1 + 4 / (1 + np.exp(-logits))
    assert abs(model.run(PAIRS, "fp32").values - ratings).mean() < abs(ratings - ratings.mean()).mean() / 2
    assert metrics["pearson"] > 0.5


def test_an_encoders_student_is_an_encoder_with_its_cosines(tmp_path, monkeypatch):
    teacher, base = save_encoder(tmp_path / "teacher", "roberta"), save_encoder(tmp_path / "base")
    model, metrics = distill_student(teacher, PAIRS, tmp_path, monkeypatch, base, layers=1)
    assert (model.model_config.is_classifier, model.model_config.layer_count) == (False, 1)
    assert metrics["pearson"] > 0.7
    assert load_floor(model) == load_floor(Model(teacher, tmp_path / "teacher-cache", CPU)) > 0
    reference = SentenceTransformer(str(model.model_config.directory)).encode([text for (text,) in TEXTS])
    np.testing.assert_allclose(model.run(TEXTS, "fp32").values, reference, atol=1e-4)


@pytest.mark.parametrize(
    ("hidden_size", "layer_count", "expected"), [(768, 6, [3, 4]), (768, 12, [6, 6]), (384, 6, [2, 2]), (0, 0, [2, 2])]
)
def test_a_student_keeps_more_layers_for_pairs(hidden_size, layer_count, expected):
    def build_model_config(hidden_size, layer_count):
        network = NetworkSignature("Transformer", {"hidden_size": hidden_size, "num_hidden_layers": layer_count})
        return ModelConfig.from_signature(ModelSignature(network, {}, (), {}))

    assert [
        entrypoints.choose_layer_count(build_model_config(hidden_size, layer_count), build_model_config(384, 6), texts)
        for texts in (1, 2)
    ] == expected


def test_the_sample_comes_from_the_whole_file_and_holds_no_row_twice(tmp_path):
    with (tmp_path / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "n"), ("", 0), *((f"row {row % 9000}", row) for row in range(18_000))])
    sample = sample_rows(RowReader(TopicsSpec(text=["text"])), [tmp_path / "texts.csv"], 300, lambda rows: None)
    numbers = {int(text.split()[1]) for (text,) in sample.inputs}
    assert (len(numbers), sample.rows, sample.rejected) == (300, 18_001, 1)
    assert np.bincount([number // 3000 for number in numbers]).min() > 70


def test_pairs_are_held_out_by_query_unless_there_are_too_few():
    passages = [text for (text,) in TEXTS[:200]]
    train, valid = split_validation_rows([(f"query {row // 5}", text) for row, text in enumerate(passages)], 0.1, 0)
    assert len(valid) == 20 and not {query for query, _ in train.inputs} & {query for query, _ in valid.inputs}
    for queries in (1, 5):
        pairs = [(f"query {row % queries}", text) for row, text in enumerate(passages)]
        assert [len(examples) for examples in split_validation_rows(pairs, 0.1, 0)] == [180, 20]


def test_a_teacher_that_may_be_for_either_task_needs_it_named(tmp_path):
    teacher = read_model_config(save_transformer(tmp_path, labels=["negative", "positive"]), "teacher")
    with pytest.raises(InputError, match="--task relevance or topics"):
        DistillationSpec(model="teacher", name="m", texts="t.csv").infer_task(teacher)
    assert DistillationSpec(model="teacher", name="m", texts="t.csv", task="topics").infer_task(teacher) == "topics"
    with pytest.raises(InputError, match="has no label 'Positive'"):
        DistillationSpec(model="teacher", name="m", texts="t.csv", positive="Positive").infer_task(teacher)
