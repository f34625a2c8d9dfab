"""Objects in an S3 bucket. Credentials and the endpoint come from the AWS environment variables and files."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fsspec

from sentmill.storage.errors import InputError, summarize_error
from sentmill.storage.remote.connector import Connector, OutputState, Snapshot, WriteRequest
from sentmill.storage.remote.locations import Location
from sentmill.storage.tables.writing import WrittenFile

_MIN_PART_BYTES = 16 << 20
_MAX_PART_COUNT = 10_000
# User metadata that identifies an upload. Unlike the ETag, it is known before the object appears.
_UPLOAD_KEY = "sentmill-upload"


class ObjectConnector(Connector):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._bucket, _, self._key = location.url.removeprefix("s3://").partition("/")
        try:
            # A cached instance would keep the credentials of an earlier call.
            self._files = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
        except ImportError:
            raise InputError(f"{location.url} needs s3fs. Install Sentmill with its [s3] extra.") from None

    def create_snapshot(self, directory: Path) -> Snapshot:
        with self._translate_errors("read"):
            etags = self._read_etags()
            if self._key in etags:
                path = directory / self.location.file_name
                paths = {self._key: path}
            else:
                path = directory / "objects"
                paths = {key: path / key.removeprefix(self._get_prefix()) for key in etags}
            if not paths:
                raise InputError(f"There is no object or prefix {self.location.url}. Check the bucket and the key.")
            for key, target in paths.items():
                if {"", ".", ".."} & set(key.split("/")):
                    raise InputError(f"The key {key!r} in s3://{self._bucket} is not a valid file path. Rename it.")
                target.parent.mkdir(parents=True, exist_ok=True)
                self._files.get_file(f"{self._bucket}/{key}", str(target))
            # A large object is read in several requests, which may have returned parts of different versions.
            if changed := etags.items() - self._read_etags().items():
                raise InputError(
                    f"s3://{self._bucket}/{min(changed)[0]} changed while it was read. Submit the job again."
                )
        return Snapshot(path, [f"s3://{self._bucket}/{key}" for key in paths])

    def get_output_state(self) -> OutputState:
        if not self.location.file_name or not self._key:
            raise InputError(f"{self.location.url} is a prefix. Give -o an object's name, such as s3://BUCKET/out.csv.")
        with self._translate_errors("write"):
            version = _get_version(self._read_metadata())
            return OutputState(self._files.s3.meta.endpoint_url, self.location.url, version)

    def check_writable(self) -> None:
        with self._translate_errors("write"):
            self._abort_upload(self._call("create_multipart_upload")["UploadId"])

    def write(self, request: WriteRequest) -> WrittenFile:
        with TemporaryDirectory() as directory, self._translate_errors("write"):
            written = request.results.write_file(path := Path(directory, "output"))
            size, token = path.stat().st_size, secrets.token_hex(16)
            upload_id = self._call("create_multipart_upload", Metadata={_UPLOAD_KEY: token})["UploadId"]
            try:
                parts = list(self._upload_parts(path, size, upload_id))
                metadata = self._read_metadata()
                request.check_replaced(_get_version(metadata))
                request.before_commit(version := f"{size}:{token}")
                condition = {"IfMatch": metadata["ETag"]} if metadata else {"IfNoneMatch": "*"}
                self._call(
                    "complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts}, **condition
                )
            except BaseException:
                self._abort_upload(upload_id)
                raise
        return replace(written, checksum=version)

    def _upload_parts(self, path: Path, size: int, upload_id: str) -> Iterator[dict[str, Any]]:
        part_bytes = max(_MIN_PART_BYTES, size // _MAX_PART_COUNT + 1)
        with path.open("rb") as file:
            for number, _ in enumerate(range(0, max(size, 1), part_bytes), start=1):
                part = self._call("upload_part", UploadId=upload_id, PartNumber=number, Body=file.read(part_bytes))
                yield {"PartNumber": number, "ETag": part["ETag"]}

    def _abort_upload(self, upload_id: str) -> None:
        with suppress(Exception):  # Aborting needs a permission of its own, and an incomplete upload is invisible.
            self._call("abort_multipart_upload", UploadId=upload_id)

    def _read_etags(self) -> dict[str, str]:
        """Return the ETag of the object, or else of each object under the prefix, by key."""
        if self._key and not self._key.endswith("/") and (metadata := self._read_metadata()):
            return {self._key: metadata["ETag"]}
        prefix = self._get_prefix()
        entries = self._files.find(f"{self._bucket}/{prefix}", detail=True)
        etags = {name.partition("/")[2]: entry.get("ETag", "") for name, entry in entries.items()}
        return {key: etag for key, etag in etags.items() if key.startswith(prefix) and not key.endswith("/")}

    def _get_prefix(self) -> str:
        return f"{self._key.rstrip('/')}/".lstrip("/")

    def _read_metadata(self) -> dict[str, Any] | None:
        try:
            return self._call("head_object")
        except FileNotFoundError:
            return None

    def _call(self, method: str, **parameters: Any) -> Any:
        return self._files.call_s3(method, Bucket=self._bucket, Key=self._key, **parameters)

    @contextmanager
    def _translate_errors(self, verb: str) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, NoCredentialsError  # Installed with s3fs.

        try:
            yield
        except (OSError, BotoCoreError) as error:
            if isinstance(error, PermissionError | NoCredentialsError):
                hint = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and the bucket's policy"
            elif isinstance(error, FileNotFoundError):
                hint = "Check the bucket's name, or create it"
            else:
                hint = "Check that the server is running, and AWS_ENDPOINT_URL"
            cause = summarize_error(error).rstrip(".")
            raise InputError(f"Cannot {verb} {self.location.url}: {cause}. {hint}.") from error


def _get_version(metadata: dict[str, Any] | None) -> str | None:
    if metadata is None:
        return None
    user_metadata = {name.lower(): value for name, value in metadata["Metadata"].items()}
    return f"{metadata['ContentLength']}:{user_metadata.get(_UPLOAD_KEY, metadata['ETag'])}"
