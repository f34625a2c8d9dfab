import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


SUBPACKAGES = ("cli", "workers", "jobs", "storage")


@pytest.fixture
def source_directory(tmp_path):
    """A copy of the files that the package is built from."""
    directory = tmp_path / "source"
    for name in ("sentmill", *SUBPACKAGES):
        shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    return directory


def build_sdist(directory):
    script = "from setuptools.build_meta import build_sdist; build_sdist('dist')"
    subprocess.run([sys.executable, "-P", "-c", script], cwd=directory, check=True)
    return next(directory.glob("dist/*.tar.gz"))


def commit_to_git(directory):
    git = ("git", "-C", directory, "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Add the source"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+{directory.as_uri()}"


def install_package(requirement, directory):
    """Build a wheel from `requirement`, install it in a new virtual environment, and return its site-packages."""
    venv.create(directory, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--no-cache-dir")
    options = ("--no-deps", "--no-index")
    subprocess.run([*pip, "wheel", *options, "--no-build-isolation", "-w", directory, requirement], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    install = ("--python", directory / "bin/python", "install", *options, *directory.glob("*.whl"))
    subprocess.run([*pip, *install], env=environment, check=True)
    return next(directory.glob("lib/*/site-packages"))


def list_package_files(directory):
    return {
        Path(parent, name).relative_to(directory)
        for parent, _, names in os.walk(directory, followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }


def write_conflicting_modules(directory):
    """A user's own modules, named as Sentmill's subpackages are."""
    for name in ("cli.py", "jobs.py", "storage/__init__.py", "workers/__init__.py"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("raise RuntimeError('Sentmill imported a module of the user')\n")


@pytest.mark.parametrize(("create_requirement", "on_cluster"), [(build_sdist, False), (commit_to_git, True)])
def test_the_installed_package_runs_beside_conflicting_modules(
    sentmill, long_job, source_directory, tmp_path, request, create_requirement, on_cluster
):
    sentmill.use_fresh_interpreters()
    site_packages = install_package(create_requirement(source_directory), tmp_path / "environment")
    assert {path.name.partition("-")[0] for path in site_packages.iterdir()} == {"sentmill"}
    assert list_package_files(site_packages / "sentmill") == list_package_files(ROOT / "sentmill")
    # Only the dependencies are shared: Python ignores the .pth files of a directory that is added this way.
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    write_conflicting_modules(tmp_path / "project")
    sentmill.environment["PYTHONPATH"] = str(tmp_path / "project")
    sentmill.program = str(tmp_path / "environment/bin/sentmill")
    if on_cluster:
        request.getfixturevalue("redis")
        sentmill.start_worker()
    else:
        (sentmill.home / "cache").unlink()
    sentmill(*long_job.quick_command)
    long_job.assert_output_is_correct()

    command = [tmp_path / "environment/bin/python", "-m", "sentmill", "jobs", "list"]
    listing = subprocess.check_output(command, cwd=tmp_path / "project", env=sentmill.environment, text=True)
    assert "score relatedness" in listing


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"sqlalchemy", "pydantic", "pyarrow", "numpy", "celery"}),
        (["jobs", "list"], {"alembic", "pydantic", "pyarrow", "numpy", "celery", "fsspec"}),
        (["embed", "--help"], {"celery", "tokenizers"}),
    ],
)
def test_commands_import_only_what_they_need(sentmill, arguments, forbidden_modules):
    sentmill("jobs", "list")
    sentmill.use_fresh_interpreters()
    sentmill.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = {line.rpartition("|")[2].strip() for line in sentmill(*arguments).stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "transformers", "openvino", *forbidden_modules}


def test_a_scoring_command_does_not_import_pandas(sentmill, long_job):
    sentmill.use_fresh_interpreters()
    sentmill.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    imports = sentmill(*long_job.quick_command).stderr
    assert "pyarrow.lib" in imports and "pandas.core" not in imports


def test_openvino_telemetry_is_off_outside_ci_and_pytest():
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("CI", "PYTEST", "OPENVINO"))
    }
    script = (
        "import sentmill.jobs.inference.openvino.engine, openvino_telemetry as t; print(t.Telemetry.opted_out_by_env())"
    )
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["True"]
