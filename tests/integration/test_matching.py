"""`match` as a whole job, with real child processes and workers."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

import sentmill as api
from sentmill.jobs.corpus.spec import VectorSpec
from sentmill.jobs.kinds.embedding.spec import EmbeddingSpec
from sentmill.jobs.matching.workflow import MatchWorkflow
from sentmill.jobs.scoring.reuse.parameters import describe_parameters
from sentmill.storage.ledger.schema import Job
from sentmill.storage.payloads import Sources
from sentmill.workers.client import warm_runner
from tests.support.commands import Sentmill
from tests.support.models import generate_sentences, save_encoder

PRODUCTS = ["Sony Turntable PSLX300", "Sony Turntable PSLX350H", "", "Bose Speaker AM53BK", "Sony Turntable PSLX350H"]
OPTIONS = {"model": "encoder", "progress": False}


@pytest.fixture(scope="module")
def command(tmp_path_factory, shared_cache, tiny_models, fork_servers):
    """One home directory for the module, so that its tests share the warm child."""
    command = Sentmill(tmp_path_factory.mktemp("match"), shared_cache)
    with command.configure_current_process():
        api.add_model(tiny_models.encoder(), name="encoder")
        yield command
    warm_runner.slots_pool.close_idle_slots()


def test_output_has_a_row_for_each_match_and_keeps_queries_without_one(command):
    command.write("q.csv", [("rank", "name"), ("a", "sony turntable ps-lx350h"), ("b", ""), ("c", "日本語の文章")])
    command.write("c.csv", [("score", "name"), *enumerate(PRODUCTS)])
    options = {"text": "name", "top_k": 3, "min_score": 0.3, "max_errors": 0.5, "shard_rows": 2}
    job = api.match_texts("q.csv", "c.csv", output="out.csv", **options, **OPTIONS)
    rows = command.read("out.csv")
    added_names = ["sentmill_rank", "match_score", "match_row", "sentmill_match_score", "match_name"]
    assert list(rows[0]) == ["rank", "name", *added_names, "truncated", "error"]
    assert [(row["rank"], row["sentmill_rank"], row["match_row"], row["match_name"], row["error"]) for row in rows] == [
        ("a", "1", "2", PRODUCTS[1], ""),
        ("a", "2", "5", PRODUCTS[4], ""),
        ("a", "3", "1", PRODUCTS[0], ""),
        ("b", "", "", "", "empty text in name"),
        ("c", "", "", "", ""),
    ]
    assert [job.metrics["corpus"][name] for name in ("rows", "distinct_texts", "rejected")] == [5, 3, 1]
    command.run_in_process("jobs", "report", job.id, "-o", "report.html")
    page = (command.directory / "report.html").read_text()
    assert "Rejected corpus rows" in page and "sony turntable ps-lx350h" in page


def test_dense_scores_order_rows_as_sentence_transformers_does_with_prompts(command, tmp_path):
    directory = save_encoder(tmp_path / "prompts", prompts={"query": "money: ", "document": "rain rain: "})
    queries, corpus = generate_sentences(5, seed=1), generate_sentences(30, seed=2)
    matches = api.match_texts(queries, corpus, model=directory, method="dense", top_k=4)
    model = SentenceTransformer(str(directory))
    cosines = model.similarity(model.encode_query(queries), model.encode_document(corpus)).numpy()
    assert [row["match_row"] - 1 for row in matches] == np.argsort(-cosines)[:, :4].ravel().tolist()


def test_reranking_gives_the_relevance_model_s_best_candidates(command, tiny_models):
    queries, corpus, model = generate_sentences(3, seed=1), generate_sentences(12, seed=2), tiny_models.cross_encoder()
    matches = api.match_texts(queries, corpus, rerank_model=model, top_k=2, **OPTIONS)
    expected = CrossEncoder(str(model)).predict([(query, text) for query in queries for text in corpus]).reshape(3, 12)
    assert [row["match_text"] for row in matches] == [corpus[i] for i in np.argsort(-expected)[:, :2].ravel()]
    assert [row["match_score"] for row in matches] == pytest.approx(-np.sort(-expected)[:, :2].ravel(), abs=1e-5)


@pytest.mark.parametrize("create_table", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_a_table_in_gives_the_same_kind_of_table_out(command, create_table):
    queries = create_table({"id": [7, 8], "text": ["zzz", "red wine glass"]})
    corpus = create_table({"sku": [2**60 + 1, 2, 3], "title": ["red wine glass", "green tea", "wine rack"]})
    result = api.match_texts(queries, corpus, method="lexical", **OPTIONS)
    assert type(result) is type(queries)
    columns = (pa.Table.from_pandas(result) if create_table is pd.DataFrame else pa.table(result)).to_pydict()
    assert (columns["id"], columns["match_sku"]) == ([7, 8, 8], [None, 2**60 + 1, 3])
    assert columns["match_score"][1] == 1


def test_a_corpus_directory_may_differ_in_its_columns_and_types(command):
    (directory := command.directory / "parts").mkdir()
    pq.write_table(pa.table({"id": [1], "title": ["blue"], "body": ["train"]}), directory / "a.parquet")
    (directory / "b.jsonl").write_text(json.dumps({"id": "x", "title": "red", "body": "train", "tag": "new"}))
    matches = api.match_texts(["red train"], directory, corpus_text="title+body", **OPTIONS)
    assert [(row["match_id"], row["match_tag"], row["match_source"]) for row in matches] == [
        ("x", "new", "b.jsonl"),
        ("1", None, "a.parquet"),
    ]


def test_vectors_and_index_are_reused_only_while_they_are_valid(command):
    corpus, store = generate_sentences(8, seed=3), command.home / "store"
    command.write("reuse-q.csv", [("text",), *zip(generate_sentences(3, seed=4))])

    def run_match(**options):
        command.write("reuse-c.csv", [("text",), *zip(corpus)])
        job = api.match_texts(
            "reuse-q.csv", "reuse-c.csv", output="reuse.csv", overwrite=True, shard_rows=4, **OPTIONS | options
        )
        return job, (job.metrics["corpus"]["reused_rows"], job.metrics["corpus"]["reused_index"])

    (first, reused), expected = run_match(), command.read("reuse.csv")
    assert reused == (0, False)
    second, reused = run_match()
    assert reused == (8, True) and command.read("reuse.csv") == expected
    api.remove_job(first.id)
    command.run_in_process("jobs", "fetch", second.id, "-o", "fetched.csv")
    assert command.read("fetched.csv") == expected
    for path in [*store.glob(f"jobs/{second.id}/results/corpus-*"), *store.glob(f"jobs/{second.id}/results/index-*")]:
        path.write_bytes(b"damaged")
    assert run_match()[1] == (0, False) and command.read("reuse.csv") == expected
    corpus[6] = "a changed row"
    assert run_match()[1] == (4, False)
    assert run_match(long="chunks")[1] == (0, False)


@pytest.mark.parametrize("damaged_step", ["corpus", "shard", "index", "search"])
def test_a_damaged_result_is_computed_again(command, monkeypatch, damaged_step):
    run_step, damaged_paths = MatchWorkflow.run_step, []

    def damage_and_run(self, context):
        if context.step.name == ("merge" if damaged_step == "search" else "search") and not damaged_paths:
            steps = context.workspace.ledger.steps.list_for_job(context.job.id)
            [step] = [step for step in steps if step.name == damaged_step]
            damaged_paths.append(command.home / "store" / step.output.result.key)
            damaged_paths[0].write_bytes(b"damaged")
        return run_step(self, context)

    monkeypatch.setattr(MatchWorkflow, "run_step", damage_and_run)
    matches = api.match_texts(["red wine"], ["green tea", "red wine"], top_k=1, reuse=True, **OPTIONS)
    assert damaged_paths and [row["match_row"] for row in matches] == [2]


def test_unit_vectors_and_the_vectors_of_embed_are_not_reused_for_each_other():
    job = Job(sources=Sources({}, {}))
    assert describe_parameters(job, VectorSpec(), None) != describe_parameters(job, EmbeddingSpec(), None)


@pytest.mark.parametrize("method", ["hybrid", "lexical"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_an_equal_text_is_the_first_match(command, method, top_k):
    texts = ["C", "C#", "C++", "John Smith", "Smith John", "Smith, John", "???"]
    matches = api.match_texts(texts, texts, method=method, top_k=top_k, **OPTIONS)
    assert [(row["match_text"], row["match_score"]) for row in matches if row["rank"] == 1] == [(t, 1) for t in texts]
    assert len({(row["text"], row["match_text"]) for row in matches}) == len(matches)


def test_no_queries_give_only_the_header(command):
    command.write("none.csv", [("text",)])
    api.match_texts("none.csv", ["a train"], output="none-out.csv", **OPTIONS)
    header = "text,rank,match_score,match_row,match_text,truncated,error\n"
    assert (command.directory / "none-out.csv").read_text() == header


@pytest.mark.parametrize(
    ("corpus", "options", "message"),
    [
        ("text\n", (), "has no rows"),
        ("", (), "has no rows"),
        ("id,text\n1,\n2,\n", ("--corpus-text", "text"), "2 of the corpus's 2 rows were rejected"),
        ("id,text\n1,a train\n2,\n", ("--corpus-text", "text"), "more than --max-errors allows"),
        ("text\na train\n", ("--corpus-text", "body"), "'body'"),
        ("text\na train\n", ("--rerank-model", "encoder"), "cross-encoder"),
        ("text\na train\n", ("--top-k", "0"), "--top-k cannot be"),
        ("text\na train\n", ("-o", "bad.csv", "--overwrite"), "would replace"),
    ],
)
def test_bad_input_is_refused_at_submission(command, corpus, options, message):
    command.write("good.csv", [("text",), ("the dog runs",)])
    (command.directory / "bad.csv").write_text(corpus)
    arguments = "match", "good.csv", "bad.csv", "--model", "encoder", "-o", "refused.csv", *options
    assert message in command.run_in_process(*arguments, status=2)
    assert (command.directory / "bad.csv").read_text() == corpus


def test_a_worker_needs_no_input_file(sentmill, tiny_models, redis):
    texts = list(dict.fromkeys(generate_sentences(9, seed=5)))
    sentmill.write("texts.csv", [("text",), *zip(texts)])
    arguments = "texts.csv", "texts.csv", "--model", tiny_models.encoder(), "--top-k", 1, "--shard-rows", 4
    job_id = sentmill("match", *arguments, "-o", "out.csv", "--detach").stdout.strip()
    (sentmill.directory / "texts.csv").unlink()
    sentmill.start_worker()
    sentmill("jobs", "watch", job_id)
    assert [(row["match_text"], float(row["match_score"])) for row in sentmill.read("out.csv")] == [
        (text, pytest.approx(1, abs=0.01)) for text in texts
    ]
