"""Invalid usage gives one line with the fix and exit status 2, and leaves no file or job."""

import shlex

import pytest

from tests.support.services import find_free_port


def assert_refused(sentmill, arguments, hint):
    before = sorted(sentmill.directory.rglob("*"))
    [line] = sentmill(*arguments, status=2).stderr.splitlines()
    assert hint in line
    assert sorted(sentmill.directory.rglob("*")) == before
    assert sentmill.open_workspace().ledger.jobs.list_newest() == []
    return line


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("embed in.csv --text body -o o.npy", "no column 'body'. Choose from 1 'id', 2 'a', 3 'b'"),
        ("embed in.csv -o o.npy", "Pass --text COLUMN"),
        ("embed missing.csv -o o.npy", "There is no file missing.csv"),
        ("embed in.csv z.csv --text a --model {encoder} -o o.npy", "z.csv has no column 'a'"),
        ("embed in.csv --text a -o o.csv", "Use one of the extensions .parquet"),
        ("embed in.csv --text a -o nowhere/o.npy", "Create it first"),
        ("embed in.csv --text a --model nobody/nothing -o o.npy", "Cannot find the model 'nobody/nothing'"),
        ("embed in.csv --text a --model . -o o.npy", "it has no config.json"),
        ("embed in.csv --text a --model pickled -o o.npy", "pickled weights are not loaded"),
        ("embed in.csv --text a --model {cross} -o o.npy", "choose a sentence encoder"),
        ("embed in.csv --text a --model {encoder} --prompt other -o o.npy", "no prompt named 'other'"),
        ("embed in.csv --text a --max-errors 5 -o o.npy", "such as 0.1 or 10%"),
        ("score relatedness in.csv -o z.csv", "Pass --overwrite"),
        ("score relatedness in.csv --text a -o o.csv", "pass --text twice"),
        ("score relevance in.csv --model {encoder} -o o.csv", "choose a cross-encoder"),
        ("score relevance in.csv --model {classifier} -o o.csv", "--positive: sport, money, nature"),
        ("score topics in.csv --text a --model {encoder} -o o.csv", "list them with --topics"),
        ("score topics in.csv --text a --topics missing.csv -o o.csv", "There is no topics file"),
        ("score topics in.csv --text a --topics in.csv -o o.csv", "names the columns topic and text"),
        ("score topics in.csv --text a --topics data/topics.lst -o o.csv", "There is no topics file"),
        ("train topics in.csv --text a --name m", "Pass --label"),
        ("train topics in.csv --text a --label b --name ../m", "cannot name a model"),
        ("train topics in.csv --text a --label b --name m --model {encoder}", "two classes or more"),
        ("train topics in.csv --text a --label b --name m --gpus 1 --processes 2", "Pass one of them"),
        ("train relevance in.csv --text a --text id --label b --name m --model {encoder}", "with --positive"),
        ("evaluate {encoder} in.csv", "Pass --label"),
        ("evaluate {classifier} in.csv --text a --label b", "knows none of the labels"),
        ("jobs show nothing", "`sentmill jobs list` shows the ids"),
        ("worker", "Set SENTMILL_BROKER_URL"),
        ("flower --address 0.0.0.0", "Set SENTMILL_FLOWER_AUTH"),
    ],
)
def test_invalid_usage(sentmill, tiny_models, command, hint):
    sentmill.environment["HF_HUB_OFFLINE"] = "1"
    sentmill.write("in.csv", [("id", "a", "b"), (1, "the dog runs", "a cat eats")])
    sentmill.write("z.csv", [("other",), ("the bus",)])
    (sentmill.directory / "pickled").mkdir()
    (sentmill.directory / "pickled/config.json").write_text('{"vocab_size": 9}')
    (sentmill.directory / "pickled/pytorch_model.bin").touch()
    models = {
        "encoder": tiny_models.encoder(),
        "cross": tiny_models.cross_encoder(),
        "classifier": tiny_models.classifier(),
    }
    assert_refused(sentmill, shlex.split(command.format(**models)), hint)


def test_an_unreachable_broker_is_named_without_its_password(sentmill):
    sentmill.write("in.csv", [("text",), ("the dog",)])
    sentmill.environment["SENTMILL_BROKER_URL"] = f"redis://:hunter2@127.0.0.1:{find_free_port()}/0"
    line = assert_refused(sentmill, ["embed", "in.csv", "-o", "out.npy"], "Cannot reach the broker redis://:***@")
    assert "unset SENTMILL_BROKER_URL" in line
    sentmill.environment["SENTMILL_BROKER_URL"] = f"redis://:hunter2/x@127.0.0.1:{find_free_port()}/0"
    assert "hunter2" not in assert_refused(sentmill, ["embed", "in.csv", "-o", "out.npy"], "%2F")


def test_doctor_names_each_problem_and_its_setting(sentmill):
    assert all(finding["ok"] for finding in sentmill.run_json("doctor"))
    (sentmill.directory / "file").touch()
    sentmill.environment |= {
        "SENTMILL_BROKER_URL": f"redis://:hunter2@127.0.0.1:{find_free_port()}/0",
        "SENTMILL_DATABASE_URL": f"postgresql://me:hunter2@127.0.0.1:{find_free_port()}/none",
        "SENTMILL_STORAGE_URL": "file/store",
    }
    findings = {finding["part"]: finding for finding in sentmill.run_json("doctor", status=1)}
    for component, setting in {"broker": "BROKER_URL", "database": "DATABASE_URL", "store": "STORAGE_URL"}.items():
        assert not findings[component]["ok"]
        assert f"SENTMILL_{setting}" in findings[component]["detail"]
    assert "hunter2" not in str(findings)
