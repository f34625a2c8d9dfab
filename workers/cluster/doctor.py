"""Check each component that a job depends on, and report how to repair it."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from sentmill.jobs.inference.device import has_nvidia_driver
from sentmill.storage.errors import SentmillError, redact_passwords, summarize_error
from sentmill.storage.workspace import SHARING_HINT, Workspace
from sentmill.workers.cluster.broker import Broker
from sentmill.workers.execution.hardware import count_cores, count_gpus
from sentmill.workers.execution.heartbeat import list_live_workers


@dataclass(frozen=True)
class CheckResult:
    part: str
    ok: bool
    detail: str


def run_checks(workspace: Workspace) -> list[CheckResult]:
    checks: dict[str, Callable[[Workspace], str]] = {
        "database": _check_database,
        "store": _check_store,
        "broker": _check_broker,
        "workers": _check_workers,
        "gpus": _check_gpus,
    }
    results = []
    for component, check in checks.items():
        try:
            results.append(CheckResult(component, True, redact_passwords(check(workspace))))
        except SentmillError as error:
            results.append(CheckResult(component, False, redact_passwords(str(error))))
    return results


def _check_database(workspace: Workspace) -> str:
    try:
        workspace.ledger.runners.remove([])
    except SentmillError:
        raise
    except Exception as error:
        raise SentmillError(
            f"Cannot write to {workspace.settings.database_url}: {summarize_error(error)}. Grant write access."
        ) from error
    path = workspace.settings.database_path
    access = _describe_access(path, path.stat()) if path else ""
    return f"{workspace.settings.database_url} is up to date and writable.{access}"


def _check_store(workspace: Workspace) -> str:
    store, url, directory = workspace.store, workspace.settings.storage_url, workspace.settings.store_directory
    try:
        with TemporaryDirectory() as scratch:
            probe = Path(scratch, "probe")
            probe.write_text(prefix := f"jobs/{secrets.token_hex(5)}")
            store.get(store.put(probe, f"{prefix}/probe"), Path(scratch))
            status = (directory / prefix).stat() if directory else None
            store.remove(prefix)
    except Exception as error:  # Each fsspec back end has errors of its own.
        raise SentmillError(
            f"Cannot write and read back a file in {url}: {summarize_error(error)}. "
            "Check its permissions and free space, or correct SENTMILL_STORAGE_URL."
            + (f" {SHARING_HINT}" if directory and isinstance(error, PermissionError) else "")
        ) from error
    if directory is None or status is None:
        return f"{url} is writable."
    free_gigabytes = shutil.disk_usage(directory).free / 1e9
    return f"{url} is writable, with {free_gigabytes:,.1f} GB free.{_describe_access(directory, status)}"


def _describe_access(path: Path, status: os.stat_result) -> str:
    """Raise `SentmillError` if `status`, of Sentmill's data at `path`, lets all users read it."""
    if status.st_mode & stat.S_IROTH:
        raise SentmillError(
            f"All users of this host can read {path}, and Sentmill could not change that. "
            "Run `sentmill doctor` as its owner, or use a file system that supports permissions."
        )
    return f" It is shared with group {status.st_gid}." if status.st_mode & stat.S_IRGRP else " It is private."


def _check_broker(workspace: Workspace) -> str:
    if workspace.settings.broker_url is None:
        return "None is set, so commands run their own jobs. `sentmill up` starts a broker and workers."
    return f"{Broker(workspace).check().url} answers."


def _check_workers(workspace: Workspace) -> str:
    if workspace.settings.broker_url is None:
        return f"None is needed: jobs run on this host's {count_cores()} cores, or its GPUs."
    try:
        workers = list_live_workers(workspace)
    except SentmillError:
        raise SentmillError("Workers are listed in the database. Repair that first.") from None
    if not workers:
        raise SentmillError("None is running. Start one with `sentmill worker --pool cpu` and these same settings.")
    return (
        "; ".join(f"{worker.pool} on {worker.host} (pid {worker.pid}, {worker.slots} at once)" for worker in workers)
        + "."
    )


def _check_gpus(_: Workspace) -> str:
    if count_gpus():
        return f"torch can use {count_gpus()}."
    if has_nvidia_driver():
        return (
            "An NVIDIA driver is installed, but torch can use no GPU, so this host uses its CPU. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and install a CUDA build of torch with kernels for this GPU: "
            "recent builds drop old compute capabilities."
        )
    return "None, so this host uses its CPU. A GPU needs an NVIDIA driver and a CUDA build of torch."
