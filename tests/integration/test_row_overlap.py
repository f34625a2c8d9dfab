import shutil

import pytest

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.splitting import hash_row
from sentmill.jobs.kinds.relevance.training_spec import RelevanceTrainingSpec
from sentmill.jobs.models.references import build_registered_reference, resolve_existing_model
from sentmill.jobs.models.row_hashes import load_row_hashes
from sentmill.jobs.training.entrypoints import exclude_base_rows
from sentmill.storage.errors import InputError
from tests.support.labeled import generate_topic_rows


def get_hashes(sentmill, name):
    workspace = sentmill.open_workspace()
    return load_row_hashes(workspace, map(build_registered_reference, workspace.ledger.models.list_versions(name)))


def hash_texts(rows):
    return {hash_row((text,)) for text, _ in rows}


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        (("A dog runs.", "It rains"), ("it  RAINS!", " a dog runs"), True),
        (("caf\u00e9",), ("cafe\u0301",), True),
        (("a b", "c"), ("a", "b c"), False),
        (("दिल",), ("दाल",), False),
        (("\u2764\ufe0f",), ("\u2600\ufe0f",), False),
    ],
)
def test_which_rows_have_the_same_hash(first, second, is_equal):
    assert (hash_row(first) == hash_row(second)) == is_equal


def test_the_stored_hash_format_is_stable():
    assert hash_row(("It rains", "A dog runs.")).hex() == "3fdcf39f17c4a390"


def test_rows_of_either_model_and_of_its_parent_are_left_out(sentmill, tiny_models):
    (header, *first), second, unseen = (
        generate_topic_rows(60),
        generate_topic_rows(60, seed=1)[1:],
        generate_topic_rows(30, seed=2)[1:],
    )
    for name, rows in (("first", first), ("second", second)):
        sentmill.write(f"{name}.csv", [header, *rows])
        options = ("--model", tiny_models.encoder(), "--frozen", "--skip-baseline-check")
        sentmill("train", "topics", f"{name}.csv", "--name", name, *options)
    assert get_hashes(sentmill, "first").fitted == hash_texts(first)  # With the refitted validation rows.
    sentmill.write("edits.csv", [("term", "meaning"), ("hound", "dog")])
    sentmill("surgery", "first", "--edits", "edits.csv", "--name", "edited")

    [record] = sentmill.open_workspace().ledger.models.list_versions("first")
    hash_file = sentmill.home / "store" / record.files.row_hashes["fitted"].key
    sentmill.run_in_process("models", "export", "second", "exported")
    exported = b"".join(path.read_bytes() for path in (sentmill.directory / "exported").rglob("*") if path.is_file())
    assert not any(value in exported or value.hex().encode() in exported for value in hash_texts(second))
    assert hash_file.exists()
    sentmill.run_in_process("models", "rm", "first")
    assert not hash_file.exists()

    leaked = [(f" {text.upper()}!", label) for text, label in first[:7] + second[:5]]
    sentmill.write("mixed.csv", [header, *leaked, *unseen])
    report = sentmill.run_json("evaluate", "edited", "mixed.csv", "--against", "./exported")
    metrics = report["metrics"]
    assert (metrics["overlap_rows"], metrics["measured_rows"], metrics["all_rows_overlap"]) == (12, 30, False)
    assert sum(counts["rows"] for counts in metrics["per_class"].values()) == 30
    assert report["rows"]["rejected"] == 0

    # Without stored hashes, a training file is still recognized by its checksum.
    shutil.copy(sentmill.directory / "second.csv", sentmill.directory / "renamed.csv")
    sentmill.run_in_process("models", "rm", "second")
    assert "These metrics are for training rows" in sentmill("evaluate", "./exported", "renamed.csv").stdout


def test_a_training_does_not_validate_on_rows_of_its_base_model(sentmill, tiny_models):
    (header, *old_rows), new_rows = generate_topic_rows(100), generate_topic_rows(100, seed=1)[1:]
    sentmill.write("old.csv", [header, *old_rows])
    sentmill.write("all.csv", [header, *old_rows, *new_rows])
    options = ("--epochs", 1, "--skip-baseline-check")
    sentmill("train", "topics", "old.csv", "--name", "base", "--model", tiny_models.base(), *options)
    report = sentmill.run_json("train", "topics", "all.csv", "--name", "m", "--model", "base", *options)
    data = report["metrics"]["data"]
    base, child = get_hashes(sentmill, "base"), get_hashes(sentmill, "m")
    assert base.fitted | base.seen == hash_texts(old_rows)
    assert child.fitted | child.seen == hash_texts(old_rows + new_rows)
    assert not child.seen & base.fitted
    assert min(data["overlap_with_base"], data["valid_rows"]) > 0
    assert data["train_rows"] + data["valid_rows"] == 200
    assert sentmill.run_json("models", "show", "m")["data"]["valid_rows"] == data["valid_rows"]
    model_config = resolve_existing_model(sentmill.open_workspace(), "m")[1]
    assert list(model_config.metadata["data_sha256"]) == ["base: old.csv", "all.csv"]


def test_a_query_moves_to_training_whole_and_rows_of_valid_never_move():
    inputs = [(f"query {row // 2}", f"passage {row}") for row in range(6)]
    valid, train = Examples(inputs, [("relevant",), ("not_relevant",)] * 3), Examples([], [])
    split_spec, valid_spec = (RelevanceTrainingSpec(name="m", valid=path) for path in (None, "valid.csv"))
    splits, _ = exclude_base_rows(train, valid, {hash_row(inputs[0])}, split_spec)
    assert (splits["train"].inputs, splits["valid"].inputs) == (inputs[:2], inputs[2:])
    splits, _ = exclude_base_rows(train, valid, {hash_row(inputs[0])}, valid_spec)
    assert (splits["train"].inputs, splits["valid"].inputs) == ([], inputs[1:])

    relevant_hashes = set(map(hash_row, inputs[::2]))
    assert exclude_base_rows(train, valid, relevant_hashes, split_spec)[1]["valid_rows"] == 0
    with pytest.raises(InputError, match="trained on 3 of the 6 --valid rows"):
        exclude_base_rows(train, valid, relevant_hashes, valid_spec)
