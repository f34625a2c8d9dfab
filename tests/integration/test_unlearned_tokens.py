"""Texts that a tokenizer covers, but that its model has no embedding for or has not learned."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from transformers import AutoTokenizer, BertTokenizer

from sentmill.jobs.inference.model import Model
from sentmill.jobs.kinds.relatedness.scorer import RelatednessScorer
from sentmill.jobs.kinds.relatedness.spec import RelatednessSpec
from tests.integration.test_relatedness_scale import CPU, load_hub_model
from tests.support.models import save_transformer

STATIC_MODULES = '[{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.StaticEmbedding"}]'


@pytest.mark.parametrize("kind", ["openvino", "torch", "static"])
def test_a_token_without_an_embedding_costs_only_its_row(tmp_path, kind):
    directory = save_transformer(tmp_path / "model", "gpt2" if kind == "torch" else "bert")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    if kind == "static":
        table = np.random.default_rng(0).normal(size=(len(tokenizer), 8)).astype(np.float32)
        save_file({"embedding.weight": table}, directory / "model.safetensors")
        (directory / "modules.json").write_text(STATIC_MODULES)
        (directory / "config.json").unlink()
    tokenizer.add_tokens(["zqxj"])
    tokenizer.save_pretrained(directory)
    model = Model(directory, tmp_path / "cache", CPU)
    values = model.run([("the dog runs",), ("the zqxj dog runs",), ("a cat eats",)], "fp32").values
    assert np.isnan(values[1]).all()
    np.testing.assert_allclose(values[[0, 2]], model.run([("the dog runs",), ("a cat eats",)], "fp32").values, 0, 1e-5)
    assert np.isfinite(values[[0, 2]]).all()


@pytest.mark.parametrize("labels", [None, ["LABEL_0"]])
def test_a_model_that_cannot_read_the_english_calibration_texts_runs(tmp_path, labels):
    directory = save_transformer(tmp_path / "model", labels=labels)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "кот", "спит", "дом", "река", "поезд"]
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    model, texts = Model(directory, tmp_path / "cache", CPU), ("кот спит", "дом река")[: 2 if labels else 1]
    assert model.backend.engine("fp32").name == "openvino-fp32"
    expected = model.run([texts], "fp32").values
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(model.run([texts], "int8").values, expected, atol=0.3)


def test_unrelated_texts_in_an_unlearned_script_score_under_2(shared_cache, tmp_path):
    model, spec = load_hub_model("intfloat/e5-small-v2", shared_cache), RelatednessSpec(model="intfloat/e5-small-v2")
    pairs = [
        ("Посылка так и не пришла", "Пингвины зимой жмутся друг к другу"),
        ("Το δέμα δεν έφτασε ποτέ", "Οι πιγκουίνοι ζουν στον πάγο"),
        ("Посылка так и не пришла", "Посылка так и не пришла"),
        ("The parcel never arrived", "My package did not arrive – café"),
    ]
    scorer = RelatednessScorer(spec, model, {})
    *unrelated, identical, paraphrase = scores = scorer.score(pairs, "fp32", None)["score"]
    assert max(unrelated) < 2 < 3 < paraphrase < identical == 5
    np.savez(tmp_path / "precomputed.npz", **scorer.precompute_arrays())
    shard_scorer = RelatednessScorer(spec, model, {"precomputed": tmp_path / "precomputed.npz"})
    np.testing.assert_array_equal(shard_scorer.score(pairs, "fp32", None)["score"], scores)
