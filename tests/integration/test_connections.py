"""Connection settings, against real servers: Redis over TLS, Flower's login, and PostgreSQL's options."""

import json
import os
import shutil
import socket
import subprocess
from base64 import b64encode
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import psycopg
import pytest
from sqlalchemy import text

from sentmill.storage.errors import InputError, redact_passwords
from sentmill.storage.payloads import ModelFiles
from sentmill.storage.settings import Settings
from sentmill.storage.workspace import Workspace
from sentmill.workers.cluster.broker import Broker
from tests.support.services import find_free_port, find_program, is_listening, wait_until


@pytest.fixture(scope="module")
def tls_redis(tmp_path_factory):
    """Yield the port of a Redis whose certificate lists only 127.0.0.1, and the directory with `ca.pem`."""
    directory, port = tmp_path_factory.mktemp("tls"), find_free_port()
    request = [
        find_program("openssl"),
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=authority -keyout other.key -out other.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run([*request, *options.split()], cwd=directory, check=True, capture_output=True)
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-cert-file server.pem --tls-key-file server.key"
    command = [find_program("redis-server"), *options.split(), "--tls-auth-clients", "no", "--save", ""]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield port, directory
        finally:
            server.kill()


@pytest.fixture
def open_workspace(tmp_path, monkeypatch):
    def open_with(**settings):
        for name, value in {"home": tmp_path, "config": os.devnull, **settings}.items():
            monkeypatch.setenv(f"SENTMILL_{name.upper()}", str(value))
        return Workspace(Settings.load())

    return open_with


@pytest.mark.parametrize(
    ("host", "query", "expected_error"),
    [
        ("127.0.0.1", "", "CERTIFICATE_VERIFY_FAILED.*ssl_ca_certs="),
        ("127.0.0.1", "?ssl_ca_certs=other.pem", "CERTIFICATE_VERIFY_FAILED"),
        ("localhost", "?ssl_ca_certs=ca.pem", "Hostname mismatch"),
        ("127.0.0.1", "?ssl_ca_certs=missing.pem", "missing.pem, which does not exist"),
        ("127.0.0.1", "?ssl_cert_reqs=yes", "ssl_cert_reqs .* is 'yes'"),
        ("127.0.0.1", "?ssl_ca=ca.pem", "unexpected keyword argument 'ssl_ca'"),
        ("127.0.0.1", "?ssl_ca_certs=ca.pem", None),
        ("127.0.0.1", "?ssl_cert_reqs=CERT_REQUIRED&ssl_ca_certs=ca.pem", None),
        ("localhost", "?ssl_cert_reqs=none", None),
    ],
)
def test_the_brokers_certificate_and_host_name_are_verified(
    tls_redis, open_workspace, monkeypatch, host, query, expected_error
):
    port, directory = tls_redis
    monkeypatch.chdir(directory)
    workspace = open_workspace(broker_url=f"rediss://{host}:{port}/0{query}")
    monkeypatch.chdir(workspace.settings.home)
    if expected_error:
        with pytest.raises(InputError, match=expected_error):
            Broker(workspace).check()
    else:
        with Broker(workspace).check().app.connection_for_write() as connection:
            assert connection.default_channel.client.ping()


def test_key_passwords_in_a_url_are_redacted():
    assert redact_passwords("rediss://h?ssl_password=a postgresql://h?sslpassword=b").count("password=***") == 2


def send_request(url, login=None, method="GET"):
    """Return the status code and the body."""
    headers = {"Authorization": f"Basic {b64encode(login.encode()).decode()}"} if login else {}
    try:
        with urlopen(Request(url, b"" if method == "POST" else None, headers, method=method)) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def test_flower_monitors_a_worker_over_tls_and_cannot_control_it(sentmill, tls_redis):
    redis_port, directory = tls_redis
    shutil.copy(directory / "ca.pem", sentmill.directory)
    sentmill.environment["SENTMILL_BROKER_URL"] = f"rediss://127.0.0.1:{redis_port}/0?ssl_ca_certs=ca.pem"
    login, ports = "admin:first,second:part", (find_free_port(), find_free_port())
    sentmill.start("flower", "--port", ports[0], SENTMILL_FLOWER_AUTH=login, FLOWER_READ_ONLY="false")
    sentmill.start("flower", "--port", ports[1], FLOWER_UNAUTHENTICATED_API="true")
    worker = sentmill.start_worker("--name", "monitored")
    wait_until(lambda: all(map(is_listening, ports)))
    name, urls = f"monitored@{socket.gethostname()}", [f"http://127.0.0.1:{port}" for port in ports]

    logins = (login, "admin:first", "second:part", None)
    assert [send_request(f"{urls[0]}/workers", candidate)[0] for candidate in logins] == [200, 401, 401, 401]
    for url in urls:
        wait_until(lambda url=url: send_request(f"{url}/worker/{name}", login)[0] == 200)
        assert "Shut Down" not in send_request(f"{url}/worker/{name}", login)[1].title()
        for path in (
            *(f"worker/{action}/{name}" for action in ("shutdown", "pool/restart", "queue/cancel-consumer")),
            *(f"task/{action}/sentmill.step" for action in ("revoke", "abort", "apply", "async-apply", "send-task")),
        ):
            assert send_request(f"{url}/api/{path}", login, "POST")[0] == 403
        queues = json.loads(send_request(f"{url}/api/queues/length", login)[1])["active_queues"]
        assert queues == [{"name": "cpu", "messages": 0}]
    assert worker.poll() is None


@pytest.mark.parametrize("command", ["worker", "flower"])
def test_services_refuse_an_untrusted_certificate(sentmill, tls_redis, command):
    sentmill.environment["SENTMILL_BROKER_URL"] = f"rediss://127.0.0.1:{tls_redis[0]}/0"
    options = ("--port", find_free_port()) if command == "flower" else ()
    assert "CERTIFICATE_VERIFY_FAILED" in sentmill.run_in_process(command, *options, status=2)


def test_a_flower_login_that_flower_cannot_compare_is_refused(sentmill):
    sentmill.environment["SENTMILL_FLOWER_AUTH"] = "admin:pässword"
    assert "non-ASCII" in sentmill.run_in_process("flower", status=2)


def get_idle_timeout(workspace):
    with workspace.ledger.database.begin_read() as session:
        return session.scalar(text("SHOW idle_in_transaction_session_timeout"))


def test_postgresql_options_are_kept(new_postgres_database, open_workspace, monkeypatch):
    url = new_postgres_database()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE SCHEMA first; CREATE SCHEMA second")
        first = open_workspace(database_url=f"{url}?options=-csearch_path%3Dfirst")
        first.ledger.models.add("m", ModelFiles("models/m", {}), {})
        assert [get_idle_timeout(first) for _ in range(2)] == ["20s", "20s"]
        with monkeypatch.context() as patch:
            patch.setenv("PGOPTIONS", "-c search_path=second -c idle_in_transaction_session_timeout=5s")
            second = open_workspace(database_url=url)
            assert (second.ledger.models.list_versions(), get_idle_timeout(second)) == ([], "5s")
        schemas = connection.execute("SELECT schemaname FROM pg_tables WHERE tablename = 'jobs' ORDER BY 1")
        assert schemas.fetchall() == [("first",), ("second",)]


def test_a_ledger_can_be_moved_to_the_schema_that_its_url_names(new_postgres_database, open_workspace):
    url = new_postgres_database()
    open_workspace(database_url=url).ledger.models.add("m", ModelFiles("models/m", {}), {})
    with psycopg.connect(url) as connection:
        connection.execute("CREATE SCHEMA sentmill")
        for table in ("jobs", "steps", "events", "runners", "models", "alembic_version"):
            connection.execute(f"ALTER TABLE public.{table} SET SCHEMA sentmill")
    models = open_workspace(database_url=f"{url}?options=-csearch_path%3Dsentmill").ledger.models
    assert models.add("m", ModelFiles("models/m", {}), {}).label == "m:2"
