"""`worker`, `flower`, `up` and `doctor`."""

import socket
import sys
from contextlib import suppress
from dataclasses import asdict

import click

from sentmill import run_diagnostics
from sentmill.cli import options
from sentmill.cli.printing import print_json, print_table
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.workspace import Workspace
from sentmill.workers.cluster.celery_worker import run_worker
from sentmill.workers.cluster.flower import run_flower
from sentmill.workers.cluster.local_cluster import run_local_cluster
from sentmill.workers.execution.hardware import allocate_devices
from sentmill.workers.execution.heartbeat import list_live_workers

_PORT = click.IntRange(1, 65535)


@click.command()
@click.option("--pool", type=click.Choice(options.POOLS), default="cpu", show_default=True, help="The queue to serve.")
@click.option("--cores", type=click.IntRange(1), help="Cores to use, when the host is shared. Default: all.")
@click.option("--concurrency", type=click.IntRange(1), help="Concurrent steps (cpu pool). Default: one per 8 cores.")
@click.option("--name", help="Its name in Flower. Default: the pool and the process id.")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning"]), default="info", show_default=True)
@click.option("--check", is_flag=True, help="Start no worker; exit with status 0 only if this host has a live one.")
def worker(
    pool: str, cores: int | None, concurrency: int | None, name: str | None, log_level: str, check: bool
) -> None:
    """Run a worker for the cpu or the gpu pool. SIGTERM or Ctrl-C requeues the running steps."""
    if check:
        if not any(runner.host == socket.gethostname() for runner in list_live_workers(Workspace())):
            raise SentmillError("No worker is alive on this host.")
        return
    if pool == "gpu" and concurrency:
        raise InputError("--concurrency is for the cpu pool. Size a gpu worker with --cores and CUDA_VISIBLE_DEVICES.")
    sys.exit(run_worker(Workspace(), pool, allocate_devices(pool, cores, concurrency), name, log_level))


@click.command()
@click.option("--address", default="127.0.0.1", show_default=True, help="Any but loopback needs SENTMILL_FLOWER_AUTH.")
@click.option("--port", type=_PORT, default=5555, show_default=True)
def flower(address: str, port: int) -> None:
    """Monitor workers and steps in a browser."""
    run_flower(Workspace(), address, port)


@click.command()
@click.option("--redis-port", type=_PORT, help="Default: that of SENTMILL_BROKER_URL, or 6379.")
@click.option("--flower-port", type=_PORT, default=5555, show_default=True)
def up(redis_port: int | None, flower_port: int) -> None:
    """Start Redis, this host's pools and Flower, on loopback, until Ctrl-C."""
    with suppress(KeyboardInterrupt):
        run_local_cluster(Workspace(), redis_port, flower_port, click.echo)


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Check the database, store, broker, workers and GPUs. Exit status 1 if any check fails."""
    results = run_diagnostics()
    if as_json:
        print_json([asdict(result) for result in results])
    else:
        print_table(
            ("PART", "STATE", "DETAIL"),
            ((result.part, "ok" if result.ok else "FAULT", result.detail) for result in results),
        )
    sys.exit(not all(result.ok for result in results))
