"""Two jobs with `--overwrite` on one path, of which the older finishes first."""

from pathlib import Path

import pytest

from sentmill.storage.errors import SentmillError
from tests.integration.test_destinations import append_row, jobs  # noqa: F401


@pytest.mark.parametrize("existed", [False, True])
def test_newer_job_replaces_the_unmodified_output_of_an_older_job(jobs, sentmill, existed):  # noqa: F811
    if existed:
        Path("out.csv").write_text("old")
    older, newer = jobs.submit("a.csv", "out.csv"), jobs.submit("a.csv", "out.csv")
    jobs.deliver(older, "older")
    jobs.deliver(newer, "newer")
    assert sentmill.read("out.csv")[0]["topic"] == "newer"


@pytest.mark.parametrize(("output", "modify"), [("out.csv", append_row), ("a.csv", lambda _: None)])
def test_newer_job_preserves_a_modified_output_and_its_own_replaced_input(jobs, sentmill, output, modify):  # noqa: F811
    older, newer = jobs.submit("in/b.csv", output), jobs.submit("a.csv", output)
    jobs.deliver(older, "older")
    modify(output)
    with pytest.raises(SentmillError, match="left alone"):
        jobs.deliver(newer, "newer")
    assert sentmill.read(output)[0]["topic"] == "older"
