"""Who can read and write the ledger, the store and the other files of a home."""

import os
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from sentmill.jobs.models import references
from sentmill.storage.errors import InputError
from sentmill.storage.payloads import ModelFiles, RegisteredModel
from sentmill.storage.settings import Settings
from sentmill.storage.workspace import Workspace
from sentmill.workers.cluster.doctor import run_checks
from sentmill.workers.execution.heartbeat import register_worker

JOB_PREFIX = "jobs/0123456789"
GROUP_ID, FIRST_MEMBER_ID, SECOND_MEMBER_ID, OUTSIDER_ID = 54320, 54321, 54322, 54323


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def open_workspace(home, database_path=None, storage_url=None):
    database_url = f"sqlite:///{database_path or home / 'ledger.db'}"
    return Workspace(Settings(home, database_url, str(storage_url or home / "store"), None, 30, None))


def use_workspace(workspace, name="rows"):
    """Write to the ledger, the store, the cache and the run directory. Return the stored artifact."""
    with register_worker(workspace) as registration:
        (registration.directory / name).write_text("private rows")
        artifact = workspace.store.put(registration.directory / name, f"{JOB_PREFIX}/results/{name}")
        workspace.store.move_in(registration.directory / name, f"{JOB_PREFIX}/staged/{name}")
    workspace.ledger.models.add(name, ModelFiles("models/m", {}), {})
    references.fetch_model_directory(
        workspace, RegisteredModel(name=name, version=1, digest="a" * 64, files={name: artifact})
    )
    return artifact


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_exposed_files(directory):
    """Return the files that the group or others can read by way of `directory`."""
    exposed_paths = []
    for path in directory.iterdir():
        if get_mode(path) & 0o077:
            exposed_paths += list_exposed_files(path) if path.is_dir() else [path]
    return exposed_paths


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("content")
    return [directory / name for name in names]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_ledger_and_a_store_outside_the_home_are_private_and_their_directory_is_unchanged(tmp_path, scheme):
    tmp_path.chmod(0o1777)
    use_workspace(open_workspace(tmp_path / "new" / "home", tmp_path / "other.db", f"{scheme}{tmp_path}"))
    assert list_exposed_files(tmp_path) == []
    modes = [get_mode(tmp_path / name) for name in (".", "new", "new/home", "other.db", "jobs")]
    assert modes == [0o1777, 0o755, 0o700, 0o600, 0o700]


@pytest.mark.parametrize("store_name", ["home/store", "elsewhere"])
def test_an_existing_home_becomes_private_when_it_is_opened(tmp_path, store_name):
    home, store_directory = tmp_path / "home", tmp_path / store_name
    artifact = use_workspace(open_workspace(home, storage_url=store_directory))
    write_files(home, "redis.log")
    subprocess.run(["chmod", "-R", "go+rX", tmp_path], check=True)
    assert {"ledger.db", "rows", "redis.log"} <= {path.name for path in list_exposed_files(tmp_path)}
    workspace = open_workspace(home, storage_url=store_directory)
    assert len(workspace.ledger.models.list_versions()) == 1
    assert list_exposed_files(tmp_path) == []
    assert (get_mode(home), get_mode(home / "run"), get_mode(home / "cache")) == (0o755, 0o700, 0o700)
    assert workspace.store.get(artifact, tmp_path).read_text() == "private rows"


def test_the_users_own_directories_with_the_same_names_are_unchanged(tmp_path):
    user_files = write_files(tmp_path, "store/jobs/resume.txt", "cache/models/bert/config.json", "run/script.sh")
    os.utime(tmp_path / "cache/models/bert", (0, 0))  # Older than any cached copy that is kept.
    write_files(tmp_path, "store/jobs/abcdef0123/results/shard")
    use_workspace(open_workspace(tmp_path))
    open_workspace(tmp_path)
    assert {*list_exposed_files(tmp_path)} == {*user_files}
    assert {get_mode(path.parent) for path in user_files} == {0o755}


def test_output_files_and_exports_keep_the_umask(sentmill, tiny_models):
    sentmill.run_in_process("models", "add", tiny_models.encoder(), "--name", "encoder")
    sentmill.run_in_process("models", "export", "encoder", "exported")
    assert [get_mode(sentmill.directory / name) for name in ("exported", "exported/config.json")] == [0o755, 0o644]
    assert list_exposed_files(sentmill.home / "store") == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
def test_doctor_reports_a_readable_ledger_that_belongs_to_another_user(sentmill):
    assert sentmill.run_in_process("doctor").count("It is private.") == 2
    os.chown(sentmill.home / "ledger.db", OUTSIDER_ID, -1)
    (sentmill.home / "ledger.db").chmod(0o644)
    assert [finding.part for finding in run_checks(sentmill.open_workspace()) if not finding.ok] == ["database"]


@contextmanager
def switch_user(user_id, group_ids):
    previous_group_ids = os.getgroups()
    os.setgroups(group_ids)
    os.setegid(user_id)
    os.seteuid(user_id)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(previous_group_ids)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_a_home_with_mode_2770_is_shared_with_its_group_only(tmp_path, umask):
    use_workspace(open_workspace(tmp_path))  # Imports modules that the other users may be unable to read.
    os.umask(umask)
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        os.chown(home, FIRST_MEMBER_ID, GROUP_ID)
        home.chmod(0o755)
        with switch_user(FIRST_MEMBER_ID, [GROUP_ID]):
            (home / "ledger.db").write_bytes(b"")
        (home / "ledger.db").write_bytes((tmp_path / "ledger.db").read_bytes())
        with switch_user(FIRST_MEMBER_ID, [GROUP_ID]):
            private_artifact = use_workspace(open_workspace(home), "before")
        with switch_user(SECOND_MEMBER_ID, [GROUP_ID]):
            with pytest.raises(InputError, match=r"private to another user.*2770"):
                use_workspace(open_workspace(home))
            with pytest.raises(PermissionError):
                open_workspace(home).store.verify(private_artifact)

        home.chmod(0o2770)
        with switch_user(FIRST_MEMBER_ID, [GROUP_ID]):
            shared_artifact = use_workspace(open_workspace(home), "after")
        with switch_user(SECOND_MEMBER_ID, [GROUP_ID]):
            workspace = open_workspace(home)
            second_artifact = use_workspace(workspace, "second")
            assert all(map(workspace.store.is_intact, [private_artifact, shared_artifact]))
        with switch_user(OUTSIDER_ID, []), pytest.raises(PermissionError):
            (home / "ledger.db").read_bytes()
        with switch_user(FIRST_MEMBER_ID, [GROUP_ID]):
            workspace = open_workspace(home)
            assert [model.name for model in workspace.ledger.models.list_versions()][:3] == [
                "second",
                "after",
                "before",
            ]
            assert workspace.store.is_intact(second_artifact)
            assert (home / "store" / JOB_PREFIX / "staged/second").read_text() == "private rows"
        with switch_user(SECOND_MEMBER_ID, [GROUP_ID]):
            open_workspace(home).store.remove(JOB_PREFIX)
        assert not (home / "store" / JOB_PREFIX).exists()
