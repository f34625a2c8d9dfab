"""compose.yaml without a Docker engine: as Compose reads it, and with each service's command run natively."""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import psycopg
import pytest
import redis

from tests.support.services import find_free_port, find_program, get_postgres_process_options, wait_until

ROOT = Path(__file__).parents[2]
PASSWORDS = {f"SENTMILL_{name}_PASSWORD": f"hunter2{name}" for name in ("REDIS", "POSTGRES", "FLOWER")}


def read_compose(variables):
    command = [find_program("docker-compose"), "--env-file", os.devnull, "--profile", "*", "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], "SENTMILL_DATA": str(ROOT / "examples"), **variables}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_no_password_is_built_in_and_nothing_is_published_beyond_loopback():
    for missing in PASSWORDS:
        result = read_compose(PASSWORDS | {missing: ""})
        assert result.returncode and missing in result.stderr
    services = json.loads(read_compose(PASSWORDS).stdout)["services"]
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1"]
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["cli"]
    assert services["gpu-worker"]["profiles"] == ["gpu"]
    assert not {"container_name", "hostname", "ports"} & {*services["cpu-worker"]}  # Any of them prevents --scale.


def test_the_services_score_a_file_with_their_own_commands(sentmill, long_job, tmp_path):
    """Only addresses differ: every server listens on loopback, on a free port."""
    ports = {default_port: str(find_free_port()) for default_port in ("6379", "5432", "5555")}
    replacements = ports | {"@redis:": "@127.0.0.1:", "@postgres:": "@127.0.0.1:", "0.0.0.0": "127.0.0.1"}
    pattern = r"@redis:|@postgres:|0\.0\.0\.0|\b(6379|5432|5555)\b"
    services = json.loads(re.sub(pattern, lambda match: replacements[match[0]], read_compose(PASSWORDS).stdout))[
        "services"
    ]
    assert 'ENTRYPOINT ["sentmill"]' in (ROOT / "Dockerfile").read_text()

    def is_healthy(name):
        _, *command = services[name]["healthcheck"]["test"]
        environment = sentmill.environment | services[name]["environment"]
        environment["PATH"] = os.pathsep.join([str(Path(sentmill.program).parent), environment["PATH"]])
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    with ExitStack() as stack:

        def start_server(name, *addresses, **options):
            assert not is_healthy(name)
            command = [find_program(services[name]["command"][0]), *services[name]["command"][1:], *addresses]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, **options))
            stack.callback(server.send_signal, signal.SIGINT)
            wait_until(lambda: is_healthy(name))

        start_server("redis", "--bind", "127.0.0.1", "--port", ports["6379"], cwd=tmp_path)
        # What the image's entry point does with these variables.
        login, process_options = services["postgres"]["environment"], get_postgres_process_options(stack)
        Path(process_options["cwd"], "password").write_text(login["POSTGRES_PASSWORD"])
        options = ("-U", login["POSTGRES_USER"], "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "-N")
        subprocess.run(
            [find_program("initdb"), "-D", "data", *options], check=True, capture_output=True, **process_options
        )
        start_server("postgres", "-D", "data", "-h", "127.0.0.1", "-p", ports["5432"], "-k", "", **process_options)
        sentmill.environment |= services["cli"]["environment"]
        database = sentmill.environment["SENTMILL_DATABASE_URL"]
        with psycopg.connect(database, dbname="postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {login['POSTGRES_USER']}")

        stack.callback(sentmill.stop_all)
        processes = []
        for name in ("flower", "cpu-worker"):
            assert not is_healthy(name)
            processes.append(sentmill.start(*services[name]["command"], **services[name]["environment"]))
            wait_until(lambda name=name: is_healthy(name))
        sentmill.environment["CUDA_VISIBLE_DEVICES"] = ""
        assert "no GPU" in sentmill(*services["gpu-worker"]["command"], status=2).stderr
        doctor = sentmill(*services["cli"]["command"])
        report = sentmill.run_json(*long_job.quick_command)
        long_job.assert_output_is_correct()

        settings = redis.Redis.from_url(sentmill.environment["SENTMILL_BROKER_URL"]).config_get()
        assert (settings["appendonly"], settings["maxmemory-policy"]) == ("yes", "noeviction")
        with pytest.raises(HTTPError, match="401"):
            urlopen(f"http://127.0.0.1:{ports['5555']}/workers")
        outputs = [
            doctor.stdout,
            sentmill("jobs", "logs", report["id"]).stdout,
            *(process.log.read_text() for process in processes),
        ]
        outputs.append(
            subprocess.run([find_program("pg_dump"), database], capture_output=True, text=True, check=True).stdout
        )
        assert "hunter2" not in "".join(outputs)
