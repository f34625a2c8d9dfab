"""`--reuse`, with real jobs and child processes."""

import json
import shutil
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sentmill as api
from sentmill.jobs.scoring import staging
from sentmill.jobs.scoring.reuse import hashes, source_jobs
from sentmill.jobs.scoring.reuse import steps as reuse_steps
from sentmill.workers.client import warm_runner
from tests.support.commands import Sentmill
from tests.support.models import generate_sentences, save_encoder

TEXTS = [f"{text} {index}" for index, text in enumerate(generate_sentences(30))]
LONG_TEXT = "the dog runs " * 40
FILE_NUMBERS = count()


@pytest.fixture(scope="module")
def command(tmp_path_factory, shared_cache, fork_servers):
    """One home directory for the module, so that its tests share the warm child."""
    command = Sentmill(tmp_path_factory.mktemp("reuse"), shared_cache)
    with command.configure_current_process():
        yield command
    warm_runner.slots_pool.close_idle_slots()


@pytest.fixture(autouse=True)
def remove_jobs(command):
    yield
    for job in api.list_jobs(limit=0):
        api.remove_job(job)
    assert not list((command.home / "store/jobs").glob("*"))


@pytest.fixture
def run(tiny_models):
    def run_job(columns, function=api.embed_texts, **options):
        """Return the job's report and output. `columns` is a list of texts, a dict of columns or a file."""
        path, output = columns, f"out-{next(FILE_NUMBERS)}.parquet"
        if not isinstance(columns, str):
            path = f"in-{next(FILE_NUMBERS)}.parquet"
            pq.write_table(pa.table(columns if isinstance(columns, dict) else {"text": columns}), path)
        defaults = {"model": tiny_models.encoder(), "shard_rows": 8, "max_errors": 1, "progress": False}
        job = function(path, output=output, **defaults | options)
        return job.to_dict(), pq.read_table(output)

    return run_job


def count_reused(result):
    return result[0]["rows"]["reused"]


def assert_same_output(actual, expected):
    assert actual.schema == expected.schema
    for name in expected.column_names:
        if name in ("embedding", "topic_scores", "topic_score", "relatedness", "relevance"):
            for value, expected_value in zip(actual[name].to_pylist(), expected[name].to_pylist(), strict=True):
                assert value == pytest.approx(expected_value, abs=1e-4)
        else:
            assert actual[name].equals(expected[name]), name


def list_results(command, report):
    return sorted((command.home / "store/jobs" / report["id"] / "results").iterdir())


def test_only_new_texts_are_computed_whatever_their_file_position_and_columns(run, monkeypatch):
    monkeypatch.setattr(staging, "_MAX_REUSE_SHARDS", 2)
    first_report, first = run([*TEXTS[:20], LONG_TEXT, "", "สวัสดี"])
    assert "reused" not in first_report["rows"]
    texts = [*TEXTS[::-1], None, "สวัสดี", LONG_TEXT, TEXTS[0], TEXTS[1].upper(), f"{TEXTS[2]} "]
    columns = {"embedding": range(len(texts)), "body": texts}
    report, output = run(columns, reuse=True, shard_rows=7, text="body")
    assert report["rows"] == {"read": 36, "scored": 34, "rejected": 2, "truncated": 1, "reused": 22}
    vectors = output["sentmill_embedding"]
    assert vectors[10:30].to_pylist() == first["embedding"][:20].to_pylist()[::-1]
    names = {"embedding": "number", "sentmill_embedding": "embedding"}
    assert_same_output(output.rename_columns(names), run(columns, text="body")[1].rename_columns(names))
    assert count_reused(run(texts, reuse=True)) == 34


@pytest.mark.parametrize(
    ("function", "model", "options"),
    [
        (api.score_relatedness, "encoder", {"text": ["a", "b"]}),
        (api.score_relevance, "cross_encoder", {"text": ["a", "b"], "explain": True}),
        (api.score_topics, "encoder", {"text": "a+b", "topics": "dog,rain", "top_k": 2}),
        (api.score_topics, "classifier", {"text": "a+b", "min_score": 0.34}),
    ],
)
def test_every_score_command_reuses(run, tiny_models, function, model, options):
    options = options | {"model": getattr(tiny_models, model)()}
    run({"a": ["the dog", "rain", "the cat"], "b": ["runs", "snow", "runs"]}, function, **options)
    columns = {"b": ["snow", "dog runs", "the dog", "runs", "snow"], "a": ["rain", "a", "runs", "the dog", "the cat"]}
    report, output = run(columns, function, reuse=True, **options)
    assert report["rows"]["reused"] == 2
    assert_same_output(output, run(columns, function, **options)[1])


def test_a_nested_text_is_matched_by_its_content(run, command):
    rows = [{"comment": {"body": text, "title": TEXTS[-1]}} for text in TEXTS[:3]]
    (command.directory / "nested.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("nested.jsonl", text="comment.body")
    assert count_reused(run([TEXTS[-1], *TEXTS[:2]], reuse=True)) == 2


def test_a_changed_parameter_or_command_is_computed(run):
    options = {"function": api.score_topics, "topics": "dog,rain", "reuse": True}
    assert count_reused(run(TEXTS[:3], **options)) == 0
    for change in ({"precision": "fp32"}, {"draft": False}, {"long": "cut"}, {"top_k": 1}, {"topics": "dog,snow"}):
        assert count_reused(run(TEXTS[:3], **options | change)) == 0, change
    assert count_reused(run(TEXTS[:3], reuse=True)) == 0
    assert count_reused(run(TEXTS[:3], **options, shard_rows=1, max_errors=0.5, raw_cells=True)) == 3


def test_a_topics_file_counts_by_its_content(run, command):
    def count_with_topics(name, text):
        command.write(name, [("topic", "text"), ("pets", text), ("weather", "rain")])
        return count_reused(run(TEXTS[:3], api.score_topics, topics=name, reuse=True))

    assert [count_with_topics(*file) for file in (("a.csv", "dog"), ("a.csv", "cat"), ("b.csv", "dog"))] == [0, 0, 3]


def test_a_model_counts_by_its_content(run, tiny_models, tmp_path):
    directory = shutil.copytree(tiny_models.encoder(), tmp_path / "model")
    run(TEXTS[:3], model=directory)
    api.add_model(directory, name="nightly")
    assert count_reused(run(TEXTS[:3], model="nightly", reuse=True)) == 3
    shutil.rmtree(directory)
    assert count_reused(run(TEXTS[:2], model=save_encoder(directory, pooling="cls"), reuse=True)) == 0
    api.add_model(directory, name="nightly")
    assert count_reused(run(TEXTS[:3], model="nightly", reuse=True)) == 2


def test_removing_a_job_removes_only_its_own_results(run):
    first_report, _ = run(TEXTS[:10])
    second_report, second = run(TEXTS[5:15], reuse=True)
    api.remove_job(first_report["id"])
    api.fetch_results(second_report["id"], output="fetched.parquet")
    assert pq.read_table("fetched.parquet").equals(second)
    assert count_reused(run(TEXTS, reuse=True)) == 10


def test_a_source_job_may_be_removed_while_it_is_read(run, monkeypatch):
    first_report, expected = run(TEXTS[:24])

    def remove_after_first_shard(context):
        shards = source_jobs.iterate_source_shards(context)
        yield next(shards)
        api.remove_job(first_report["id"])
        yield from shards

    monkeypatch.setattr(reuse_steps, "iterate_source_shards", remove_after_first_shard)
    report, output = run(TEXTS[:24], reuse=True)
    assert report["rows"]["reused"] == 8
    assert_same_output(output, expected)


def test_damaged_results_and_indexes_are_not_used(run, command):
    def damage(path):
        path.write_bytes(path.read_bytes()[::-1])

    older_report, _ = run(TEXTS[:4])
    first_report, expected = run(TEXTS[:24])
    api.remove_job(run(TEXTS, reuse=True)[0]["id"])
    [index] = (command.home / "store/jobs" / first_report["id"] / "index").iterdir()
    damage(list_results(command, first_report)[0])
    for is_index_damaged in (False, True):
        if is_index_damaged:
            damage(index)
            list_results(command, older_report)[0].unlink()
        report, output = run(TEXTS[:24], reuse=True)
        assert report["rows"]["reused"] == (16 if is_index_damaged else 20)
        assert_same_output(output, expected)
        api.remove_job(report["id"])


def test_an_indexed_job_is_read_only_where_it_matches(run, monkeypatch):
    run(TEXTS[:24])
    api.remove_job(run(TEXTS[24:], reuse=True)[0]["id"])
    read_results, keys = source_jobs._SourceJob._read_results, []
    monkeypatch.setattr(
        source_jobs._SourceJob,
        "_read_results",
        lambda job, result: keys.append(result.key) or read_results(job, result),
    )
    assert count_reused(run([TEXTS[9], TEXTS[29]], reuse=True)) == 1
    assert len(keys) == 1


def test_a_hash_collision_is_computed(run, monkeypatch):
    monkeypatch.setattr(hashes, "xxh3_64_intdigest", lambda text, seed: 0)
    _, expected = run(TEXTS[:5])
    report, output = run(TEXTS[:5], reuse=True)
    assert report["rows"]["reused"] == 1
    assert_same_output(output, expected)


@pytest.mark.parametrize(("digest_name", "expected_count"), [("xxh3_128", 3), ("sha256", 0)])
def test_a_job_without_recorded_parameters_is_reused_unless_the_first_release_staged_it(
    run, command, digest_name, expected_count
):
    jobs, job_id = command.open_workspace().ledger.jobs, run(TEXTS[:3])[0]["id"]
    plan = jobs.get(job_id).plan_json
    del plan["result_parameters"], plan["text_fields"]
    plan["files"]["sample"][digest_name] = plan["files"]["sample"].pop("xxh3_128")
    jobs.update(job_id, plan_json=plan)
    assert count_reused(run(TEXTS[:3], reuse=True, long="chunks")) == 0
    assert count_reused(run(TEXTS[:3], reuse=True)) == expected_count


def test_the_precision_is_checked_on_the_new_rows_only(run):
    texts = [f"{text} {index}" for index, text in enumerate(generate_sentences(40))]
    run(texts[:33], precision="int8")
    report, _ = run(texts, precision="int8", reuse=True)
    [check] = report["metrics"]["checks"].values()
    assert [agreement["rows"] for agreement in check["agreement"].values()] == [7]


def test_an_input_without_valid_rows(run):
    run(TEXTS[:3])
    for texts in (pa.array([], pa.string()), ["", None]):
        assert count_reused(run({"text": texts}, reuse=True, text="text")) == 0


def test_pending_rows_match_like_a_dictionary():
    rng = np.random.default_rng(0)
    values = np.append(rng.integers(0, 2**64, 500, np.uint64) | np.uint64(1), np.uint64(0))
    pending = hashes.PendingRows(row_hashes := rng.choice(values, 2000))
    expected_rows = set(np.flatnonzero(row_hashes).tolist())
    for _ in range(30):
        source = rng.choice(values, 60)
        rows, source_rows = pending.find_matches(source)
        assert rows.tolist() == sorted(row for row in expected_rows if row_hashes[row] in source)
        np.testing.assert_array_equal(source[source_rows], row_hashes[rows])
        pending.remove(rows)
        expected_rows -= set(rows.tolist())
        assert pending.count == len(expected_rows)


def test_a_worker_reuses_another_jobs_results(sentmill, redis, tiny_models):
    sentmill.start_worker()
    sentmill.write("first.csv", [("text",), *zip(TEXTS[:5])])
    sentmill.write("second.csv", [("text",), *zip(TEXTS[:8])])
    options = ("--model", tiny_models.encoder(), "--reuse")
    assert sentmill.run_json("embed", "first.csv", "-o", "first.npy", *options)["rows"]["reused"] == 0
    assert (
        "8 scored, 0 rejected, 0 truncated, 5 reused" in sentmill("embed", "second.csv", "-o", "b.npy", *options).stderr
    )
    np.testing.assert_array_equal(np.load(sentmill.directory / "b.npy")[:5], np.load(sentmill.directory / "first.npy"))
