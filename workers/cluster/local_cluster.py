"""Redis, this host's pools and Flower as one foreground group, on loopback."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlsplit

from sentmill.storage.errors import InputError, SentmillError, redact_passwords
from sentmill.storage.permissions import create_directory
from sentmill.storage.workspace import Workspace
from sentmill.workers.cluster.broker import Broker
from sentmill.workers.cluster.flower import is_loopback, is_port_free
from sentmill.workers.execution.attempt import CHECKPOINT_GRACE_SECONDS
from sentmill.workers.execution.hardware import count_cores, count_gpus

_LOOPBACK = "127.0.0.1"
_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = CHECKPOINT_GRACE_SECONDS + 20
# The minimum interval between two starts of a service.
_RESTART_INTERVAL_SECONDS = 10


class _Service:
    def __init__(self, name: str, command: list[str], workspace: Workspace) -> None:
        self.name, self._command, self._workspace = name, command, workspace
        self.start()

    def start(self) -> None:
        settings = self._workspace.settings
        self.process = subprocess.Popen(
            self._command,
            cwd=settings.home,
            env=settings.build_environment(),
            stdin=subprocess.DEVNULL,
            process_group=0,
        )
        self.started_at = time.monotonic()

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def run_local_cluster(
    workspace: Workspace, redis_port: int | None, flower_port: int, log_message: Callable[[str], None]
) -> None:
    """Run the services until interrupted, and restart any that exits."""
    url = f"redis://{_LOOPBACK}:{redis_port}/0" if redis_port else workspace.settings.broker_url
    workspace = Workspace(replace(workspace.settings, broker_url=url or f"redis://{_LOOPBACK}:6379/0"))
    broker = Broker(workspace)
    if not is_port_free(_LOOPBACK, flower_port):
        raise InputError(f"Port {flower_port} is in use. Choose another with --flower-port.")
    runners = workspace.ledger.runners
    services: list[_Service] = []
    with ExitStack() as stack:

        def start(name: str, *command: str) -> None:
            services.append(_Service(name, list(command), workspace))
            stack.callback(services[-1].stop)

        if redis := _build_redis_command(
            broker.url, is_configured=workspace.settings.broker_url == url and not redis_port
        ):
            start("Redis", *redis, "--dir", str(create_directory(workspace.run_directory)))
            _wait_until(lambda: _is_listening(urlsplit(broker.url).port or 6379), services)
        broker.check()
        sentmill = (sys.executable, "-m", "sentmill")
        gpu_cores = count_gpu_pool_cores(count_gpus(), count_cores())
        for pool, cores in {"cpu": count_cores() - gpu_cores, "gpu": gpu_cores}.items():
            if cores:
                start(f"The {pool} worker", *sentmill, "worker", "--pool", pool, "--cores", str(cores))
                _wait_until(
                    lambda: services[-1].process.pid in {runner.pid for runner in runners.list_alive()}, services
                )
        start("Flower", *sentmill, "flower", "--port", str(flower_port))
        _wait_until(lambda: _is_listening(flower_port), services)
        log_message(f"Sentmill is up. Flower is at http://{_LOOPBACK}:{flower_port}. To submit jobs to these workers:")
        log_message(f"export SENTMILL_BROKER_URL={redact_passwords(broker.url)}")
        _supervise_services(services, log_message)


def count_gpu_pool_cores(gpus: int, cores: int) -> int:
    """Return up to 8 cores for each GPU, within half of `cores` unless that leaves a GPU fewer than 2."""
    return min(cores, max(2 * gpus, min(8 * gpus, cores // 2)))


def _build_redis_command(url: str, is_configured: bool) -> list[str] | None:
    """Return the command that starts Redis at `url`, or None if `url` is an external broker."""
    address = urlsplit(url)
    port = address.port or 6379
    if address.scheme != "redis" or address.password or not is_loopback(address.hostname or ""):
        return None
    if not is_port_free(_LOOPBACK, port):
        if is_configured:
            return None
        raise InputError(
            f"Port {port} is in use. Choose another with --redis-port, or set SENTMILL_BROKER_URL to use it."
        )
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise InputError("redis-server is not on PATH. Install it, or set SENTMILL_BROKER_URL to a running Redis.")
    # Persistence is disabled: lost messages are republished from the ledger.
    return [program, "--bind", _LOOPBACK, "--port", str(port), "--save", "", "--logfile", "redis.log"]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_LOOPBACK, port)) == 0


def _wait_until(is_ready: Callable[[], bool], services: list[_Service]) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while not is_ready():
        if services[-1].process.poll() is not None or time.monotonic() > deadline:
            raise SentmillError(f"{services[-1].name} did not start. Run `sentmill doctor` to see why.")
        time.sleep(0.1)


def _supervise_services(services: list[_Service], log_message: Callable[[str], None]) -> None:
    while True:
        time.sleep(0.5)
        for service in services:
            if service.process.poll() is not None and time.monotonic() - service.started_at > _RESTART_INTERVAL_SECONDS:
                log_message(f"{service.name} ended with status {service.process.returncode}; starting it again.")
                service.start()
