"""Only a model's own files are stored and exported, and an unresponsive Hub blocks no command."""

import json
import shutil
import socket

import pytest
from huggingface_hub import constants

from sentmill.jobs.inference.weights import Weights
from sentmill.jobs.models import hub
from sentmill.jobs.models.config import read_model_config
from sentmill.storage.errors import InputError
from sentmill.storage.payloads import ModelFiles

STRAY_FILES = ("credentials.json", "notes.txt", "LICENSE_KEYS.csv", "model_old.safetensors", "1_Pooling/rows.json")
COMMIT = "a" * 40


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def copy_with_stray_files(source, target):
    shutil.copytree(source, target)
    for name in STRAY_FILES:
        (target / name).write_text("private")
    return target


def register_all_files(sentmill, directory):
    """Register every file of `directory`, as the first release did."""
    workspace = sentmill.open_workspace()
    prefix = "models/added/old"
    artifacts = {name: workspace.store.put(directory / name, f"{prefix}/{name}") for name in list_files(directory)}
    workspace.ledger.models.add("old", ModelFiles(prefix, artifacts), {"kind": "a sentence encoder"})


def test_stray_files_are_not_stored_or_copied(sentmill, tiny_models, tmp_path):
    directory = copy_with_stray_files(tiny_models.encoder(), tmp_path / "model")
    sentmill.run_in_process("models", "add", directory, "--name", "m")
    [record] = sentmill.open_workspace().ledger.models.list_versions("m")
    assert record.files.artifacts.keys() == list_files(tiny_models.encoder())
    read_model_config(directory, "m").copy_to(tmp_path / "copy")
    assert list_files(tmp_path / "copy") == list_files(tiny_models.encoder())


@pytest.mark.parametrize("settings", [{}, {"query_length": 8}])
def test_a_model_stored_by_the_first_release_is_exported_without_stray_files(sentmill, tiny_models, tmp_path, settings):
    directory = copy_with_stray_files(tiny_models.encoder(), tmp_path / "model")
    (directory / "sentence_bert_config.json").write_text(json.dumps(settings))
    register_all_files(sentmill, directory)
    sentmill.run_in_process("models", "export", "old", tmp_path / "exported")
    assert list_files(tmp_path / "exported") == list_files(tiny_models.encoder())


def test_only_the_shards_in_the_index_are_weights(tiny_models, tmp_path):
    from transformers import AutoModel

    AutoModel.from_pretrained(tiny_models.base()).save_pretrained(tmp_path, max_shard_size="30KB")
    expected_files = list_files(tmp_path)
    (tmp_path / "model-00009-of-00009.safetensors").write_text("private")
    assert {path.name for path in read_model_config(tmp_path, "m").list_files()} == expected_files
    assert "embeddings.word_embeddings.weight" in Weights(tmp_path)


def test_symbolic_links_cannot_disguise_other_files(tiny_models, tmp_path):
    directory, secret = tmp_path / "model", tmp_path / "secret.json"
    directory.mkdir()
    secret.write_text("{}")
    for path in tiny_models.base().iterdir():
        (directory / path.name).symlink_to(path)
    (directory / "README.md").symlink_to(secret)
    assert {path.name for path in read_model_config(directory, "m").list_files()} == list_files(tiny_models.base())
    (directory / "vocab.json").symlink_to(secret)
    with pytest.raises(InputError, match=r"vocab\.json is a symbolic link"):
        read_model_config(directory, "m").list_files()


@pytest.fixture
def unresponsive_hub(tmp_path):
    """A socket that accepts connections and never responds. Yield the Hub cache's directory."""
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.getsockname()[1]}")
        patch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(hub, "_REQUEST_TIMEOUT_SECONDS", 0.2)
        yield tmp_path / "hub"


@pytest.mark.parametrize(("repository", "revision"), [("owner/latest", None), ("owner/pinned", COMMIT)])
def test_a_cached_model_is_used_when_the_hub_is_unresponsive(unresponsive_hub, tiny_models, repository, revision):
    root = unresponsive_hub / f"models--{repository.replace('/', '--')}"
    snapshot = root / "snapshots" / COMMIT
    for directory in (snapshot, root / "blobs", root / "refs"):
        directory.mkdir(parents=True)
    (root / "refs" / "main").write_text(COMMIT)
    for index, path in enumerate(tiny_models.base().iterdir()):
        (snapshot / path.name).symlink_to(shutil.copy(path, root / "blobs" / f"{index:040x}"))
    assert hub.download_model(repository, revision) == snapshot
    assert {path.name for path in read_model_config(snapshot, "m").list_files()} == list_files(tiny_models.base())


def test_an_uncached_model_is_an_error_when_the_hub_is_unresponsive(unresponsive_hub):
    with pytest.raises(InputError, match=r"127\.0\.0\.1.* is unavailable .*timed out"):
        hub.download_model("owner/uncached")
