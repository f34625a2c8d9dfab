"""Flat token arrays against the `tokenizers` library, and the rejection of texts that a vocabulary cannot represent."""

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from tokenizers import AddedToken, normalizers, processors

from sentmill.jobs.inference.static_engine import load_token_vectors
from sentmill.jobs.inference.tokenization.subwords import SubwordEncoder
from sentmill.jobs.inference.tokenization.texts import TextColumns
from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer
from sentmill.jobs.inference.weights import Weights
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER
from tests.support.models import _create_tokenizer, generate_sentences


@pytest.fixture(scope="module")
def default_tokenizer_path():
    return hf_hub_download(DEFAULT_ENCODER, "tokenizer.json")


def build_tokenizer(backend, max_length=256):
    return Tokenizer(backend, max_length, uses_types=True, cuts_left=False, adds_special_tokens=True)


@pytest.mark.parametrize("prompt", ["", "query: "])
def test_texts_that_are_mostly_unknown_get_no_window(default_tokenizer_path, prompt):
    tokenizer = build_tokenizer(tokenizers.Tokenizer.from_file(default_tokenizer_path))
    unreadable = ["สวัสดีครับ ยินดีต้อนรับ", "🍕🍔🌮", "🎉 !!!", "ok ขอบคุณมากสำหรับความช่วยเหลือ", "ab12" * 40, "[UNK]"]
    readable = ["lol 😂😂😂😂😂😂", "see the attachment " + "ab12" * 40, "kubectl get po -n x_1", "Zoë Ångström", "?!"]
    windows = tokenizer.build_windows([(text,) for text in readable + unreadable], "cut", prompt)
    assert windows.input_indices.tolist() == list(range(len(readable)))
    pairs = tokenizer.build_windows([("a dog", "🍕"), ("a dog", "a cat"), ("🍕", "a cat")], "cut", prompt)
    assert pairs.input_indices.tolist() == [1]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_large_inputs_get_the_reference_ids_from_the_fast_tokenizer(family):
    backend = _create_tokenizer(family).backend_tokenizer
    backend.add_special_tokens([AddedToken("<extra>", lstrip=True, rstrip=True, normalized=False)])
    texts = [*generate_sentences(4000), "a  <extra>  dog", "the <mask> runs", "a\tdog\r\n"]
    encoder = SubwordEncoder(backend)
    expected = [encoding.ids for encoding in backend.encode_batch(texts, add_special_tokens=False)]
    assert encoder.encode(pa.array(texts)).to_lists() == expected
    assert encoder._fast_tokenizer is not None and encoder._is_fast_verified


def test_the_fast_tokenizer_is_disabled_when_its_ids_differ():
    backend = _create_tokenizer("bert").backend_tokenizer
    encoder = SubwordEncoder(backend)
    assert encoder._fast_tokenizer is not None
    backend.normalizer = normalizers.Replace("dog", "cat")
    texts = generate_sentences(4000)
    expected = [encoding.ids for encoding in backend.encode_batch(texts, add_special_tokens=False)]
    assert encoder.encode(pa.array(texts)).to_lists() == expected


def test_special_tokens_keep_their_token_types():
    """As in XLNet, whose classification token comes last and has type 2."""
    backend = _create_tokenizer("bert").backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        "$A:0 [SEP]:0 [CLS]:2", "$A:0 [SEP]:0 $B:1 [SEP]:1 [CLS]:2", [("[CLS]", 2), ("[SEP]", 3)]
    )
    for texts in (("the dog",), ("the dog", "a red bus")):
        windows, expected = build_tokenizer(backend).build_windows([texts], "cut"), backend.encode(*texts)
        assert (windows.token_ids.tolist(), windows.token_types.tolist()) == (expected.ids, expected.type_ids)


def test_chunks_hold_every_token_once_and_repeat_the_prompt():
    backend, texts = _create_tokenizer("bert").backend_tokenizer, generate_sentences(50, max_words=60)
    windows = build_tokenizer(backend, 14).build_windows([(text,) for text in texts], "chunks", "my old ")
    prompt_ids = backend.encode("my old").ids[:-1]
    assert windows.lengths.max() == 14 and not windows.truncated.any()
    for index, text in enumerate(texts):
        chunks = windows.take(np.flatnonzero(windows.input_indices == index)).to_lists()
        assert all(chunk[:3] == prompt_ids for chunk in chunks)
        assert [token for chunk in chunks for token in chunk[3:-1]] == backend.encode(text).ids[1:-1]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd"))))
@settings(max_examples=40, deadline=None)
def test_deduplication_keeps_each_row_once(rows):
    distinct, inverse = TextColumns.from_rows(rows).deduplicate()
    assert sorted(distinct) == sorted(set(rows))
    assert list(distinct if inverse is None else distinct.take(inverse)) == rows


def test_model2vec_mapping_and_weights_are_applied(tmp_path):
    tensors = {
        "embeddings": np.array([[1, 2], [3, 4]], np.float32),
        "mapping": np.array([1, 0, 1]),
        "weights": np.array([2, 3, 0.5]),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert load_token_vectors(Weights(tmp_path)).tolist() == [[6, 8], [3, 6], [1.5, 2]]
