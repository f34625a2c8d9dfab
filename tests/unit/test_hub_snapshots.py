"""Recorded Hub snapshots, with the real client on an offline cache."""

import shutil

import pytest
from huggingface_hub import constants

from sentmill.jobs.models import hub, hub_snapshots
from sentmill.jobs.models.hub_snapshots import resolve_latest_snapshot, resolve_pinned_snapshot

REPOSITORY = "sentence-transformers/recorded"
OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40


@pytest.fixture
def publish_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "_LATEST_SNAPSHOT_TTL_SECONDS", 0)
    monkeypatch.setattr(hub, "_latest_snapshots", {})

    def write_snapshot(commit, repository=REPOSITORY):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        snapshot = root / "snapshots" / commit
        snapshot.mkdir(parents=True)
        for name in ("config.json", "tokenizer.json"):
            (snapshot / name).write_text("{}")
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(commit)
        return snapshot

    return write_snapshot


def test_a_recorded_snapshot_is_reused_but_not_for_another_revision(publish_commit, tmp_path):
    old_snapshot = publish_commit(OLD_COMMIT)
    assert resolve_latest_snapshot(tmp_path, REPOSITORY) == old_snapshot
    new_snapshot = publish_commit(NEW_COMMIT)
    assert resolve_latest_snapshot(tmp_path, REPOSITORY) == old_snapshot
    assert resolve_pinned_snapshot(tmp_path, REPOSITORY, OLD_COMMIT) == old_snapshot
    assert resolve_pinned_snapshot(tmp_path, REPOSITORY, NEW_COMMIT) == new_snapshot


def test_the_repository_of_another_owner_is_always_resolved(publish_commit, tmp_path):
    for commit in (OLD_COMMIT, NEW_COMMIT):
        snapshot = publish_commit(commit, "owner/model")
        assert resolve_latest_snapshot(tmp_path, "owner/model") == snapshot


@pytest.mark.parametrize("cause", ["expired", "missing file", "missing snapshot", "corrupt record", "other cache"])
def test_an_invalid_record_is_ignored(publish_commit, tmp_path, monkeypatch, cause):
    old_snapshot = publish_commit(OLD_COMMIT)
    resolve_latest_snapshot(tmp_path, REPOSITORY)
    new_snapshot = publish_commit(NEW_COMMIT)
    {
        "expired": lambda: monkeypatch.setattr(hub_snapshots, "_RECORD_TTL_SECONDS", 0),
        "missing file": (old_snapshot / "tokenizer.json").unlink,
        "missing snapshot": lambda: shutil.rmtree(old_snapshot),
        "corrupt record": lambda: next((tmp_path / "snapshots").iterdir()).write_text("{"),
        "other cache": lambda: monkeypatch.setenv("HF_HOME", str(tmp_path / "other")),
    }[cause]()
    assert resolve_latest_snapshot(tmp_path, REPOSITORY) == new_snapshot
