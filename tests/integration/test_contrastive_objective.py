import numpy as np
import pytest
import torch
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer
from sklearn.metrics import ndcg_score

from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT, Examples
from sentmill.jobs.inference.model_cache import ModelCache, load_tokenizer
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.kinds.embedding.entrypoints import compare_with_base
from sentmill.jobs.kinds.embedding.mining import select_negatives
from sentmill.jobs.kinds.embedding.objective import ContrastiveObjective
from sentmill.jobs.kinds.embedding.pair_graph import PairGraph, RetrievalTask
from sentmill.jobs.metrics.baseline import describe_baseline_failure
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.training.sentence_encoder import SentenceEncoder, encode_texts
from tests.support.models import generate_sentences, save_encoder


def build_examples(matches, mismatches=()):
    return Examples([*matches, *mismatches], [(RELEVANT,)] * len(matches) + [(NOT_RELEVANT,)] * len(mismatches))


def create_objective(directory, pairs, negatives):
    base, examples = read_model_config(directory, "base"), build_examples(pairs)
    tokenizer, graph = load_tokenizer(base, ModelCache(directory.with_name("cache"))), PairGraph(examples)
    texts = [encode_texts(tokenizer, column, "", True) for column in (graph.queries, graph.documents)]
    network, task = SentenceEncoder(base, tokenizer.uses_types), RetrievalTask(examples, Examples([], []))
    return ContrastiveObjective(
        Accelerator(cpu=True), network.train(), graph, texts, negatives, 1, task, [], lambda: None
    )


def test_known_matches_and_duplicates_are_never_mined():
    matches = [
        ("q", "own"),
        ("q", "also own"),
        ("r", "Own!"),
        ("s", "Q"),
        ("own", "paraphrase"),
        ("t", "copy"),
        ("u", "other"),
    ]
    graph = PairGraph(build_examples(matches, [("q", "labeled"), ("q", "ALSO own")]))
    vectors = np.eye(len(graph.documents), dtype=np.float32)
    vectors[graph.documents.index("copy")] = vectors[graph.documents.index("own")]
    neighbors = np.tile([*range(len(graph.documents)), -1], (len(graph.queries), 1))
    negatives = select_negatives(graph, neighbors, vectors)[0]
    assert [graph.documents[index] for index in negatives if index >= 0] == ["labeled", "other"]


def test_known_matches_in_a_batch_are_not_negatives(tiny_models):
    pairs = [("my dog", "the cat"), ("my dog", "the bird"), ("My dog!", "The cat.")]
    objective = create_objective(tiny_models.encoder(), pairs, np.full((3, 1), -1))
    rng = np.random.default_rng(0)
    assert objective.compute_loss(objective.network, objective.create_epoch_sampler(3, rng)(0), rng) == 0


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_the_loss_and_gradient_of_a_split_batch_are_those_of_sentence_transformers(tmp_path, pooling):
    directory = save_encoder(
        tmp_path / "base", pooling=pooling, after=lambda modules: [modules.Dense(32, 16, use_residual=True)]
    )
    pairs = list(zip(generate_sentences(12, 1), generate_sentences(12, 2), strict=True))
    objective, rng = create_objective(directory, pairs, (np.arange(12)[:, None] + 1) % 12), np.random.default_rng(0)
    rows = objective.create_epoch_sampler(7, rng)(0)
    reference = SentenceTransformer(str(directory)).eval()
    document_rows = list(dict.fromkeys([*rows, *((row + 1) % 12 for row in rows)]))
    queries, documents = (
        torch.nn.functional.normalize(
            reference(reference.preprocess([pairs[row][column] for row in selected]))["sentence_embedding"]
        )
        for column, selected in enumerate((rows, document_rows))
    )
    expected = torch.nn.functional.cross_entropy(20 * queries @ documents.T, torch.arange(7), reduction="sum")
    expected.backward()
    for splits in ([rows], [rows[:3], rows[3:6], rows[6:]]):
        objective.network.zero_grad()
        loss = sum(objective.compute_loss(objective.network, split, rng) for split in splits)
        loss.backward()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
        gradients = [
            model.get_input_embeddings().weight.grad
            for model in (objective.network.transformer, reference[0].auto_model)
        ]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_retrieval_metrics_are_standard_and_a_worse_encoder_fails_the_baseline_check():
    rng = np.random.default_rng(0)
    valid = build_examples([(f"q{row % 20}", f"d{row}") for row in range(30)])
    task = RetrievalTask(build_examples([(f"r{row}", f"e{row}") for row in range(15)]), valid)
    is_match = np.array([[(query, document) in valid.inputs for document in task.documents] for query in task.queries])
    queries, documents = (normalize_vectors(rng.normal(size=(count, 64))) for count in is_match.shape)
    chance, perfect = (
        task.measure_queries(vectors, documents) for vectors in (queries, normalize_vectors(is_match @ documents))
    )
    assert is_match.shape == (20, 45)
    assert chance["ndcg_at_10"].mean() == pytest.approx(ndcg_score(is_match, queries @ documents.T, k=10))
    assert perfect["ndcg_at_10"].mean() == pytest.approx(1)
    assert "that of base is 1.0000" in describe_baseline_failure(compare_with_base(chance, perfect, "base"))
    assert describe_baseline_failure(compare_with_base(perfect, chance, "base")) is None
