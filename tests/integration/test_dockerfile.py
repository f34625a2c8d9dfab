"""The Dockerfile's `useradd` command, run natively on a scratch user database."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.services import find_program


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can assign the new home directory")
@pytest.mark.parametrize("user_id", [0, 33, 1000])
def test_the_user_is_created_even_if_the_image_has_its_id(tmp_path, user_id):
    find_program("useradd")
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nwww-data:x:33:33::/var/www:/bin/false\n")
    (tmp_path / "etc/group").write_text("root:x:0:\nwww-data:x:33:\n")
    (tmp_path / "etc/login.defs").write_text("USERGROUPS_ENAB yes\n")
    arguments = re.search(r"RUN useradd (.*) \\", (Path(__file__).parents[2] / "Dockerfile").read_text())[1]
    subprocess.run(["useradd", "--prefix", tmp_path, *arguments.replace('"$UID"', str(user_id)).split()], check=True)
    assert re.search(rf"^sentmill:[^:]*:{user_id}:", (tmp_path / "etc/passwd").read_text(), re.MULTILINE)
    assert (tmp_path / "home/sentmill").stat().st_uid == user_id
