import json
import re
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.inference.tokenization.lexicon import split_words
from sentmill.jobs.inspection import entrypoints
from sentmill.jobs.inspection.payloads import ComparisonQuery, NeighborsQuery, SplitWordsQuery
from sentmill.jobs.kinds.surgery import entrypoints as surgery_entrypoints
from sentmill.jobs.kinds.surgery.edit_plan import EditPlan
from sentmill.jobs.kinds.surgery.edits import Edit, build_equal_blend
from sentmill.jobs.kinds.surgery.model_files import read_embedding_matrix
from sentmill.jobs.models import hub
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER
from sentmill.storage.errors import InputError
from tests.support.models import WORDS
from tests.support.relatedness import compute_expected_relatedness
from tests.support.requests import build_local_model
from tests.support.skipthought import save_skip_thought
from tests.support.surgery import (
    CPU,
    PIECE,
    SILENT,
    format_edit,
    load_model,
    run_surgery,
    save_base_model,
)

FAMILIES = ["bert", "roberta", "xlm-roberta", "gemma"]
NEW_WORDS = ["stmt", "covid-19", "stmt fee", "red stmt", PIECE, "c++"]
EDITS = format_edit("money", money=0.5, bank=0.5) + "".join(format_edit(word, like="card price") for word in NEW_WORDS)
SPECIAL_TOKENS = {"bert": "[SEP]", "roberta": "<mask>", "xlm-roberta": "</s>", "gemma": "<eos>"}


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    @cache
    def base_model(family):
        directory = tmp_path_factory.mktemp(family) / "source"
        return save_skip_thought(directory)[0] if family == "skip-thought" else save_base_model(directory, family)

    return base_model


@pytest.fixture(scope="module")
def edited(base_model):
    return cache(lambda family: run_surgery(base_model(family), EDITS)[0])


load_cached_model = cache(load_model)
load_editable_model = cache(lambda directory: surgery_entrypoints.load_editable_model(build_local_model(directory)))


def get_tokens(directory, text):
    vocabulary = load_editable_model(directory)[1]
    return vocabulary.format_tokens(vocabulary.encode_text(text))


def get_vector(directory, word):
    _, vocabulary, table = load_editable_model(directory)
    return table[vocabulary.get_pieces(word)].mean(0)


def embed_texts(directory, *texts):
    return load_cached_model(directory).run([(text,) for text in texts], "fp32").values


@pytest.mark.parametrize("family", FAMILIES)
def test_vectors_are_weighted_sums_in_file_order(base_model, family):
    source = base_model(family)
    edits = (
        format_edit("early", like="stmt")
        + format_edit("money", money=3, bank=1)
        + format_edit("stmt", "unit", money=1, xyz=2)
    )
    directory, result = run_surgery(source, edits + format_edit("late", like="stmt dog"))
    money, bank, dog = (get_vector(source, word) for word in ("money", "bank", "dog"))
    norm = np.linalg.norm
    new_money = (3 * money + bank) / norm(3 * money + bank) * (0.75 * norm(money) + 0.25 * norm(bank))
    stmt = (new_money + 2 * get_vector(source, "xyz")) / norm(new_money + 2 * get_vector(source, "xyz"))
    np.testing.assert_allclose(get_vector(directory, "money"), new_money, atol=1e-6)
    np.testing.assert_allclose(get_vector(directory, "stmt"), stmt, atol=1e-6)
    np.testing.assert_allclose(
        get_vector(directory, "late"), (stmt + dog) / norm(stmt + dog) * (1 + norm(dog)) / 2, atol=1e-6
    )
    assert compute_cosines(get_vector(directory, "early")[None], get_vector(source, "stmt")[None]) == pytest.approx(1)
    counts = result.metrics["surgery"]
    assert (counts["added"], counts["replaced"], counts["rows_after"] - counts["rows_before"]) == (3, 1, 3)
    assert not np.allclose(embed_texts(directory, "money runs"), embed_texts(source, "money runs"), atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_new_words_match_whole_and_by_the_models_casing(base_model, edited, family):
    source, directory = base_model(family), edited(family)
    for word in NEW_WORDS:
        assert get_tokens(directory, f"{word} the {word} runs") == [word, "the", word, "runs"]
    assert "stmt" in get_tokens(directory, "(stmt).")
    for longer in ("stmts", "astmt", "covid-199", f"a{PIECE}", f"{PIECE}s"):
        assert get_tokens(directory, f"the {longer}") == get_tokens(source, f"the {longer}")
    assert (get_tokens(directory, "the STMT") == ["the", "stmt"]) == (family == "bert")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_near_match_of_a_long_term_does_not_hide_the_short_one(base_model, edited, family):
    source, directory = base_model(family), edited(family)
    assert get_tokens(directory, "the stmt fees") == ["the", "stmt", *get_tokens(source, "the fees")[1:]]
    assert get_tokens(directory, "the bored stmt") == [*get_tokens(source, "the bored"), "stmt"]


FRAGMENTS = st.sampled_from([*WORDS[:12], *NEW_WORDS, "covid", "fee", "red", "s", "-", "19", " ", " ", "  ", "\n"])
CHARACTERS = st.text(st.characters(exclude_categories=["Cs", "Cn"]), max_size=3)
HAS_NEW_WORD = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, NEW_WORDS))})(?!\w)", re.ASCII)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=100, deadline=None, database=None, derandomize=True)
@given(fragments=st.lists(FRAGMENTS | CHARACTERS, max_size=12))
def test_other_texts_tokenize_and_score_as_before(base_model, edited, family, fragments):
    source, directory, text = base_model(family), edited(family), "".join(fragments)
    before, after = load_editable_model(source)[1], load_editable_model(directory)[1]
    assume(not HAS_NEW_WORD.search(before.normalize_spelling(text)))
    assert after.encode_text(text) == before.encode_text(text)
    if {*before.get_word_rows("money")}.isdisjoint(before.encode_text(text)):
        np.testing.assert_array_equal(embed_texts(directory, text), embed_texts(source, text))


@pytest.mark.parametrize("family", FAMILIES)
def test_sentence_transformers_matches_the_edited_model_and_the_fast_engine_runs_it(edited, family):
    directory, texts = edited(family), [f"my {PIECE} and stmt fees, a{PIECE}", "covid-19 money", "c++"]
    reference = SentenceTransformer(str(directory))
    windows = load_cached_model(directory).tokenizer.build_windows([(text,) for text in texts], "cut")
    assert reference.tokenizer(texts)["input_ids"] == windows.to_lists()
    np.testing.assert_allclose(reference.encode(texts), embed_texts(directory, *texts), atol=1e-4)
    if family != "gemma":  # Only torch runs that architecture.
        assert load_cached_model(directory).backend.engine("int8").name == "openvino-int8"


def test_a_skip_thought_encoder_gains_words_and_terms(base_model):
    source = base_model("skip-thought")
    first, _ = run_surgery(source, format_edit("money", money=3, bank=1) + format_edit("Covid-19", like="dog"))
    directory, result = run_surgery(first, "stmt,card\nstmt fee,price\nfx,money market\n", ".csv")
    blend = 3 * get_vector(source, "money") + get_vector(source, "bank")
    assert compute_cosines(get_vector(directory, "money")[None], blend[None]) == pytest.approx(1)
    np.testing.assert_allclose(
        embed_texts(directory, "the COVID-19 sees my Stmt fee, stmt fees and stmts"),
        embed_texts(source, "the dog sees my price, card fees and stmts"),
        atol=1e-6,
    )
    stmt, _, fx = result.metrics["edits"]
    assert (stmt["before"], stmt["after"][0]["token"]) == ([], "card")
    assert fx["fit"]["after"] > fx["fit"]["before"]
    request = SplitWordsQuery(build_local_model(directory), [("dog", 9), ("stmt", 5), ("TXN", 2), ("txn", 1)], 5)
    assert [
        (entry["word"], entry["count"]) for entry in entrypoints.find_split_words(request, CPU, SILENT)["words"]
    ] == [("TXN", 3)]
    for invalid_edit, message in (
        ("stmt,unheard\n", "cannot read 'unheard'"),
        ("DOG,cat\n", "common words"),
        ("<end>,a\n", "special"),
    ):
        with pytest.raises(InputError, match=message):
            run_surgery(source, invalid_edit, ".csv")


@settings(max_examples=100, deadline=None, database=None, derandomize=True)
@given(fragments=st.lists(FRAGMENTS | CHARACTERS, max_size=12))
def test_other_texts_embed_as_before_in_a_skip_thought_encoder(base_model, edited, fragments):
    text = "".join(fragments)
    words = " ".join(split_words(text)).lower()
    assume(not any(f" {' '.join(split_words(word))} " in f" {words} " for word in ("money", *NEW_WORDS)))
    np.testing.assert_array_equal(
        embed_texts(edited("skip-thought"), text), embed_texts(base_model("skip-thought"), text)
    )


def test_an_edited_model_can_be_edited_again(edited):
    directory, result = run_surgery(
        edited("roberta"), format_edit("stmt", like="dog") + format_edit("fx", like=f"{PIECE}")
    )
    assert [change["action"] for change in result.metrics["edits"]] == ["replaced", "added"]
    assert get_tokens(directory, f"fx {PIECE} stmt fee") == ["fx", PIECE, "stmt fee"]
    np.testing.assert_allclose(get_vector(directory, "stmt"), get_vector(directory, "dog"), atol=1e-6)


def test_a_pair_classifier_keeps_its_head_and_its_segments(tmp_path):
    source = save_base_model(tmp_path / "source", "bert", ["no", "yes"])
    directory, _ = run_surgery(source, format_edit("stmt", like="card") + format_edit("stmt fee", like="price"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    logits = network(**tokenizer("my stmt", "the stmt fee", return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(logits, load_model(source).run([("my card", "the price")], "fp32").values, atol=1e-4)


def test_a_half_precision_language_model_still_loads(base_model, tmp_path):
    config = transformers.AutoConfig.from_pretrained(base_model("bert"))
    source = tmp_path / "source"
    transformers.AutoModelForMaskedLM.from_config(config).to(torch.bfloat16).save_pretrained(source)
    transformers.AutoTokenizer.from_pretrained(base_model("bert")).save_pretrained(source)
    network = transformers.AutoModelForMaskedLM.from_pretrained(
        run_surgery(source, format_edit("stmt", like="card"))[0]
    )
    assert network.dtype == torch.bfloat16
    assert network(torch.tensor([[config.vocab_size]])).logits.shape[-1] == config.vocab_size + 1


def test_reused_slots_keep_the_size_and_report_changed_tokenizations(base_model):
    source = base_model("bert")
    directory, result = run_surgery(
        source, format_edit("FTP", like="card") + format_edit("covid-19", like="dog"), reuse_slots=True
    )
    assert load_editable_model(directory)[2].shape == load_editable_model(source)[2].shape
    assert json.loads((directory / "tokenizer_config.json").read_text())["tokenizer_class"] == "BertTokenizer"
    assert get_tokens(directory, "ftp ftps covid-19") == ["ftp", "ftp", "##s", "covid-19"]
    np.testing.assert_allclose(embed_texts(directory, "ftp covid-19"), embed_texts(source, "card dog"), atol=1e-5)
    assert "FTPs" in result.metrics["edits"][0]["touches"][0]
    with pytest.raises(InputError, match=r"has 2 \[unusedN\] slots, and the edits need 3"):
        run_surgery(directory, "".join(format_edit(word, like="dog") for word in ("aa", "bb", "cc")), reuse_slots=True)


def test_the_report_gives_neighbors_and_what_else_changes(base_model):
    directory, result = run_surgery(
        base_model("bert"), format_edit("Card", card=1, dog=3) + format_edit("stmt", like="bank")
    )
    card, stmt = changes = result.metrics["edits"]
    assert card["after"][0]["token"] == "dog" != card["before"][0]["token"]
    assert "reads it as 'card'" in card["touches"][0] and "Cards" in card["touches"][1]
    assert (stmt["pieces"], stmt["touches"]) == (["s", "##t", "##m", "##t"], [])
    assert stmt["after"][0] == {"token": "bank", "cosine": 1}
    assert json.loads((directory / "surgery.json").read_text()) == changes


@pytest.mark.parametrize("family", FAMILIES)
def test_special_tokens_are_refused_by_position(base_model, family):
    for invalid_edit in (
        format_edit(SPECIAL_TOKENS[family], like="dog"),
        format_edit("stmt", like=f"dog {SPECIAL_TOKENS[family]}"),
    ):
        with pytest.raises(InputError, match=r"edit 2 .* special token"):
            run_surgery(base_model(family), format_edit("fx", like="dog") + invalid_edit)


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".toml", format_edit("stmt", like="☃"), "edit 1 .* cannot read '☃'"),
        (".toml", format_edit("[unused1]", like="dog"), "edit 1 .* special token"),
        (".toml", format_edit("\u200b", like="dog"), "edit 1 .* removes all"),
        (".csv", "FX,money\nIT,team\nBANK,river\n", r"common words: IT \(entry 2\), BANK \(entry 3\)\."),
        (".csv", "fx,money\nit,team\nbank,river\n", r"common words: it \(entry 2\)\."),
        (".csv", "FX,money\nfx,film\n", "entry 2 .* entry 1 gives 'FX' another meaning"),
    ],
)
def test_harmful_edits_are_refused(base_model, suffix, text, message):
    with pytest.raises(InputError, match=message):
        run_surgery(base_model("bert"), text, suffix)


def test_a_cased_model_takes_a_term_in_capitals(base_model):
    directory, _ = run_surgery(base_model("roberta"), "BANK,river\n", ".csv")
    np.testing.assert_allclose(
        embed_texts(directory, "the BANK bank"), embed_texts(base_model("roberta"), "the river bank"), atol=1e-5
    )


def test_a_glossary_fits_only_its_new_rows_and_is_more_accurate_than_a_blend(tmp_path):
    source = tmp_path / "source"
    source.symlink_to(hub.download_model(DEFAULT_ENCODER))
    fitted, result = run_surgery(source, "term,meaning\ntqx,top up\ncqx,card\n", ".csv")
    blended, _ = run_surgery(source, format_edit("tqx", like="top up") + format_edit("cqx", like="card"))
    assert ["fit" in change for change in result.metrics["edits"]] == [True, False]
    before, after, blends = (
        read_embedding_matrix(read_model_config(directory, "model")) for directory in (source, fitted, blended)
    )
    np.testing.assert_array_equal(after[:-2], before)
    np.testing.assert_array_equal(after[-1], blends[-1])
    frames = ["why did my {} fail?", "can I {} by cheque", "the {} is still pending", "limits on automatic {}"]
    expected = SentenceTransformer(str(source)).encode([frame.format("top up") for frame in frames])
    texts = [frame.format("tqx") for frame in frames]
    fit, blend = (
        compute_cosines(SentenceTransformer(str(directory)).encode(texts), expected) for directory in (fitted, blended)
    )
    assert 1 - fit.mean() < (1 - blend.mean()) / 2


@pytest.mark.parametrize(("fit", "fitted"), [(None, 0), (True, 2)])
def test_a_long_glossary_is_fitted_only_on_request(base_model, monkeypatch, fit, fitted):
    monkeypatch.setattr(surgery_entrypoints, "MAX_FITTED_BY_DEFAULT", 1)
    _, result = run_surgery(base_model("roberta"), "fx,money market\ncc,bank card\n", ".csv", fit=fit)
    assert (result.metrics["surgery"]["fitted"], bool(result.notes)) == (fitted, not fit)


def test_a_replaced_term_is_fitted_in_both_its_rows_unless_it_is_in_its_own_meaning(base_model):
    directory, result = run_surgery(base_model("roberta"), "dog,money market\ncard,bank card\n", ".csv")
    assert ["fit" in change for change in result.metrics["edits"]] == [True, False]
    _, vocabulary, table = load_editable_model(directory)
    inside, at_start = table[vocabulary.get_word_rows("dog")]
    np.testing.assert_array_equal(inside, at_start)


def test_a_meaning_reads_earlier_terms_whole_and_later_ones_in_pieces(base_model):
    vocabulary = load_editable_model(base_model("bert"))[1]
    meanings = {"fx": "money", "nfx": "fx dog zz", "fx dog": "cat", "zz": "cat"}
    edits = [Edit("edit", word, build_equal_blend(meaning), meaning) for word, meaning in meanings.items()]
    plan = EditPlan(vocabulary, edits, reuse_slots=False)
    assert plan.after.format_tokens(plan.changes[1].meaning) == ["fx", "dog", "z", "##z"]


def test_a_static_model_embeds_a_term_just_like_its_meaning(base_model, tmp_path):
    table = modules.StaticEmbedding(transformers.AutoTokenizer.from_pretrained(base_model("bert")), embedding_dim=8)
    SentenceTransformer(modules=[table, modules.Normalize()]).save(str(tmp_path / "source"), create_model_card=False)
    directory, _ = run_surgery(tmp_path / "source", "fx,money market\nnfx,new fx\n", ".csv")
    expected = embed_texts(tmp_path / "source", "the money market sees a new money market")
    np.testing.assert_allclose(embed_texts(directory, "the FX sees a nfx"), expected, atol=1e-5)
    np.testing.assert_allclose(SentenceTransformer(str(directory)).encode(["the FX sees a nfx"]), expected, atol=1e-5)


def test_neighbors_are_all_ordinary_tokens_in_order(base_model):
    _, vocabulary, table = load_editable_model(base_model("bert"))
    request = NeighborsQuery(build_local_model(base_model("bert")), "Dog", 1000)
    neighbors = entrypoints.find_neighbors(request, CPU, SILENT)["neighbors"]
    cosines = compute_cosines(table, np.broadcast_to(get_vector(base_model("bert"), "dog"), table.shape))
    expected = [vocabulary.format_token(row) for row in np.argsort(-cosines).tolist()]
    assert [neighbor["token"] for neighbor in neighbors] == [
        token for token in expected[1:] if not token.startswith("[")
    ]
    with pytest.raises(InputError, match="no vector for '☃'"):
        entrypoints.find_neighbors(replace(request, word="☃"), CPU, SILENT)


def test_compare_returns_the_fields_of_each_kind_of_model(tiny_models):
    def compare(directory, *texts):
        return entrypoints.compare_texts(ComparisonQuery(build_local_model(directory), texts), CPU, SILENT)

    encoder = compare(tiny_models.encoder(), "dog", "cat")
    first, second = SentenceTransformer(str(tiny_models.encoder())).encode(["dog", "cat"])
    assert encoder["cosine"] == pytest.approx(first @ second, abs=1e-4)
    [expected] = compute_expected_relatedness(SentenceTransformer(str(tiny_models.encoder())), ["dog"], ["cat"])
    assert encoder["relatedness"] == pytest.approx(expected, abs=1e-4)
    assert compare(tiny_models.cross_encoder(), "my dog", "a cat").keys() == {"relatedness", "tokens", "truncated"}
    topics = compare(tiny_models.classifier(), "my dog", "MY DOG")
    assert topics["cosine"] == pytest.approx(1) and topics["topics"][0] in ("sport", "money", "nature")
    with pytest.raises(InputError, match="no tokens"):
        compare(tiny_models.encoder(), "dog", "")
