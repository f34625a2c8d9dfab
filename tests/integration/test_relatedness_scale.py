"""The calibration of each encoder's similarities to the scale from 1 to 5."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.inference.similarity import load_floor, score_embeddings
from sentmill.jobs.kinds.relatedness.scorer import RelatednessScorer
from sentmill.jobs.kinds.relatedness.spec import RelatednessSpec
from sentmill.jobs.models import hub
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER
from tests.support.models import generate_sentences, save_encoder
from tests.support.relatedness import compute_expected_relatedness
from tests.support.skipthought import save_skip_thought

CPU = Device("cpu", 1)
PAIRS = list(zip(generate_sentences(20), generate_sentences(20, seed=1), strict=True))
UNRELATED_PAIRS = [
    ("The parcel never arrived", "Penguins huddle together in winter"),
    ("How do I change my PIN?", "The orchestra tuned up before the overture"),
    ("A boy is riding a bicycle", "Inflation slowed in the second quarter"),
]


def load_hub_model(repository, shared_cache):
    snapshot = hub.download_model(repository)
    return Model(snapshot, shared_cache / "prepared" / snapshot.name, CPU)


def score_pairs(model, pairs, files=None):
    return RelatednessScorer(RelatednessSpec(), model, files or {}).score(pairs, "fp32", None)["score"]


def test_the_default_encoder_keeps_the_uncalibrated_scale(shared_cache):
    model = load_hub_model(DEFAULT_ENCODER, shared_cache)
    first, second = np.random.default_rng(0).normal(size=(2, 100, 3)).astype(np.float32)
    scores = score_embeddings(first, second, "cosine", load_floor(model))
    np.testing.assert_array_equal(scores, 1 + 4 * compute_cosines(first, second).clip(0, 1))


def test_an_encoder_with_a_narrow_range_of_cosines_spans_the_scale(shared_cache):
    model = load_hub_model("intfloat/e5-small-v2", shared_cache)
    related_pairs = [("The parcel never arrived", "My package did not arrive"), ("Good night", "Good night")]
    *unrelated, paraphrase, identical = score_pairs(model, UNRELATED_PAIRS + related_pairs)
    assert max(unrelated) < 2 < 3 < paraphrase < identical == 5


def test_cosines_below_the_floor_keep_their_order():
    angles = np.linspace(1.5, 0, 50, dtype=np.float32)
    vectors = np.stack([np.cos(angles), np.sin(angles)], 1)
    scores = score_embeddings(vectors, np.broadcast_to(vectors[-1], vectors.shape), "cosine", 0.8)
    assert (np.diff(scores) > 0).all()


@pytest.mark.parametrize("function", ["euclidean", "manhattan"])
def test_a_declared_distance_is_used(tmp_path, function):
    directory = save_encoder(tmp_path / "model", similarity_fn_name=function)
    pairs = [(first, f"{first} {second.split()[0]}") for first, second in PAIRS]
    expected = compute_expected_relatedness(SentenceTransformer(str(directory)), *zip(*pairs, strict=True))
    assert expected.std() > 0.1
    np.testing.assert_allclose(score_pairs(Model(directory, tmp_path / "cache", CPU), pairs), expected, atol=1e-3)


def test_an_encoder_that_cannot_read_the_fixed_texts_still_scores(tmp_path):
    directory, _ = save_skip_thought(tmp_path / "model", words=["xa", "xb", "xc"])
    different, identical = score_pairs(Model(directory, tmp_path / "cache", CPU), [("xa xb", "xc"), ("xa", "xa")])
    assert 1 <= different < identical == 5


def test_shards_use_the_floor_that_their_job_was_prepared_with(tiny_models, tmp_path):
    model = Model(tiny_models.encoder(), tmp_path / "cache", CPU)
    first, second = (model.run([(pair[index],) for pair in PAIRS], "fp32").values for index in (0, 1))
    np.savez(tmp_path / "precomputed.npz", floor=0.5)
    files = {"shard": tmp_path / "shard", "precomputed": tmp_path / "precomputed.npz"}
    np.testing.assert_allclose(score_pairs(model, PAIRS, files), score_embeddings(first, second, "cosine", 0.5), 1e-5)
    # The first release precomputed nothing.
    del files["precomputed"]
    np.testing.assert_allclose(score_pairs(model, PAIRS, files), 1 + 4 * compute_cosines(first, second).clip(0), 1e-5)
