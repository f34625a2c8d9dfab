from sentmill.jobs.models.references import build_registered_reference
from sentmill.jobs.models.row_hashes import load_row_hashes
from tests.support.labeled import generate_topic_rows
from tests.support.models import generate_sentences


def test_a_teacher_its_student_and_a_scoring_job_are_submitted_together(sentmill, tiny_models, redis):
    sentmill.write("labeled.csv", generate_topic_rows(300))
    sentmill.write("texts.csv", [row[:1] for row in generate_topic_rows(400, seed=1)])
    sentmill.write("test.csv", test := generate_topic_rows(100, seed=2))
    encoder = tiny_models.base()  # Its vectors depend little on the order of words, which a static student cannot see.
    static = ("--student", "static", "--base", encoder, "--epochs", 8)
    commands = (
        ("train", "topics", "labeled.csv", "--model", encoder, "--frozen", "--skip-baseline-check", "--name", "big"),
        ("distill", "big", "--texts", "texts.csv", *static, "--name", "small"),
        ("score", "topics", "test.csv", "--text", "text", "--model", "small", "-o", "out.csv"),
    )
    _, distilling, scoring = (sentmill.run_in_process(*command, "--detach").strip() for command in commands)
    sentmill.start_worker()
    assert sentmill.run_json("jobs", "watch", scoring)["ran_on"]["engines"] == {"static-fp32": 1}
    job = sentmill.run_json("jobs", "watch", distilling)
    assert job["outputs"] == ["small:1"] and job["metrics"]["same_labels"] > 0.8
    assert job["metrics"]["speed"]["student"]["engine"] == "static-fp32"
    correct_count = sum(
        row["topic"] == label for row, (_, label) in zip(sentmill.read("out.csv"), test[1:], strict=True)
    )
    assert sentmill.run_json("evaluate", "small", "test.csv")["metrics"]["accuracy"] == correct_count / 100 > 0.8
    assert "trained or validated on" in sentmill("evaluate", "small", "labeled.csv").stderr
    workspace = sentmill.open_workspace()
    student, teacher = (
        load_row_hashes(workspace, [build_registered_reference(m)]) for m in workspace.ledger.models.list_versions()
    )
    assert student.fitted == teacher.fitted
    assert (len(student.fitted), len(student.seen) >= 400) == (300, True)
    sentmill.run_in_process("models", "export", "small", "exported")
    card = (sentmill.directory / "exported/README.md").read_text()
    assert f"from `{encoder}@" in card and '"big:1"' in card and '"texts.csv"' in card
    sentmill.run_in_process("jobs", "report", distilling, "-o", "report.html")
    assert "times as fast" in (sentmill.directory / "report.html").read_text()


def test_what_cannot_be_distilled_is_refused_and_leaves_no_job(sentmill, tiny_models, redis):
    sentmill.write("few.csv", [("text",), *zip(generate_sentences(40) * 5)])
    sentmill.write(
        "gaps.csv",
        [("text", "n"), *((text if row % 2 else "", row) for row, text in enumerate(generate_sentences(400)))],
    )
    topics, pairs = tiny_models.classifier(), tiny_models.cross_encoder()
    for arguments, hint in (
        ((topics, "--texts", "few.csv"), "too few to learn from"),
        ((topics, "--texts", "gaps.csv", "--text", "text"), "raise --max-errors"),
        ((topics, "--texts", "missing.csv"), "missing.csv"),
        ((topics, "--texts", "few.csv", "--layers", 3), "has 2 layers"),
        ((topics, "--texts", "few.csv", "--task", "relatedness"), "score topics"),
        ((topics, "--texts", "few.csv", "--student", "static", "--base", topics), "sentence encoder"),
        ((pairs, "--texts", "few.csv", "--task", "relevance", "--student", "static"), "cannot learn relevance"),
    ):
        assert hint in sentmill.run_in_process("distill", *arguments, "--name", "m", status=2)
    assert sentmill.open_workspace().ledger.jobs.list_newest() == []
