import os

import pytest

from sentmill.storage.artifacts import Store
from sentmill.storage.errors import DamagedFileError, InputError, redact_passwords
from sentmill.storage.settings import Settings
from sentmill.workers.execution.hardware import allocate_devices


def test_the_environment_overrides_the_config_file(tmp_path, monkeypatch):
    config = tmp_path / "config.toml"
    config.write_text(f'home = "{tmp_path}"\nbroker_url = "redis://from-file"\n')
    monkeypatch.delenv("SENTMILL_HOME", raising=False)
    monkeypatch.setenv("SENTMILL_CONFIG", str(config))
    monkeypatch.setenv("SENTMILL_BROKER_URL", "redis://from-environment")
    settings = Settings.load()
    assert (settings.home, settings.broker_url) == (tmp_path, "redis://from-environment")
    config.write_text('broker = "x"')
    with pytest.raises(InputError, match="unknown setting 'broker'"):
        Settings.load()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at redis://:p@ss/w@host:6379/0 now", "at redis://:***@host:6379/0 now"),
        ("postgresql://me:secret@db/x", "postgresql://me:***@db/x"),
        ("postgresql://db/x?password=secret&a=1", "postgresql://db/x?password=***&a=1"),
        ("redis://host:6379/0", "redis://host:6379/0"),
    ],
)
def test_passwords_are_redacted(text, expected):
    assert redact_passwords(text) == expected


def test_an_s3_url_with_a_login_is_refused_as_the_client_would_repeat_it(monkeypatch):
    monkeypatch.setenv("SENTMILL_CONFIG", os.devnull)
    monkeypatch.setenv("SENTMILL_STORAGE_URL", "s3://key:hunter2@bucket/store")
    with pytest.raises(InputError, match="AWS_SECRET_ACCESS_KEY"):
        Settings.load()


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_the_store_detects_damage_and_refuses_keys_outside_it(tmp_path, scheme):
    store, file = Store(f"{scheme}{tmp_path}/store"), tmp_path / "file"
    file.write_text("one")
    artifact = store.put(file, "a/b")
    assert store.get(artifact, tmp_path).read_text() == "one"
    file.write_text("two")
    store.put(file, "a/b")
    with pytest.raises(DamagedFileError, match="checksum"):
        store.get(artifact, tmp_path)
    store.remove("a")
    with pytest.raises(DamagedFileError, match="missing"):
        store.get(artifact, tmp_path)
    with pytest.raises(ValueError, match="outside"):
        store.put(file, "a/../../b")


@pytest.mark.parametrize(("cores", "children", "threads"), [(2, None, [2]), (20, None, [6, 7, 7]), (5, 2, [2, 3])])
def test_children_share_the_cores_exactly(cores, children, threads):
    assert [device.threads for device in allocate_devices("cpu", cores, children)] == threads
