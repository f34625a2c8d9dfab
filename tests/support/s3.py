"""A real S3 server, SeaweedFS, on loopback."""

import json
import subprocess
from contextlib import contextmanager, suppress

import s3fs

from tests.support.services import find_free_port, find_program, wait_until

KEY, SECRET = "tester", "hunter2"


@contextmanager
def run_s3_server(directory):
    """Yield a client, and the environment variables that restrict Sentmill to the same empty bucket."""
    directory.mkdir()
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{component}.port{suffix}": find_free_port()
        for component in ("master", "volume", "filer", "s3")
        for suffix in ("", ".grpc")
    }
    options = ports | {"dir": ".", "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", "s3.config": "s3.json"}
    options |= {"s3.port.iceberg": 0, "master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 20}
    options |= {"volume.minFreeSpace": "100MiB", "filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    command = [find_program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]
    client = s3fs.S3FileSystem(endpoint_url=endpoint, key=KEY, secret=SECRET, use_listings_cache=False)

    def has_bucket():
        with suppress(Exception):  # Each server component raises a different error until it is ready.
            client.makedirs("bucket", exist_ok=True)
            client.pipe("bucket/probe", b"up")
            client.rm("bucket/probe")
            return True

    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(has_bucket)
            yield (
                client,
                {
                    "SENTMILL_STORAGE_URL": "s3://bucket/sentmill",
                    "AWS_ENDPOINT_URL": endpoint,
                    "AWS_ENDPOINT_URL_S3": endpoint,
                    "AWS_ACCESS_KEY_ID": KEY,
                    "AWS_SECRET_ACCESS_KEY": SECRET,
                },
            )
        finally:
            server.kill()
