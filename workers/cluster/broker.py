"""Celery on Redis. Messages carry only step ids; the ledger is the source of truth for step state."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from celery import Celery
from kombu.exceptions import KombuError
from kombu.utils.url import parse_url

from sentmill.jobs.lifecycle.cleanup import clean_up_finished_jobs
from sentmill.jobs.lifecycle.dependencies import resolve_dependencies
from sentmill.storage.errors import InputError, redact_passwords, summarize_error
from sentmill.storage.ledger.dispatch import reserve_messages, reset_lost_messages
from sentmill.storage.ledger.schema import RUNNABLE, Priority
from sentmill.storage.liveness import find_responsive_runner_ids
from sentmill.storage.workspace import Workspace
from sentmill.workers.execution.heartbeat import logger, reap_dead_runners

TASK_NAME = "sentmill.step"

# Redis keeps a list for each of 0, 3, 6 and 9, and workers read the lowest first.
_MESSAGE_PRIORITIES: dict[str, int] = {Priority.HIGH: 0, Priority.NORMAL: 3, Priority.LOW: 6}
_TLS_DEFAULTS = {"ssl_cert_reqs": "required", "ssl_check_hostname": True}
_CONFIGURATION = {
    "accept_content": ["json"],
    "task_serializer": "json",
    "task_ignore_result": True,
    # A message is acknowledged on receipt. Redis would deliver an unacknowledged one again after an hour,
    # however healthy its worker; leases in the ledger do the recovery instead.
    "task_acks_late": False,
    "worker_disable_prefetch": True,
    "worker_prefetch_multiplier": 1,
    "worker_cancel_long_running_tasks_on_connection_loss": False,
    "broker_connection_retry_on_startup": True,
    "broker_connection_max_retries": None,
    "broker_transport_options": {
        "socket_timeout": 10,
        "socket_connect_timeout": 5,
        "socket_keepalive": True,
        "health_check_interval": 10,
    },
    # A publish that fails is repeated by the reconciler.
    "task_publish_retry": False,
    "worker_send_task_events": True,
    "task_send_sent_event": False,
}


def _split_tls_options(url: str) -> tuple[str, dict[str, Any] | None]:
    """Return `url` without its `ssl_*` parameters, and those as `broker_use_ssl`, with verification on by default.

    Given no such options, kombu accepts any certificate. Flower reads them from `broker_use_ssl` only.
    """
    try:
        tls_options = parse_url(url).get("ssl", {})
    except KeyError as error:
        raise InputError(f"ssl_cert_reqs in SENTMILL_BROKER_URL is {error}. Remove it, or use required.") from None
    except ValueError as error:
        raise InputError(f"SENTMILL_BROKER_URL is not a valid URL: {summarize_error(error)}.") from None
    if not tls_options and not url.startswith("rediss://"):
        return url, None
    for name in ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"):
        if name in tls_options and not Path(tls_options[name]).exists():
            raise InputError(f"{name} in SENTMILL_BROKER_URL is {tls_options[name]}, which does not exist.")
    address, _, query = url.partition("?")
    query = urlencode([(name, value) for name, value in parse_qsl(query) if name not in tls_options])
    return f"{address}?{query}".removesuffix("?"), _TLS_DEFAULTS | tls_options


class Broker:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        url = workspace.settings.broker_url
        if url is None:
            raise InputError("No broker is set. Set SENTMILL_BROKER_URL to a Redis URL, or run `sentmill up`.")
        if not url.startswith(("redis://", "rediss://", "redis+socket://")):
            raise InputError(
                f"The broker {redact_passwords(url)} is not Redis. Set SENTMILL_BROKER_URL to redis://HOST:PORT/0."
            )
        self.url = url
        self.app = Celery("sentmill", set_as_current=False, fixups=[])
        url, tls_options = _split_tls_options(url)
        # The read and write URLs override CELERY_BROKER_URL, which another program on the host may have set.
        self.app.conf.update(
            _CONFIGURATION, broker_url=url, broker_read_url=url, broker_write_url=url, broker_use_ssl=tls_options
        )

    def check(self) -> "Broker":
        try:
            with self.app.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
        except (KombuError, OSError, TypeError, ValueError) as error:  # TypeError: an unknown URL parameter.
            hint = "Start Redis there (`sentmill up` does), or unset SENTMILL_BROKER_URL to run without one."
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                hint = (
                    "Use a host name that its certificate lists, "
                    "and for a private CA add ?ssl_ca_certs=/path/to/ca.pem to SENTMILL_BROKER_URL."
                )
            cause = summarize_error(error).rstrip(".")
            raise InputError(f"Cannot reach the broker {redact_passwords(self.url)}: {cause}. {hint}") from error
        return self

    def dispatch(self, job_id: str, slots: Mapping[str, int] | None = None) -> None:
        """Publish the job's ready steps, at most one per worker slot."""
        ledger = self._workspace.ledger
        for job, step in reserve_messages(ledger.database, job_id, slots or ledger.runners.count_slots_by_pool()):
            try:
                self.app.send_task(
                    TASK_NAME,
                    [step.id],
                    queue=step.pool,
                    priority=_MESSAGE_PRIORITIES[job.priority],
                    shadow=f"{job.kind}: {step.name}",
                    argsrepr=f"job {job.id}, {step.label}" + (f", {step.rows:,} rows" if step.rows else ""),
                )
            except Exception as error:  # kombu does not wrap the Redis client's errors.
                logger.warning("Will publish %s of job %s again: %s", step.label, job.id, summarize_error(error))
                hint = "The job continues automatically once Redis is reachable."
                ledger.jobs.log_once(job.id, f"Job {job.id} is waiting: {self.url} cannot be reached. {hint}")

    def reconcile(self) -> None:
        """Republish the steps that lost their worker or message. Every worker runs this; there is no leader."""
        ledger = self._workspace.ledger
        reap_dead_runners(self._workspace)
        resolve_dependencies(self._workspace)
        ledger.jobs.requeue_deliveries(find_responsive_runner_ids(self._workspace))
        slots = ledger.runners.count_slots_by_pool()
        reset_lost_messages(ledger.database, slots)
        for job in reversed(ledger.jobs.list_newest(states=RUNNABLE)):
            if job.on_cluster:
                self.dispatch(job.id, slots)
        clean_up_finished_jobs(self._workspace)
