"""Shard sizes, the language check and repeated staging, through the job lifecycle with no step run."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from sentmill.jobs.data import shards
from sentmill.jobs.kinds.embedding.spec import EmbeddingSpec
from sentmill.jobs.lifecycle import transitions
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.language import MULTILINGUAL_ENCODER
from sentmill.jobs.scoring.shard_sizing import ShardLimits, choose_shard_limits, runs_on_gpu
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import Job, RunnerRecord
from sentmill.storage.payloads import ModelSignature
from sentmill.storage.records import from_json

ENGLISH, GERMAN = "My parcel has not arrived yet", "Mein Paket ist noch nicht angekommen"


def build_model_config(kind="Transformer", layer_count=6, hidden_size=384):
    config = {"num_hidden_layers": layer_count, "hidden_size": hidden_size}
    signature = {"network": {"kind": kind, "config": config}, "settings": {}, "pooling": ["mean"], "trained": {}}
    return ModelConfig.from_signature(from_json(signature, ModelSignature))


def stage_texts(sentmill, spec, texts, pools=("cpu",)):
    sentmill.write("in.csv", [["text"], *([text] for text in texts)])
    workspace, paths = sentmill.open_workspace(), ([sentmill.directory / "in.csv"], sentmill.directory / "out.parquet")
    job = transitions.create_job(workspace, "embed", spec, *paths, False, list(pools), None, "test")
    return workspace, transitions.stage_job(workspace, job, sentmill.directory, lambda _: None)


def get_shard_steps(workspace, job):
    return [step for step in workspace.ledger.steps.list_for_job(job.id) if step.name == "shard"]


@pytest.mark.parametrize(
    ("model_config", "on_gpu", "expected"),
    [
        (build_model_config(), False, ShardLimits(2048, 16_384, 2 << 20)),
        (build_model_config(), True, ShardLimits(16_384, 131_072, 16 << 20)),
        (build_model_config(layer_count=12, hidden_size=768), False, ShardLimits(2048, 2048, 256 << 10)),
        (build_model_config(layer_count=12, hidden_size=1024), True, ShardLimits(16_384, 51_200, 9 << 20)),
        (build_model_config("StaticEmbedding", hidden_size=256), False, ShardLimits(16_384, 131_072, 16 << 20)),
    ],
)
def test_shard_limits_follow_the_model_and_the_device(model_config, on_gpu, expected):
    assert choose_shard_limits(EmbeddingSpec(), model_config, on_gpu) == expected
    fixed = replace(expected, first_rows=7, max_rows=7, text_bytes=max(expected.text_bytes, 2 << 20))
    assert choose_shard_limits(EmbeddingSpec(shard_rows=7), model_config, on_gpu) == fixed


def test_a_cluster_job_gets_gpu_shards_only_if_no_cpu_worker_can_take_them(sentmill):
    workspace, job = sentmill.open_workspace(), Job(pools=["gpu", "cpu"], on_cluster=True)
    assert not runs_on_gpu(workspace, job)
    for pool in ("gpu", "cpu"):
        workspace.ledger.runners.renew(RunnerRecord(id=pool, host="host", pid=1, pool=pool, slots=1))
        assert runs_on_gpu(workspace, job) == (pool == "gpu")
    assert runs_on_gpu(workspace, Job(pools=["gpu"], on_cluster=True))


def test_restaging_keeps_boundaries_and_replaces_shards_of_an_earlier_format(sentmill, tiny_models):
    texts = [f"{ENGLISH} {index}" for index in range(9000)]
    workspace, job = stage_texts(sentmill, EmbeddingSpec(model=str(tiny_models.encoder())), texts)
    steps = get_shard_steps(workspace, job)
    assert [step.rows for step in steps] == [2048, 2048, 4096, 808]
    parquet_path = sentmill.directory / "shard.parquet"
    pq.write_table(shards.read_shard(workspace.store.get(steps[1].input["shard"], sentmill.directory)), parquet_path)
    artifact = workspace.store.put(parquet_path, f"{job.plan.staged_prefix}/shard-2.parquet")
    workspace.ledger.jobs.record_restaged(job.id, job.plan.files, {steps[1].id: {"shard": artifact}})
    workspace.store.remove(artifact.key)

    job.pools = ["gpu"]
    transitions.repair_staged_files(workspace, job, sentmill.directory, lambda _: None)

    paths = [workspace.store.get(step.input["shard"], sentmill.directory) for step in get_shard_steps(workspace, job)]
    tables = [shards.read_shard(path) for path in paths]
    assert [len(table) for table in tables] == [2048, 2048, 4096, 808]
    assert [text for table in tables for text in table[f"{shards.TEXT}0"].to_pylist()] == texts


def test_foreign_rows_late_in_the_file_are_refused_only_for_a_default_model(sentmill, tiny_models):
    texts, model = [ENGLISH] * 3000 + [GERMAN] * 7000, str(tiny_models.encoder())
    default_spec = EmbeddingSpec.model_construct(_fields_set=set(), model=model)
    with pytest.raises(InputError, match=rf"not English \(German\).* --model {MULTILINGUAL_ENCODER}"):
        stage_texts(sentmill, default_spec, texts)
    assert stage_texts(sentmill, EmbeddingSpec(model=model), texts)[1].rows_read == 10_000
    assert stage_texts(sentmill, default_spec, texts[:4000])[1].rows_read == 4000
