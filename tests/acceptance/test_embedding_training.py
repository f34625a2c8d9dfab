import random

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

from tests.acceptance.test_training import get_checkpoint_step, load_weights
from tests.support.models import WORDS, save_encoder
from tests.support.services import wait_until


def generate_pairs(count):
    """A query's first word determines its document, with which it shares no word."""
    rng = random.Random(0)
    rows = rng.choices(range(12), k=count)
    return [
        (f"{WORDS[row]} {' '.join(rng.choices(WORDS[36:], k=3))}", f"{WORDS[12 + row]} {WORDS[24 + row]}")
        for row in rows
    ]


def test_an_encoder_learns_its_pairs_and_exports_with_its_modules_and_prompts(sentmill, tmp_path):
    base = save_encoder(
        tmp_path / "base",
        include_prompt=False,
        after=lambda modules: [modules.Dense(32, 24), modules.LayerNorm(24), modules.Normalize()],
        prompts={"query": "q: ", "document": "d: "},
    )
    pairs = generate_pairs(300)
    sentmill.write("pairs.csv", [("answer", "question"), *(pair[::-1] for pair in pairs)])
    options = "--model", base, "--learning-rate", 0.003, "--epochs", 8, "--max-length", 16
    metrics = sentmill.run_json("train", "embeddings", "pairs.csv", "--name", "m", *options)["metrics"]
    assert metrics["ndcg_at_10"] > 0.9 > 0.6 > metrics["against"]["ndcg_at_10"]
    assert metrics["data"]["valid_documents"] == 12

    sentmill.run_in_process("models", "export", "m", "exported")
    sentmill("embed", "pairs.csv", "--text", "question", "--model", "m", "--prompt", "query", "-o", "queries.npy")
    exported = SentenceTransformer(str(sentmill.directory / "exported"))
    assert exported.max_seq_length == SentenceTransformer(str(base)).max_seq_length
    queries, documents = map(list, zip(*pairs, strict=True))
    query_vectors = exported.encode_query(queries)
    np.testing.assert_allclose(np.load(sentmill.directory / "queries.npy"), query_vectors, atol=1e-4)
    best = (query_vectors @ exported.encode_document(documents).T).argmax(1)
    assert np.mean([documents[index] == document for index, document in zip(best, documents, strict=True)]) > 0.85


def test_a_resumed_run_on_two_ranks_gives_the_weights_of_one_process(sentmill, tiny_models):
    sentmill.write("pairs.csv", [("question", "answer"), *generate_pairs(241)])
    command = "train", "embeddings", "pairs.csv", "--model", tiny_models.base(), "--valid-share", 0, "--epochs", 2
    command += "--batch-size", 6, "--learning-rate", 0.001
    process = sentmill.start(*command, "--name", "resumed", "--processes", 2, "--checkpoint-seconds", 0)
    jobs = sentmill.open_workspace().ledger.jobs
    job_id = wait_until(lambda: jobs.list_newest(states=["running"]))[0].id
    wait_until(lambda: get_checkpoint_step(sentmill, job_id))
    process.kill()
    process.wait()
    assert "Resuming from the checkpoint" in sentmill("jobs", "resume", job_id).stderr
    sentmill(*command, "--name", "single")
    resumed, single = (load_weights(sentmill, name) for name in ("resumed", "single"))
    # The attention keys' bias has a gradient of zero, whose rounding errors Adam amplifies.
    for name in (name for name in single if not name.endswith("k_lin.bias")):
        torch.testing.assert_close(resumed[name], single[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("question", "answer"), *[(f"my {word}", "the one answer") for word in WORDS]], "two different texts"),
        ([("question", "answer", "score"), ("my dog", "the cat", 0.5), ("my bus", "the train", 4)], "--label none"),
        ([("question", "answer", "ok"), ("my dog", "the cat", 0), ("my bus", "the train", 1)], "'ok' of"),
        ([("question", "answer", "label"), ("my dog", "the cat", 0), ("my bus", "the train", 0)], "a matching pair"),
        ([("question", "answer", "verdict"), ("my dog", "the cat", "same"), ("a", "b", "different")], "'verdict' of"),
        ([("question", "answer", "ok"), *[("my dog", "the cat " * 20, 1)] * 70_000, ("a", "b", 0)], "'ok' of"),
        ([("question", "answer")], "has no rows"),
    ],
)
def test_pairs_that_cannot_train_an_encoder_are_refused(sentmill, tiny_models, rows, message):
    sentmill.write("pairs.csv", rows)
    command = "train", "embeddings", "pairs.csv", "--name", "m", "--model", tiny_models.encoder()
    assert message in sentmill(*command, "--text", 1, "--text", 2, status=2).stderr
