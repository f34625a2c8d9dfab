"""Models from the Hugging Face Hub, without their pickles, code or exports to other runtimes."""

import time
from functools import cache, partial
from pathlib import Path
from typing import Any

from sentmill.jobs.models.files import list_download_patterns
from sentmill.storage.errors import InputError, summarize_error

_IGNORE_PATTERNS = ["onnx/*", "openvino/*", "coreml/*", "checkpoint-*/*", "eval/*", "results/*"]
_REQUEST_TIMEOUT_SECONDS = 10.0
_LATEST_SNAPSHOT_TTL_SECONDS = 300
# For each repository, its latest snapshot and the monotonic time at which that expires.
_latest_snapshots: dict[str, tuple[Path, float]] = {}


def download_model(repository: str, revision: str | None = None) -> Path:
    """Return the snapshot's directory, which is named after its commit. A recent result is reused without a request."""
    snapshot, expiry_time = _latest_snapshots.get(repository, (None, 0.0))
    if snapshot and snapshot.is_dir() and (snapshot.name == revision if revision else time.monotonic() < expiry_time):
        return snapshot
    snapshot = _download_snapshot(repository, revision)
    if revision is None:
        _latest_snapshots[repository] = snapshot, time.monotonic() + _LATEST_SNAPSHOT_TTL_SECONDS
    return snapshot


def _download_snapshot(repository: str, revision: str | None) -> Path:
    from huggingface_hub import constants, get_session, snapshot_download
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    if _set_default_timeout not in (request_hooks := get_session().event_hooks["request"]):
        request_hooks.append(_set_default_timeout)

    class SlowDownloadBar(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    fetch_snapshot = partial(
        snapshot_download,
        repository,
        revision=revision,
        allow_patterns=list_download_patterns(),
        ignore_patterns=_IGNORE_PATTERNS,
        tqdm_class=SlowDownloadBar,
    )
    try:
        directory = fetch_snapshot(
            local_files_only=revision is not None and _is_listing_unavailable(repository, revision)
        )
    except HFValidationError:
        raise _create_unknown_model_error(repository, "it is not a Hugging Face id") from None
    except LocalEntryNotFoundError as error:
        cause = summarize_error(error.__cause__ or error).rstrip(". ")
        hint = "check the network, HF_ENDPOINT and HF_HUB_OFFLINE"
        raise _create_unknown_model_error(
            repository, f"not cached, and {constants.ENDPOINT} is unavailable ({cause}; {hint})"
        ) from error
    except Exception as error:  # The client passes on its HTTP library's errors as they are.
        raise _create_unknown_model_error(
            repository, f"its download from Hugging Face failed ({summarize_error(error).rstrip('. ')})"
        ) from error
    return Path(directory)


@cache
def download_pinned(repository: str, revision: str) -> Path:
    try:
        return download_model(repository, revision)
    except InputError as error:
        # The download succeeded at submission, so the failure is probably transient and can be retried.
        cause = summarize_error(error.__cause__ or error)
        raise ConnectionError(f"this host cannot download {repository} ({cause})") from error


def _is_listing_unavailable(repository: str, revision: str) -> bool:
    """Return whether the file listing is uncached and the Hub unreachable.

    This sends one request, whereas `snapshot_download` retries for over a minute.
    """
    from huggingface_hub import HfApi, get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError

    try:
        try:
            get_cached_repo_tree(repository, revision=revision)
        except CachedRepoTreeNotFoundError:
            HfApi().model_info(repository, revision=revision)
    except HfHubHTTPError:  # The Hub has answered, and the download reports its status.
        return False
    except Exception:  # The client passes on its HTTP library's errors as they are.
        return True
    return False


def _set_default_timeout(request: Any) -> None:
    """Add a timeout to `request`.

    `snapshot_download` sets none on metadata requests, and falls back to the cache when one expires.
    """
    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: seconds or _REQUEST_TIMEOUT_SECONDS for phase, seconds in timeouts.items()}


def _create_unknown_model_error(name: str, reason: str) -> InputError:
    return InputError(
        f"Cannot find the model {name!r}: it is not registered, not a directory, and {reason}. "
        "Check the name against `sentmill models list`, or give a full id such as owner/model."
    )
