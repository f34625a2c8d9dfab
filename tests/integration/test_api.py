"""The Python API, with real jobs and child processes."""

import pickle
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pytest

import sentmill as api
from sentmill import table_files
from sentmill.workers.client import warm_runner
from tests.support.commands import Sentmill, has_exited, list_child_processes
from tests.support.labeled import generate_pair_rows, generate_topic_rows
from tests.support.services import wait_until

TEXTS = ["the dog runs", "rain and snow", "a train"]
# One row to a shard, so that a job of these texts lasts long enough to be stopped.
MANY_TEXTS = [f"the dog {index}" for index in range(20)]


@pytest.fixture(scope="module", autouse=True)
def command(tmp_path_factory, shared_cache, tiny_models, fork_servers):
    """One home directory for the module, so that its tests share the warm child."""
    command = Sentmill(tmp_path_factory.mktemp("api"), shared_cache)
    with command.configure_current_process():
        api.add_model(tiny_models.encoder(), name="encoder")
        yield command
    warm_runner.slots_pool.close_idle_slots()


@pytest.fixture
def assert_no_rows_remain(command):
    def list_stored_items():
        paths = [path for name in ("store/jobs", "tables") for path in (command.home / name).rglob("*")]
        return {*paths, *api.list_jobs(limit=0)}

    before = list_stored_items()
    yield
    assert list_stored_items() == before


def find_children(command):
    children = []
    for child in list_child_processes(psutil.Process(), recursive=False):
        with suppress(psutil.NoSuchProcess):
            if not has_exited(child) and str(command.home) in child.cwd():
                children.append(child)
    return children


def run_when_job_is_running(command, action):
    def run():
        action(wait_until(lambda: command.open_workspace().ledger.jobs.list_newest(states=["running"]))[0].id)

    threading.Thread(target=run).start()


@pytest.mark.usefixtures("assert_no_rows_remain")
def test_each_kind_of_table_gets_the_reference_vectors_from_one_child(command, tiny_models):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(str(tiny_models.encoder())).encode(TEXTS)
    frame = pd.DataFrame({"error": [object(), 2, "x"], "body": pd.Categorical(TEXTS)}, index=[5, 5, 1])
    result = api.embed_texts(frame, text="body", model="encoder", precision="fp32")
    children = find_children(command)
    pd.testing.assert_frame_equal(result[["error", "body"]], frame)
    assert result["sentmill_error"].dtype == pd.Series(["text"]).dtype
    assert list(result.columns[2:]) == ["embedding", "truncated", "sentmill_error"]
    vectors = [
        np.stack(result["embedding"]),
        [row["embedding"] for row in api.embed_texts(TEXTS, model="encoder", precision="fp32")],
        api.embed_texts(pl.DataFrame({"body": TEXTS}), model=tiny_models.encoder(), precision="fp32")[
            "embedding"
        ].to_list(),
        api.embed_texts(pa.table({"body": TEXTS}), model="encoder", precision="fp32")["embedding"].to_pylist(),
    ]
    np.testing.assert_allclose(vectors, [expected] * 4, atol=1e-4)
    assert len(children) == 1
    assert find_children(command) == children


@pytest.mark.usefixtures("assert_no_rows_remain")
def test_pairs_and_topics(tiny_models):
    pairs = [(TEXTS[0], TEXTS[0]), (TEXTS[0], TEXTS[1])]
    same, different = api.score_relatedness(pairs, model="encoder")
    assert same["relatedness"] == pytest.approx(5, abs=0.01)
    assert different["relatedness"] < same["relatedness"]
    relevance = api.score_relevance(pd.DataFrame(pairs), text=[0, 1], model=tiny_models.cross_encoder(), threshold=0)
    assert relevance["relevant"].tolist() == [True, True]
    topics = {"pets, wild": TEXTS[0], "weather": [TEXTS[1], "snow"], "travel": [TEXTS[2]]}
    assert [row["topic"] for row in api.score_topics(TEXTS, topics=topics, model="encoder")] == list(topics)
    assert api.score_topics({"text": TEXTS}, topics=TEXTS, model="encoder", top_k=1)["topics"] == [[t] for t in TEXTS]


@pytest.mark.usefixtures("assert_no_rows_remain")
def test_empty_tables():
    assert api.score_relatedness([], model="encoder") == []
    for frame in (pd.DataFrame(), pd.DataFrame({"id": [1], "body": ["a dog"]}).iloc[:0]):
        result = api.embed_texts(frame, model="encoder")
        assert (len(result), list(result.columns)) == (0, [*frame.columns, "embedding", "truncated", "error"])


@pytest.mark.usefixtures("assert_no_rows_remain")
def test_rejected_rows():
    texts = pd.Series(["a dog", None, " "])
    with pytest.raises(api.RejectedRowsError, match="2 of 3 rows") as caught:
        api.embed_texts(texts, model="encoder")
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.job_id == caught.value.job_id
    for result in (error.result, api.embed_texts(texts, model="encoder", max_errors="70%")):
        assert result["error"].notna().tolist() == result["embedding"].isna().tolist() == [False, True, True]


@pytest.mark.usefixtures("assert_no_rows_remain")
@pytest.mark.parametrize(
    ("data", "options", "error_type", "message"),
    [
        ({"body": TEXTS}, {"text": "bdy"}, api.InputError, "^`data` has no column 'bdy'. Choose from 1 'body'"),
        ([{}, {}], {}, api.InputError, "2 rows but no columns"),
        ("the dog runs", {}, api.InputError, "needs `output`"),
        (TEXTS, {"detach": True}, api.InputError, "cannot return a table"),
        (TEXTS, {"precision": "fp8"}, api.InputError, "precision cannot be 'fp8'"),
        (TEXTS, {"pool": "tpu"}, api.InputError, "`pool` cannot be 'tpu'"),
        (TEXTS, {"timeout": -1}, api.InputError, "`timeout` cannot be -1"),
        (TEXTS, {"top_k": 1}, TypeError, "unexpected keyword argument 'top_k'"),
    ],
)
def test_bad_arguments_are_refused(data, options, error_type, message):
    with pytest.raises(error_type, match=message):
        api.embed_texts(data, model="encoder", **options)


def test_job_functions_on_files(command):
    for name in ("a.csv", "b.csv"):
        command.write(name, [["text"], *([text] for text in TEXTS)])
    job = api.embed_texts(["a.csv", "b.csv"], output="vectors.npy", model="encoder")
    assert (job.state, job.rows["scored"], job.outputs) == ("done", 6, [str(command.directory / "vectors.npy")])
    assert api.embed_texts(command.directory.glob("?.csv"), output="globbed.npy", model="encoder").rows["scored"] == 6
    api.remove_job(*api.list_jobs(limit=1))
    assert api.list_jobs(limit=1) == [job] == [pickle.loads(pickle.dumps(job)).wait()]
    assert api.list_jobs(limit=1)[0].metrics == job.metrics == api.get_job(job.id).to_dict()["metrics"]
    assert {step["state"] for step in api.list_job_steps(job)} == {"done"}
    assert api.get_job_logs(job)[-1]["message"] == "Job done."
    assert job.id in api.write_job_report(job).read_text()
    fetched = pd.read_parquet(api.fetch_results(job, output="vectors.parquet").path)
    np.testing.assert_array_equal(np.stack(fetched["embedding"]), np.load("vectors.npy"))
    api.remove_job(job)
    with pytest.raises(api.UnknownJobError):
        api.get_job(job.id)


def test_a_detached_job_needs_no_temporary_file_and_a_key_joins_it(command):
    options = {"output": "detached.jsonl", "model": "encoder", "key": "nightly"}
    job = api.embed_texts({"id": [1, 2, 3], "text": TEXTS}, detach=True, **options)
    assert not any((command.home / "tables").iterdir())
    assert job.wait().state == "done"
    assert [row["id"] for row in command.read_lines("detached.jsonl")] == [1, 2, 3]
    assert api.embed_texts({"id": [1, 2, 3], "text": TEXTS}, **options) == job
    with pytest.raises(api.InputError, match="belongs to job"):
        api.embed_texts({"id": [1, 2, 4], "text": TEXTS}, **options)


def test_training_and_evaluation_on_tables(command):
    header, *rows = generate_topic_rows(90)
    frame = pd.DataFrame(rows, columns=header).astype({"label": "category"})
    job = api.train_topics(
        frame[:60], name="routing", model="encoder", frozen=True, valid=frame[60:], skip_baseline_check=True
    )
    assert (job.state, job.outputs) == ("done", ["routing:1"])
    test_rows = generate_topic_rows(30, seed=1)[1:]
    predictions = api.score_topics([text for text, _ in test_rows], model="routing")
    accuracy = np.mean([row["topic"] == label for row, (_, label) in zip(predictions, test_rows, strict=True)])
    assert api.evaluate_model("routing", test_rows).metrics["accuracy"] == pytest.approx(accuracy, abs=1e-3)
    assert not any((command.home / "tables").iterdir())
    assert api.get_model("routing") == api.list_models()[0]
    assert any(api.export_model("routing", "exported").iterdir())
    assert api.remove_model("routing") == "routing:1"


def test_every_other_kind_stages_in_memory_data(tiny_models):
    """With `timeout=0` a job stops while staging or right after it, so no model is trained."""
    sentences = [text for text, _ in generate_topic_rows(300)[1:]]
    rated_pairs = [
        (first, second, index % 5 + 1) for index, (first, second, _) in enumerate(generate_pair_rows(60)[1:])
    ]
    calls = [
        (api.train_relevance, generate_pair_rows(60)[1:], {"model": tiny_models.base(), "positive": "Match"}),
        (api.train_relatedness, rated_pairs, {"model": "encoder", "scale": (1, 5)}),
        (api.train_skipthought, sentences, {"lines": "sentences"}),
        (api.distill_model, tiny_models.classifier(), {"texts": pl.Series(sentences), "base": tiny_models.base()}),
    ]
    for function, data, options in calls:
        with pytest.raises(api.JobTimeoutError) as caught:
            function(data, name="stopped", timeout=0, **options)
        assert api.get_job(caught.value.job_id).state == "interrupted"
        api.remove_job(caught.value.job_id)


def test_surgery_and_inspection():
    assert api.apply_surgery("encoder", name="edited", edits={"zorblat": "dog"}).outputs == ["edited:1"]
    assert api.find_neighbors("edited", "zorblat", top_k=1)["neighbors"][0]["token"] == "dog"
    words = api.suggest_edits("encoder", ["the dogs zorblat zorblat"])["words"]
    assert (words[0]["word"], words[0]["count"]) == ("zorblat", 2)


@pytest.mark.usefixtures("assert_no_rows_remain")
def test_an_interrupted_call_continues_under_its_key(command, request):
    # A shell starts background processes with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    options = {"model": "encoder", "shard_rows": 1, "key": "interrupted"}
    run_when_job_is_running(command, lambda _: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        api.embed_texts(MANY_TEXTS, **options)
    job = api.list_jobs(limit=1)[0]
    assert job.state == "interrupted"
    assert f"jobs resume {job.id}" in caught.value.__notes__[0]
    with pytest.raises(api.JobInterruptedError):
        job.wait()
    assert [row["text"] for row in api.embed_texts(MANY_TEXTS, **options)] == MANY_TEXTS


def test_a_cancelled_job_resumes(command):
    run_when_job_is_running(command, api.cancel_job)
    with pytest.raises(api.JobCancelledError) as caught:
        api.embed_texts(MANY_TEXTS, output="resumed.npy", model="encoder", shard_rows=1)
    assert api.resume_job(caught.value.job_id).state == "done"
    assert len(np.load("resumed.npy")) == len(MANY_TEXTS)


@pytest.mark.usefixtures("assert_no_rows_remain")
def test_an_abandoned_call_is_removed_after_the_retention_period(monkeypatch):
    with pytest.raises(api.JobTimeoutError) as caught:
        api.embed_texts(TEXTS, model="encoder", timeout=0)
    api.embed_texts(TEXTS, model="encoder")
    assert api.get_job(caught.value.job_id).state == "interrupted"
    monkeypatch.setattr(table_files, "RETENTION_SECONDS", 0)
    api.embed_texts(TEXTS, model="encoder")


@pytest.mark.usefixtures("assert_no_rows_remain")
def test_concurrent_calls_get_their_own_rows(command, monkeypatch):
    def embed_text(text):
        return api.embed_texts([text], model="encoder", precision="fp32")[0]["embedding"]

    expected = [row["embedding"] for row in api.embed_texts(MANY_TEXTS[:2] + TEXTS, model="encoder", precision="fp32")]
    monkeypatch.setattr(warm_runner.slots_pool, "_semaphore", threading.Semaphore(2))
    with ThreadPoolExecutor(5) as threads:
        np.testing.assert_allclose(list(threads.map(embed_text, MANY_TEXTS[:2] + TEXTS)), expected, atol=1e-5)
    assert len(find_children(command)) <= 2


def test_a_killed_child_is_replaced_and_an_idle_one_exits(command, monkeypatch):
    api.embed_texts(TEXTS, model="encoder")
    for child in find_children(command):
        child.kill()
    wait_until(lambda: not find_children(command))
    monkeypatch.setattr(warm_runner, "IDLE_TIMEOUT_SECONDS", 0.1)
    assert len(api.embed_texts(TEXTS, model="encoder")) == 3
    wait_until(lambda: not find_children(command))


def test_a_deleted_home_directory_is_created_again(tmp_path, monkeypatch, tiny_models):
    monkeypatch.setenv("SENTMILL_HOME", str(tmp_path / "home"))
    api.add_model(tiny_models.encoder(), name="encoder")
    shutil.rmtree(tmp_path / "home")
    assert api.list_models() == []
    assert all(finding.ok for finding in api.run_diagnostics())


def test_a_table_is_scored_on_a_cluster(sentmill, redis, tiny_models, monkeypatch):
    worker = sentmill.start_worker()
    for name in ("SENTMILL_HOME", "SENTMILL_BROKER_URL"):
        monkeypatch.setenv(name, sentmill.environment[name])
    assert [row["topic"] for row in api.score_topics(TEXTS, topics=TEXTS, model=tiny_models.encoder())] == TEXTS
    assert [process.pid for process in find_children(sentmill)] == [worker.pid]
    assert api.list_jobs() == []
    wait_until(lambda: not any(path.is_file() for path in (sentmill.home / "store").rglob("*")))
