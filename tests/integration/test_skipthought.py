import gzip

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from gensim.models import FastText, KeyedVectors
from gensim.models.fasttext import save_facebook_model

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.engine import run_windows
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.tokenization.lexicon import END, UNKNOWN, Lexicon
from sentmill.jobs.inference.torch.recurrent import Gru, Packing, gather_rows
from sentmill.jobs.inference.torch.recurrent_engine import TorchThoughtEngine
from sentmill.jobs.kinds.skipthought import vector_files
from sentmill.jobs.kinds.skipthought.cooccurrence import compute_cooccurrence_vectors, smooth_by_stem
from sentmill.jobs.kinds.skipthought.corpus import CORPUS_FILES, Corpus, build_corpus, compute_noise_distribution
from sentmill.jobs.kinds.skipthought.expansion import expand_vocabulary
from sentmill.jobs.kinds.skipthought.network import Sentences
from sentmill.jobs.kinds.skipthought.objective import TripleObjective
from sentmill.jobs.kinds.skipthought.payloads import VectorsPlan
from sentmill.jobs.kinds.skipthought.spec import ExpansionSpec, SkipThoughtSpec
from sentmill.storage.errors import InputError
from tests.support.models import WORDS, generate_sentences
from tests.support.requests import build_step_request
from tests.support.skipthought import save_skip_thought

CPU = Device("cpu", 1)
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def compute_reference_states(gru, words, thought=None):
    """Apply the paper's equations 1 to 8 to one sentence. As in its authors' code, the reset gate follows U."""
    width = words.shape[1]
    w_r, w_z, w = gru.weight_ih_l0[:, :width].chunk(3)
    u_r, u_z, u = gru.weight_hh_l0.chunk(3)
    c_r, c_z, c = (0, 0, 0) if thought is None else (gru.weight_ih_l0[:, width:] @ thought).chunk(3)
    (b_r, b_z, b), (d_r, d_z, d) = gru.bias_ih_l0.chunk(3), gru.bias_hh_l0.chunk(3)
    h, states = words.new_zeros(gru.hidden_size), []
    for x in words:
        r = torch.sigmoid(w_r @ x + u_r @ h + c_r + b_r + d_r)
        z = 1 - torch.sigmoid(w_z @ x + u_z @ h + c_z + b_z + d_z)  # torch's gate is the retained fraction.
        h = (1 - z) * h + z * torch.tanh(w @ x + r * (u @ h + d) + c + b)
        states.append(h)
    return torch.stack(states)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method_name", ["compute_fused_states", "compute_stepwise_states"])
def test_a_decoder_follows_the_papers_equations(method_name, device):
    torch.manual_seed(0)
    lengths = np.array([2, 5, 1, 5, 3])
    gru, packing = Gru(4 + 3, 6).to(device).double(), Packing.from_lengths(lengths)
    words, thoughts = torch.randn(16, 4).to(device).double(), torch.randn(5, 3).to(device).double().requires_grad_()
    states = getattr(gru, method_name)(gather_rows(words, packing.get_indices()), packing, thoughts)
    expected = torch.cat(
        [compute_reference_states(gru, *pair) for pair in zip(words.split([*lengths]), thoughts, strict=True)]
    )
    torch.testing.assert_close(states, gather_rows(expected, packing.get_indices()))
    gradients = [
        torch.autograd.grad(tensor.square().sum(), [thoughts, *gru.parameters()]) for tensor in (states, expected)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("direction", "pooling"), [("uni", "last"), ("bi", "mean+max"), ("combined", "last")])
@torch.no_grad()
def test_training_and_both_engines_give_the_same_vectors(tmp_path, direction, pooling, device):
    directory, network = save_skip_thought(tmp_path / "model", direction=direction, pooling=pooling)
    model, inputs = Model(directory, tmp_path, CPU), [(text,) for text in [*generate_sentences(30), "Dog", "zebra dog"]]
    windows = model.tokenizer.build_windows(inputs, "cut")
    assert windows.to_lists()[-2:] == [[2 + WORDS.index("dog")], [UNKNOWN, 2 + WORDS.index("dog")]]
    pools = {"last": lambda states: states[-1], "mean+max": lambda states: torch.cat([states.mean(0), states.amax(0)])}
    readers = list(zip(network.encoder.readers, model.model_config.network.config["readers"], strict=True))
    expected = [
        torch.cat(
            [
                pools[pooling](
                    compute_reference_states(gru, network.embeddings[ids[:: -1 if reader["backwards"] else 1]])
                )
                for gru, reader in readers
            ]
        )
        for ids in windows.to_lists()
    ]
    packing = Packing.from_lengths(np.array([len(ids) for ids in windows.to_lists()]))
    in_training = torch.cat(network.encoder(network.embeddings[np.concatenate(windows.to_lists())], packing), 1)
    on_torch = run_windows(TorchThoughtEngine(model.model_config, Device(device, 1), "fp32"), windows)
    for thoughts in (in_training, on_torch, model.run(inputs, "fp32").values):
        np.testing.assert_allclose(thoughts, torch.stack(expected), atol=1e-5)


@pytest.mark.parametrize("pooling", ["last", "mean+max"])
def test_every_precision_reads_many_sentences_of_very_different_lengths(tmp_path, pooling):
    model = Model(save_skip_thought(tmp_path / "model", pooling=pooling)[0], tmp_path, Device("cpu", 2))
    inputs = [(text,) for text in (*generate_sentences(900), *generate_sentences(3, max_words=500))]
    expected = run_windows(
        TorchThoughtEngine(model.model_config, CPU, "fp32"), model.tokenizer.build_windows(inputs, "cut")
    )
    for precision in model.backend.precisions:
        largest_error = abs(model.run(inputs, precision).values - expected).max()
        assert largest_error < 1e-5 if precision == "fp32" else 1e-5 < largest_error < 0.02


def test_each_decoder_is_fed_its_own_sentence():
    inputs, targets = Sentences(
        np.array([5, 6, 7, 8, 9]), Packing.from_lengths(np.array([2, 3]))
    ).build_teacher_forcing_inputs()
    assert sorted(zip(inputs.tolist(), targets.tolist(), strict=True)) == [(END, 5), (END, 7), (5, 6), (7, 8), (8, 9)]
    np.testing.assert_allclose(compute_noise_distribution(np.array([16, 81])), [8 / 35, 27 / 35])


def create_corpus(lines, directory):
    (directory / "text").write_text("\n".join(lines))
    build_corpus(directory / "text", directory, 100, 1, lambda: None)
    return Corpus({name: directory / name for name in CORPUS_FILES})


def test_cooccurring_words_get_similar_initial_vectors(tmp_path):
    rng = np.random.default_rng(0)
    groups = [WORDS[:20], WORDS[20:]]
    corpus = create_corpus([" ".join(rng.choice(groups[line % 2], 30)) for line in range(400)], tmp_path)
    table, is_filled = compute_cooccurrence_vectors(corpus, 4, 0)
    assert is_filled.tolist() == [False, False, *[True] * len(WORDS)]
    vectors, is_in_first_group = table[[corpus.words.index(word) for word in WORDS]], np.isin(WORDS, groups[0])
    cosines, is_same_group = vectors @ vectors.T, is_in_first_group[:, None] == is_in_first_group
    assert cosines[is_same_group].min() > cosines[~is_same_group].max()


@pytest.mark.parametrize(
    ("language", "expected_pairs"), [("en", [("walk", "walking")]), ("de", [("haus", "häuser")]), ("zu", [])]
)
def test_only_forms_of_one_stem_get_similar_initial_vectors(tmp_path, language, expected_pairs):
    corpus = create_corpus(["walk walking haus häuser"] * 3, tmp_path)
    vectors = smooth_by_stem(np.eye(len(corpus.words), dtype=np.float32), corpus, language)
    similar_rows = np.argwhere(np.triu(vectors @ vectors.T, 1) > 0.5)
    assert [(corpus.words[first], corpus.words[second]) for first, second in similar_rows] == expected_pairs


def test_a_text_without_a_known_word_has_no_vector(tmp_path):
    model = Model(save_skip_thought(tmp_path / "model")[0], tmp_path, CPU)
    assert np.isnan(model.run([("qux",), ("Qux, zzz!",), (" ",), ("😡!",)], "fp32").values).all()
    assert np.isfinite(model.run([("qux dog",), ("?",)], "fp32").values).all()


@pytest.mark.parametrize("count", [3, 4, 102, 502])
def test_an_epoch_takes_every_triple_once(tmp_path, count):
    corpus, spec = create_corpus(generate_sentences(count), tmp_path), SkipThoughtSpec(name="m", width=4)
    objective = TripleObjective(Accelerator(cpu=True), torch.nn.Identity(), corpus, spec)
    get_batch = objective.create_epoch_sampler(32, np.random.default_rng(0))
    assert sorted(row for step in range(16) for row in get_batch(step)) == list(range(count - 2))
    short_objective = TripleObjective(
        Accelerator(cpu=True), objective.network, corpus, spec.model_copy(update={"epoch_triples": 20})
    )
    assert (
        len({*short_objective.create_epoch_sampler(32, np.random.default_rng(0))(0)})
        == short_objective.row_count
        == min(20, count - 2)
    )


def expand_encoder(tmp_path, directory, path, named_format="auto"):
    format = vector_files.detect_format(path, named_format)
    (tmp_path / "scratch").mkdir()
    spec, plan = ExpansionSpec(model="m", name="m", vectors=path), VectorsPlan(vectors_format=format)
    files = vector_files.list_vector_files(path, format)
    request = build_step_request(tmp_path / "scratch", spec, plan, {"model": directory}, files)
    metrics = expand_vocabulary(request, CPU, ProgressReporter(lambda _: None)).metrics
    return Lexicon(request.output_path), metrics


@pytest.fixture
def related_vectors(tmp_path):
    """An encoder, vectors of which its embeddings are a linear image, and that map."""
    directory, network = save_skip_thought(tmp_path / "model")
    rng = np.random.default_rng(0)
    mapping = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    shared = network.embeddings[2:].detach().numpy() @ mapping.T
    vectors = KeyedVectors(8)
    vectors.add_vectors(
        [*WORDS, "Dog", "Paris", "Bush", "bush", "naïve", "e-mail"], [*shared, *rng.normal(size=(6, 8))]
    )
    return directory, vectors, mapping


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("format", ["word2vec-binary", "word2vec-text", "glove", "gensim"])
def test_expansion_recovers_the_map_from_any_format(tmp_path, related_vectors, monkeypatch, format, suffix):
    monkeypatch.setattr(vector_files, "BLOCK_WORDS", 7)
    (directory, vectors, mapping), path = related_vectors, tmp_path / f"my.vectors{suffix}"
    if format == "gensim":
        vectors.save(str(path), separately=["vectors"])
        with pytest.raises(InputError, match="is a pickle"):
            vector_files.detect_format(path, "auto")
    else:
        vectors.save_word2vec_format(str(path), binary=format == "word2vec-binary", write_header=format != "glove")
        assert vector_files.detect_format(path, "auto") == format
    lexicon, result = expand_encoder(tmp_path, directory, path, format)
    assert list(lexicon.iterate_words())[2:] == [*WORDS, "Paris", "Bush", "bush", "naïve"]
    assert result["fit"]["held_out_r2"] == pytest.approx(1, abs=1e-3)
    assert result["coverage"]["words_after"] == result["coverage"]["words_before"] + 4
    np.testing.assert_array_equal(lexicon.vectors[: len(WORDS) + 2], Lexicon(directory).vectors)
    actual = lexicon.vectors[lexicon.look_up_rows(["Dog", "paris", "Bush", "bush", "NAÏVE"])]
    np.testing.assert_allclose(actual, vectors[["dog", "Paris", "Bush", "bush", "naïve"]] @ mapping, atol=1e-4)
    assert lexicon.look_up_rows(["zebra"]) == [UNKNOWN]


def test_expansion_reads_fasttext(tmp_path, related_vectors):
    texts = [text.split() for text in [*generate_sentences(100), "zebra"]]
    save_facebook_model(FastText(texts, vector_size=6, min_count=1, bucket=50, workers=1), str(tmp_path / "v.bin"))
    assert list(expand_encoder(tmp_path, related_vectors[0], tmp_path / "v.bin")[0].iterate_words())[-1] == "zebra"


def test_text_vectors_as_windows_and_glove_write_them(tmp_path, related_vectors):
    directory, vectors, _ = related_vectors
    vectors.save_word2vec_format(str(tmp_path / "v.txt"), write_header=False)
    irregular_lines = "".join(
        f"{word} {'0.5 ' * 7}{last}\n" for word, last in ((". . .", 1), ("", 1), ("broken", "nan"))
    )
    text = (tmp_path / "v.txt").read_text(encoding="utf-8") + irregular_lines + "\n"
    (tmp_path / "v.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    lexicon, result = expand_encoder(tmp_path, directory, tmp_path / "v.txt")
    assert (result["fit"]["shared_words"], list(lexicon.iterate_words())[-1]) == (len(WORDS), "naïve")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-10], "ends in the middle of a vector"),
        (lambda data: data.replace(b"46 8", b"99 8", 1), "ends after 46 of its 99 words"),
        (lambda data: b"word,meaning\na,b\n", "holds no word2vec"),
        (lambda data: b"dog 1 2 3\ncat 4 5 6\n", "share 2 words.*needs 20"),
    ],
)
def test_unusable_vectors_are_explained(tmp_path, related_vectors, corrupt, message):
    related_vectors[1].save_word2vec_format(str(tmp_path / "v.bin"), binary=True)
    (tmp_path / "v.gz").write_bytes(gzip.compress(corrupt((tmp_path / "v.bin").read_bytes())))
    with pytest.raises(InputError, match=message):
        expand_encoder(tmp_path, related_vectors[0], tmp_path / "v.gz")
