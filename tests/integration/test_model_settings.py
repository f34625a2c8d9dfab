"""Each saved setting gives its reference library's outputs, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.kinds.relatedness.scorer import RelatednessScorer
from sentmill.jobs.kinds.relatedness.spec import RelatednessSpec
from sentmill.jobs.kinds.relevance.scorer import RelevanceScorer
from sentmill.jobs.kinds.relevance.spec import RelevanceSpec
from sentmill.jobs.kinds.surgery import model_files
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.training.network import create_encoder, save_network
from sentmill.storage.errors import InputError
from tests.support.models import generate_sentences, save_encoder

TEXTS = [text.upper() for text in generate_sentences(12)]
CPU = Device("cpu", 1)
PAIRS = list(zip(generate_sentences(12), generate_sentences(12, seed=1), strict=True))
BERT_SETTINGS, MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
SIGMOID = "torch.nn.modules.activation.Sigmoid"


def copy_model(source, tmp_path, updates):
    """`updates` maps each JSON file's name to the keys to set in it."""
    directory = shutil.copytree(source, tmp_path / "model")
    for file_name, values in updates.items():
        path = directory / file_name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))
    return directory


def load_model(directory):
    return Model(directory, directory.with_name(f"{directory.name}-cache"), CPU)


def embed_texts(directory, texts=TEXTS):
    return load_model(directory).run([(text,) for text in texts], "fp32").values


@pytest.fixture(scope="module")
def cased_encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("cased") / "encoder", "roberta")


@pytest.mark.parametrize(
    ("file_name", "settings"),
    [
        ("sentence_roberta_config.json", {"max_seq_length": 8, "do_lower_case": True}),
        (BERT_SETTINGS, {"max_seq_length": 20, "processing_kwargs": {"text": {"max_length": 8}}}),
        (BERT_SETTINGS, {"processing_kwargs": {"text": {"max_length": 20}, "common": {"max_length": 8}}}),
        (BERT_SETTINGS, {"max_seq_length": 20, "tokenizer_args": {"model_max_length": 8}}),
    ],
)
def test_length_limits_and_lower_casing_are_applied_and_survive_training(cased_encoder, tmp_path, file_name, settings):
    directory = copy_model(cased_encoder, tmp_path, {})
    (directory / BERT_SETTINGS).unlink()
    (directory / file_name).write_text(json.dumps(settings))
    expected = SentenceTransformer(str(directory)).encode(TEXTS)
    model = load_model(directory)
    np.testing.assert_allclose(model.run([(text,) for text in TEXTS], "fp32").values, expected, atol=1e-4)
    save_network(
        create_encoder(model.model_config, 2), model.model_config, model.tokenizer.max_length, tmp_path / "trained"
    )
    np.testing.assert_allclose(embed_texts(tmp_path / "trained"), expected, atol=1e-4)


def test_split_special_tokens_is_applied(tiny_models, tmp_path):
    directory = copy_model(tiny_models.encoder(), tmp_path, {"tokenizer_config.json": {"split_special_tokens": True}})
    texts = ["the dog [SEP] runs"]
    expected = SentenceTransformer(str(directory)).encode(texts)
    np.testing.assert_allclose(embed_texts(directory, texts), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("file_name", "settings", "message"),
    [
        (BERT_SETTINGS, {"modality_config": {"message": {"format": "flat"}}}, "chat template"),
        (BERT_SETTINGS, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        (BERT_SETTINGS, {"transformer_task": "fill-mask"}, "transformer_task"),
        (BERT_SETTINGS, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "text.add_special_tokens"),
        (BERT_SETTINGS, {"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (BERT_SETTINGS, {"query_length": 8}, "query_length"),
        (BERT_SETTINGS, {"future_key": False}, "future_key"),
        (MODEL_SETTINGS, {"future_key": 1}, "future_key"),
        (MODEL_SETTINGS, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL_SETTINGS, {"model_type": "CrossEncoder"}, "outputs scores"),
        (MODEL_SETTINGS, {"similarity_fn_name": "maxsim"}, "maxsim"),
        (MODEL_SETTINGS, {"activation_fn": "torch.nn.modules.activation.Tanh"}, "activation_fn"),
        ("config.json", {"sbert_ce_default_activation_function": "torch.nn.ReLU"}, "ReLU"),
        ("adapter_config.json", {"r": 8}, "adapter"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"pooling_mode_median_tokens": True}, "pooling_mode_median_tokens"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tiny_models, tmp_path, file_name, settings, message):
    with pytest.raises(InputError, match=message):
        read_model_config(copy_model(tiny_models.encoder(), tmp_path, {file_name: settings}), "m")


@pytest.mark.parametrize(
    ("edit_modules", "message"),
    [
        (lambda entries: [entries[0], entries[2], entries[1]], "Normalize module on the transformer's token_emb"),
        (lambda entries: [*entries, entries[1]], "already pooled"),
        (lambda entries: [entries[0], entries[1] | {"type": "custom.Pooling"}], "custom.Pooling"),
        (lambda entries: [*entries, entries[2] | {"type": "sentence_transformers.models.LSTM"}], "LSTM"),
    ],
)
def test_unsupported_modules_are_refused_by_name(tiny_models, tmp_path, edit_modules, message):
    path = copy_model(tiny_models.encoder(), tmp_path, {}) / "modules.json"
    path.write_text(json.dumps(edit_modules(json.loads(path.read_text()))))
    with pytest.raises(InputError, match=message):
        read_model_config(path.parent, "m")


def test_a_chat_template_is_refused_only_where_sentence_transformers_applies_it(tiny_models, tmp_path):
    template = {"tokenizer_config.json": {"chat_template": "embed: {{ messages[0].content }}"}}
    directory = copy_model(tiny_models.encoder(), tmp_path, template)
    assert SentenceTransformer(str(directory)).modalities == ["text"]
    assert read_model_config(directory, "m").pooling == ("mean",)
    (directory / "modules.json").unlink()
    assert "message" in SentenceTransformer(str(directory)).modalities
    with pytest.raises(InputError, match="chat template"):
        read_model_config(directory, "m")


def test_a_modular_cross_encoder_gives_the_scores_of_cross_encoder(tiny_models, tmp_path):
    torch.manual_seed(0)
    head = modules.Dense(32, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    model_modules = [
        modules.Transformer(str(tiny_models.base())),
        modules.Pooling(32, "mean"),
        modules.Dense(32, 32),
        head,
    ]
    reference = CrossEncoder(modules=model_modules)
    reference.save(str(tmp_path / "model"), create_model_card=False)
    model, expected = load_model(tmp_path / "model"), reference.predict(PAIRS)
    assert model.model_config.description == "a cross-encoder"
    relevance = RelevanceScorer(RelevanceSpec(long="chunks"), model, {})
    np.testing.assert_allclose(relevance.score(PAIRS, "fp32", None)["score"], expected, atol=1e-5)
    relatedness = RelatednessScorer(RelatednessSpec(), model, {})
    np.testing.assert_allclose(relatedness.score(PAIRS, "fp32", None)["score"], 1 + 4 * expected, atol=1e-4)
    window_texts = [" ".join([word] * 44) for word in ("cat", "rain", "bank", "song")]
    best_score = reference.predict([("dog", text) for text in window_texts]).max()
    [score] = relevance.score([("dog", " ".join(window_texts))], "fp32", None)["score"]
    assert score == pytest.approx(best_score, abs=1e-5)


@pytest.mark.parametrize("spec", [TopicsSpec(model="m"), RelevanceSpec(positive="money"), RelatednessSpec()])
def test_several_regression_outputs_are_refused(tiny_models, tmp_path, spec):
    directory = copy_model(tiny_models.classifier(), tmp_path, {"config.json": {"problem_type": "regression"}})
    with pytest.raises(InputError, match="problem_type=regression"):
        spec.check_model(read_model_config(directory, "m"))


def test_a_regression_output_gets_a_sigmoid_only_if_the_model_was_saved_with_one(tiny_models, tmp_path):
    directory = copy_model(tiny_models.cross_encoder(), tmp_path, {"config.json": {"problem_type": "regression"}})
    with pytest.raises(InputError, match="problem_type=regression"):
        RelevanceSpec().check_model(read_model_config(directory, "m"))
    reference = CrossEncoder(str(directory), activation_fn=torch.nn.Sigmoid())
    reference.save(str(directory), create_model_card=False)
    scores = RelatednessScorer(RelatednessSpec(), load_model(directory), {}).score(PAIRS, "fp32", None)["score"]
    np.testing.assert_allclose(scores, 1 + 4 * reference.predict(PAIRS), atol=1e-4)


def test_a_saved_sigmoid_over_several_labels_is_multi_label(tiny_models, tmp_path):
    updates = {"config.json": {"sentence_transformers": {"activation_fn": SIGMOID}}}
    assert read_model_config(copy_model(tiny_models.classifier(), tmp_path, updates), "m").is_multi_label


@pytest.mark.parametrize("spec", [RelatednessSpec(), TopicsSpec(topics="a,b")])
def test_a_dot_product_is_accepted_only_between_unit_vectors(tiny_models, cased_encoder, tmp_path, spec):
    updates = {MODEL_SETTINGS: {"similarity_fn_name": "dot"}}
    spec.check_model(read_model_config(copy_model(tiny_models.encoder(), tmp_path / "normalized", updates), "m"))
    with pytest.raises(InputError, match="similarity_fn_name='dot'"):
        spec.check_model(read_model_config(copy_model(cased_encoder, tmp_path, updates), "m"))


def save_model2vec(directory, tokenizer_directory, **config):
    """Save a model without modules.json. Return the embedding matrix that `mapping` and `weights` define."""
    directory.mkdir()
    shutil.copy(tokenizer_directory / "tokenizer.json", directory)
    token_count = len(json.loads((directory / "tokenizer.json").read_text())["model"]["vocab"])
    rng = np.random.default_rng(0)
    vectors, weights = rng.normal(size=(9, 4)).astype(np.float32), rng.random(token_count, np.float32)
    mapping = rng.integers(9, size=token_count)
    save_file({"embeddings": vectors, "mapping": mapping, "weights": weights}, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"model_type": "model2vec"} | config))
    return vectors[mapping] * weights[:, None]


def test_model2vec_settings_are_applied_and_survive_surgery(tiny_models, tmp_path):
    table = save_model2vec(tmp_path / "model", tiny_models.base(), normalize=True, max_length=2)
    model_config = read_model_config(tmp_path / "model", "m")
    vocabulary = model_files.load_vocabulary(model_config, tmp_path / "cache")
    source = model_files.read_embedding_matrix(model_config)
    model_files.write_model(model_config, tmp_path / "edited", source, source, vocabulary, has_new_words=False)
    expected = table[vocabulary.tokenizer.encode("my dog", add_special_tokens=False).ids].mean(0)
    [vector] = embed_texts(tmp_path / "edited", ["my dog runs"])
    np.testing.assert_allclose(vector, expected / np.linalg.norm(expected), atol=1e-6)


def test_a_model2vec_classifier_head_is_refused(tiny_models, tmp_path):
    save_model2vec(tmp_path / "model", tiny_models.base(), head_config={"n_layers": 1})
    with pytest.raises(InputError, match="head_config"):
        read_model_config(tmp_path / "model", "m")
