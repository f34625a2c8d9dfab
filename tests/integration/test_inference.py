"""Compare every engine with sentence-transformers and transformers."""

import json
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from sentmill.jobs.inference.backends import build_packed_backend, create_torch_backend
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.inference.torch.packed_engine import PackedEngine
from sentmill.jobs.models.architectures import get_engine_architecture
from sentmill.storage.errors import InputError
from tests.support.models import MAX_LENGTH, generate_sentences, save_encoder, save_transformer

CPU = Device("cpu", 2)
TEXTS = [
    *generate_sentences(40),
    *generate_sentences(4, 1, max_words=150),
    "  Spaces, CAPITALS and 数字 42 ",
    "a <pad> [SEP] </s> b",
]
SINGLES = [(text,) for text in TEXTS]
PAIRS = list(zip(generate_sentences(80, 2, max_words=60), generate_sentences(80, 3, max_words=60), strict=True))
FAMILIES = ["bert", "distilbert", "roberta", "mpnet", "electra"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def load_model(directory, device=CPU):
    return Model(directory, directory.with_name(f"{directory.name}-cache"), device)


def load_on_torch(directory):
    model = load_model(directory)
    model.backend = create_torch_backend(model.model_config, model.tokenizer, CPU)
    return model


def load_packed(directory):
    """Return the model with the packed GPU engine, running on the CPU."""
    model = load_model(directory)
    model.backend = build_packed_backend(model.model_config, get_engine_architecture(model.model_config), CPU)
    return model


def compute_reference_logits(directory, inputs):
    tokenizer, network = (
        AutoTokenizer.from_pretrained(directory),
        AutoModelForSequenceClassification.from_pretrained(directory),
    )
    with torch.inference_mode():
        rows = [network(**tokenizer(*texts, truncation=True, return_tensors="pt")).logits for texts in inputs]
    return torch.cat(rows).numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_encoders_match_sentence_transformers(tmp_path, family):
    directory = save_encoder(tmp_path / "model", family)
    expected = SentenceTransformer(str(directory)).encode(TEXTS)
    model = load_model(directory)
    assert model.backend.engine("fp32").name == "openvino-fp32"
    for candidate in (model, load_on_torch(directory), load_packed(directory)):
        np.testing.assert_allclose(candidate.run(SINGLES, "fp32").values, expected, atol=1e-4)
        for precision in candidate.backend.precisions[:-1]:
            vectors = candidate.run(SINGLES, precision).values
            assert compute_cosines(vectors, expected).mean() > 0.997
            assert not np.allclose(vectors, expected, atol=1e-4), f"{precision} ran in fp32"


@pytest.mark.parametrize("family", [*FAMILIES, "albert", "gpt2"])
def test_classifiers_match_transformers(tmp_path, family):
    directory = save_transformer(tmp_path / "model", family, ["a", "b", "c"])
    model = load_model(directory)
    assert model.backend.engine("fp32").name == ("openvino-fp32" if family in FAMILIES else "torch-fp32")
    for inputs in (SINGLES, PAIRS):
        expected = compute_reference_logits(directory, inputs)
        np.testing.assert_allclose(model.run(inputs, "fp32").values, expected, atol=1e-4)
        if family in FAMILIES:
            np.testing.assert_allclose(load_packed(directory).run(inputs, "fp32").values, expected, atol=1e-4)
        for precision in model.backend.precisions:
            assert abs(model.run(inputs, precision).values - expected).mean() < 0.1 * expected.std()


def save_modernbert(directory, labels=None, **options):
    """Save a model whose layers are global, local and local, with a local radius of 4 tokens."""
    token_ids = dict.fromkeys(["bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"], 2)
    sizes = {"num_hidden_layers": 3, "local_attention": 8, "max_position_embeddings": 2048}
    save_transformer(directory, "modernbert", labels, **sizes, **token_ids, **options)
    return directory


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_modernbert_encoders_match_sentence_transformers(tmp_path, pooling):
    base = modules.Transformer(str(save_modernbert(tmp_path / "base")))
    reference = SentenceTransformer(modules=[base, modules.Pooling(32, pooling)], device="cpu")
    reference.save(str(tmp_path / "model"), create_model_card=False)
    if pooling == "cls":  # The config.json format of transformers 4.
        config = json.loads((tmp_path / "model/config.json").read_text())
        del config["layer_types"], config["rope_parameters"]
        config |= {"global_attn_every_n_layers": 3, "global_rope_theta": 160_000, "local_rope_theta": 10_000}
        (tmp_path / "model/config.json").write_text(json.dumps(config))
    expected, model = reference.encode(TEXTS), load_model(tmp_path / "model")
    assert model.backend.engine("fp32").name == "openvino-fp32"
    for candidate in (model, load_packed(tmp_path / "model")):
        np.testing.assert_allclose(candidate.run(SINGLES, "fp32").values, expected, atol=1e-4)
    assert 0.99 < compute_cosines(model.run(SINGLES, "int8").values, expected).mean() < 0.999999


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_modernbert_classifiers_match_transformers(tmp_path, pooling):
    biases = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], pooling == "mean")
    directory = save_modernbert(
        tmp_path / "model", ["a", "b", "c"], classifier_pooling=pooling, classifier_activation="silu", **biases
    )
    expected, model = compute_reference_logits(directory, PAIRS), load_model(directory)
    assert model.backend.engine("fp32").name == "openvino-fp32"
    for candidate in (model, load_packed(directory)):
        np.testing.assert_allclose(candidate.run(PAIRS, "fp32").values, expected, atol=1e-4)
    assert abs(model.run(PAIRS, "int8").values - expected).mean() < 0.15 * expected.std()


def test_modernbert_with_scaled_rotary_positions_runs_on_torch(tmp_path):
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000}
    directory = save_modernbert(
        tmp_path / "model", rope_parameters={"full_attention": rotary, "sliding_attention": dict(rotary)}
    )
    assert load_model(directory).backend.engine("fp32").name == "torch-fp32"


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling", ["cls", ("max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")])
def test_pooling_and_prompts_match_sentence_transformers(tmp_path, pooling, include_prompt):
    prompts = {"query": "the query: ", "document": "a document: "}
    directory = save_encoder(
        tmp_path / "m", "bert", pooling, include_prompt, prompts=prompts, default_prompt_name="query"
    )
    reference = SentenceTransformer(str(directory))
    for model in (load_model(directory), load_on_torch(directory), load_packed(directory)):
        for name in (None, "document"):
            vectors = model.run(SINGLES, "fp32", prompt_name=name).values
            np.testing.assert_allclose(vectors, reference.encode(TEXTS, prompt_name=name), atol=1e-4)


def test_modules_after_pooling_and_legacy_settings_are_applied(tmp_path):
    def build_modules(modules):
        return [modules.Dense(32, 16, use_residual=True), modules.Dropout(), modules.LayerNorm(16), modules.Normalize()]

    directory = save_encoder(tmp_path / "model", "roberta", after=build_modules, truncate_dim=8)
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 12, "do_lower_case": true}')
    (directory / "1_Pooling/config.json").write_text(
        '{"word_embedding_dimension": 32, "pooling_mode_max_tokens": true}'
    )
    expected = SentenceTransformer(str(directory)).encode(TEXTS)
    np.testing.assert_allclose(load_model(directory).run(SINGLES, "fp32").values, expected, atol=1e-4)


def test_static_models_match_sentence_transformers(tmp_path, tiny_models):
    table = modules.StaticEmbedding(AutoTokenizer.from_pretrained(tiny_models.encoder()), embedding_dim=8)
    reference = SentenceTransformer(modules=[table, modules.Normalize()])
    reference.save(str(tmp_path / "model"), create_model_card=False)
    vectors = load_model(tmp_path / "model").run(SINGLES, "fp32").values
    np.testing.assert_allclose(vectors, reference.encode(TEXTS), atol=1e-4)


def test_a_variant_whose_graph_differs_from_transformers_runs_on_torch(tmp_path):
    directory = save_transformer(tmp_path / "model", labels=["a", "b"], is_decoder=True)
    model = load_model(directory)
    assert model.backend.engine("fp32").name == "torch-fp32"
    np.testing.assert_allclose(
        model.run(SINGLES, "fp32").values, compute_reference_logits(directory, SINGLES), atol=1e-4
    )


def test_bfloat16_checkpoints_run_on_the_graph(tmp_path):
    weights = save_transformer(tmp_path / "model") / "model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(weights).items()}, weights)
    assert load_model(weights.parent).backend.engine("fp32").name == "openvino-fp32"


def test_missing_weights_or_tokenizer_raise_input_error(tmp_path):
    directory = save_transformer(tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"architectures": ["BertForSequenceClassification"]}))
    with pytest.raises(InputError, match="lack the weights classifier"):
        load_model(directory)
    bare = save_transformer(tmp_path / "bare")
    for path in bare.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        load_model(bare)


def test_long_texts_are_flagged_as_truncated_or_chunked(tiny_models):
    model = load_model(tiny_models.encoder())
    token_budget = MAX_LENGTH - 2
    inputs = [
        ("dog " * token_budget,),
        ("dog " * token_budget + "cat",),
        ("dog " * token_budget + "cat " * token_budget,),
        ("cat " * token_budget,),
    ]
    cut, chunked = (model.run(inputs, "fp32", long) for long in ("cut", "chunks"))
    assert cut.truncated.tolist() == [False, True, True, False]
    assert np.array_equal(cut.values[0], cut.values[2])
    assert not chunked.truncated.any()
    unnormalized = SentenceTransformer(modules=list(SentenceTransformer(str(tiny_models.encoder())))[:2])
    windows = unnormalized.encode(["dog " * token_budget, "cat " * token_budget]).mean(0)
    np.testing.assert_allclose(chunked.values[2], windows / np.linalg.norm(windows), atol=1e-4)


def test_a_chunked_passage_gets_its_highest_window_score(tiny_models):
    model = load_model(tiny_models.cross_encoder())
    windows = [word * (MAX_LENGTH - 4) for word in ("dog ", "cat ", "bus ")]
    window_scores = model.run([("rain", window) for window in windows], "fp32").values
    chunked = model.run([("rain", "".join(windows))], "fp32", "chunks", best_window=lambda logits: logits[:, 0]).values
    assert chunked[0, 0] == pytest.approx(window_scores.max(), abs=1e-5)


def test_deleting_a_model_frees_its_engines(tiny_models):
    model = load_model(tiny_models.encoder())
    model.run(SINGLES, "fp32")
    engine = weakref.ref(model.backend.engine("fp32"))
    del model
    assert engine() is None


def test_each_distinct_text_runs_once_and_unpadded(tiny_models):
    model = load_model(tiny_models.encoder())
    engine, tokens = model.backend.engine("fp32"), []
    run = engine.run
    engine.run = lambda batches, prompt_length: run(
        (tokens.append(batch.ids.size) or batch for batch in batches), prompt_length
    )
    model.run([("a",), ("the dog",), ("the old red bus",)] * 50, "fp32")
    assert sum(tokens) == 3 + 4 + 6


def test_an_int8_score_does_not_depend_on_the_other_rows(tiny_models):
    model = load_model(tiny_models.encoder())
    alone = np.concatenate([model.run([texts], "int8").values for texts in SINGLES[:10]])
    assert compute_cosines(alone, model.run(SINGLES, "int8").values[:10]).min() > 0.9999


def test_unreadable_and_repeated_rows_change_no_other_row(tiny_models):
    model, fractions = load_model(tiny_models.encoder()), []
    for long in ("chunks", "cut"):
        expected = model.run(SINGLES, "fp32", long)
        outputs = model.run([("\u200b",), *SINGLES, *SINGLES[:5]], "fp32", long, progress=fractions.append)
        assert np.isnan(outputs.values[0]).all()
        np.testing.assert_allclose(outputs.values[1:], [*expected.values, *expected.values[:5]], atol=1e-5)
        assert outputs.truncated.tolist() == [False, *expected.truncated, *expected.truncated[:5]]
        assert fractions == sorted(fractions) and fractions[-1] == 1
        fractions.clear()
    assert model.run([("\u200b",)], "fp32").values.shape == (1, 32)


def test_a_bart_text_that_contains_the_end_token_is_scored_as_it_is_alone(tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    directory = save_transformer(
        tmp_path / "model", "bart", ["a", "b"], decoder_attention_heads=4, init_std=0.2, **sizes
    )
    inputs = [("a" + " a" * count + end,) for count in range(4) for end in ("", "</s>")]
    np.testing.assert_allclose(
        load_model(directory).run(inputs, "fp32").values, compute_reference_logits(directory, inputs), atol=1e-4
    )


@needs_cuda
@pytest.mark.parametrize("family", [*FAMILIES, "albert"])
def test_cuda_matches_the_reference_libraries(tmp_path, family):
    encoder = save_encoder(tmp_path / "encoder", family)
    classifier = save_transformer(tmp_path / "classifier", family, ["a", "b", "c"])
    references = (
        SentenceTransformer(str(encoder), device="cpu").encode(TEXTS),
        compute_reference_logits(classifier, PAIRS),
    )
    for directory, inputs, expected in zip((encoder, classifier), (SINGLES, PAIRS), references, strict=True):
        model = load_model(directory, Device("cuda:0", 2))
        assert model.backend.engine("half").name == "cuda-fp16"
        assert isinstance(model.backend.engine("half"), PackedEngine) == (family in FAMILIES)
        np.testing.assert_allclose(model.run(inputs, "fp32").values, expected, atol=1e-4)
        assert compute_cosines(model.run(inputs, "half").values, expected).mean() > 0.997


def test_custom_model_code_is_never_executed(tmp_path):
    directory = save_transformer(tmp_path / "model")
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom_config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (directory / "config.json").write_text(
        json.dumps(json.loads((directory / "config.json").read_text()) | custom_config)
    )
    with pytest.raises(InputError, match="code"):
        load_model(directory).backend.engine("fp32")
    assert not (tmp_path / "ran").exists()
