import numpy as np

from sentmill.jobs.corpus.scorer import EmbeddingScorer
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.kinds.embedding.spec import EmbeddingSpec
from sentmill.jobs.kinds.relevance.scorer import RelevanceScorer
from sentmill.jobs.kinds.relevance.spec import RelevanceSpec
from sentmill.jobs.scoring.payloads import PrecisionCheck
from sentmill.jobs.scoring.precision import choose_precision, score_with_fallback
from tests.support.models import generate_sentences, save_encoder

SAMPLE = [(text,) for text in generate_sentences(300)]
LARGE = {"rows": 100_000, "characters": 5_000_000}


def create_embedding_scorer(directory, cache, **options):
    return EmbeddingScorer(EmbeddingSpec(**options), Model(directory, cache, Device("cpu", 2)), {})


def test_int8_is_selected_if_it_agrees_and_the_input_is_large(tiny_models, tmp_path):
    check = choose_precision(create_embedding_scorer(tiny_models.encoder(), tmp_path), SAMPLE, **LARGE)
    assert check.engine == "openvino-int8"
    assert 0.997 < check.agreement["openvino-int8"]["mean_cosine"] < 1
    small = choose_precision(
        create_embedding_scorer(tiny_models.encoder(), tmp_path), SAMPLE[:100], rows=100, characters=5000
    )
    assert small == PrecisionCheck("fp32", "openvino-fp32", {})


def test_an_engine_that_disagrees_is_rejected_unless_requested(tmp_path):
    directory = save_encoder(tmp_path / "model")
    scorer = create_embedding_scorer(directory, tmp_path / "cache")
    scorer.model.backend.engine("int8")
    # Simulate calibration texts that differ from the job's: every range is 50 times too narrow.
    [ranges] = tmp_path.glob("cache/*/ranges.npz")
    np.savez(ranges, **{name: values / 50 for name, values in np.load(ranges).items()})
    check = choose_precision(create_embedding_scorer(directory, tmp_path / "cache"), SAMPLE, **LARGE)
    assert check.precision in ("half", "fp32")
    assert not check.agreement["openvino-int8"]["agrees"]
    forced = choose_precision(create_embedding_scorer(directory, tmp_path / "cache", precision="int8"), SAMPLE, **LARGE)
    assert (forced.precision, forced.agreement["openvino-int8"]["agrees"]) == ("int8", False)


def test_low_margin_rows_are_rescored_in_fp32(tiny_models, tmp_path):
    model = Model(tiny_models.cross_encoder(), tmp_path, Device("cpu", 2))
    pairs = list(zip(generate_sentences(2000, 1), generate_sentences(2000, 2), strict=True))
    median = float(np.median(RelevanceScorer(RelevanceSpec(), model, {}).score(pairs, "fp32", None)["score"]))
    scorer = RelevanceScorer(RelevanceSpec(threshold=median), model, {})
    exact = scorer.score(pairs, "fp32", None)["relevant"]
    assert (scorer.score(pairs, "int8", None)["relevant"] != exact).any()
    scores, rescored = score_with_fallback(scorer, pairs, "int8")
    assert np.array_equal(scores["relevant"], exact)
    assert 0 < rescored < len(pairs)
