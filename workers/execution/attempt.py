"""One attempt at a step: its lease, its progress and its calls to child processes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy.exc import OperationalError

from sentmill.jobs.core.calls import ChildFunction, RequestT, ResultT, StepRequest
from sentmill.jobs.core.progress import CheckpointSaved, Event, Heartbeat
from sentmill.jobs.core.workflow import Delivery, PlanT, SpecT, StepContext, Workflow
from sentmill.jobs.lifecycle import delivery
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.ledger.steps import LostStepError
from sentmill.storage.payloads import Progress
from sentmill.workers.execution.heartbeat import WorkerRegistration, run_periodically
from sentmill.workers.execution.messages import CheckpointRequest
from sentmill.workers.execution.slots import Slots
from sentmill.workers.execution.supervisor import ChildProcess, call_children

# The time allowed for a stopping training step to save a checkpoint.
CHECKPOINT_GRACE_SECONDS = 30
# A larger model gets exclusive use of a GPU: copies might not fit, and one child saturates the GPU.
_MAX_SHARED_MODEL_BYTES = 500_000_000


class StoppingError(Exception):
    pass


class Attempt:
    """The `StepExecutor` of one attempt."""

    def __init__(
        self,
        registration: WorkerRegistration,
        slots: Slots,
        acquired_slots: list[ChildProcess],
        stopping: threading.Event,
        job: Job,
        step: Step,
    ) -> None:
        self._registration = registration
        self._slots = slots
        self._acquired_slots = acquired_slots
        self._stopping = stopping
        self._job, self._step = job, step
        self._settings = registration.workspace.settings
        self._lease_deadline = time.monotonic() + self._settings.lease_seconds
        self._progress = Progress()
        self._checkpoint_deadline: float | None = None

    @contextmanager
    def run(self, workflow: Workflow[SpecT, PlanT]) -> Iterator[StepContext[SpecT, PlanT]]:
        """Yield the step's context, and renew its lease and record its progress while the block runs."""
        with (
            self._registration.create_scratch_directory(self._step) as scratch,
            run_periodically(self._send_heartbeat, min(1, self._settings.lease_seconds / 4)),
        ):
            spec, plan = workflow.parse_spec(self._job), workflow.parse_plan(self._job)
            yield StepContext(self._registration.workspace, self._job, spec, plan, self._step, Path(scratch), self)

    def _send_heartbeat(self) -> None:
        steps = self._registration.workspace.ledger.steps
        is_renewed = steps.renew(self._step, self._progress, slots=max(1, len(self._acquired_slots)))
        self._lease_deadline = time.monotonic() + self._settings.lease_seconds if is_renewed else 0

    def release_child(self) -> None:
        self._slots.release(self._acquired_slots)

    def check_alive(self) -> None:
        if self._stopping.is_set() and self._checkpoint_deadline is None:
            raise StoppingError
        if self._checkpoint_deadline is not None and time.monotonic() > self._checkpoint_deadline:
            raise StoppingError
        if 0 < self._lease_deadline < time.monotonic():
            # This process was suspended or starved, but the step is lost only if the ledger has reassigned it.
            with suppress(OperationalError):
                self._send_heartbeat()
        if time.monotonic() > self._lease_deadline:
            raise LostStepError

    def deliver_output(self) -> Delivery | None:
        workspace, job = self._registration.workspace, self._job
        if job.destination and delivery.is_output_writer(workspace, job, self._step.runner_id):
            return delivery.deliver_output(workspace, job, job.destination, self.check_alive)
        return None

    def call_child(
        self,
        function: ChildFunction[RequestT, ResultT],
        request: RequestT,
        on_event: Callable[[Event], None] | None = None,
        rank_count: int | None = None,
    ) -> ResultT:
        if rank_count:
            with self._slots.start_ranks(self._acquired_slots, rank_count, self.check_alive) as ranks:
                return self._call(ranks, function, request, on_event)
        if self._acquired_slots[0].device.is_gpu and _measure_model_bytes(request) > _MAX_SHARED_MODEL_BYTES:
            self._slots.reserve_devices(self._acquired_slots, 1, self.check_alive)
        return self._call(self._acquired_slots[:1], function, request, on_event)

    def _call(
        self,
        children: list[ChildProcess],
        function: ChildFunction[RequestT, ResultT],
        request: RequestT,
        on_event: Callable[[Event], None] | None,
    ) -> ResultT:
        def on_message(message: Event | Heartbeat) -> None:
            if isinstance(message, Heartbeat):
                self._progress = message.progress or self._progress
            elif on_event:
                on_event(message)
                if self._checkpoint_deadline and isinstance(message, CheckpointSaved):
                    raise StoppingError

        def check_stopping() -> None:
            is_training = self._progress.steps > 0
            if self._stopping.is_set() and is_training and self._checkpoint_deadline is None:
                self._checkpoint_deadline = time.monotonic() + CHECKPOINT_GRACE_SECONDS
                children[0].send(CheckpointRequest())
            self.check_alive()

        return call_children(children, function, request, on_message, check_stopping, self._settings.hang_seconds)


def _measure_model_bytes(request: object) -> int:
    directories = [model.directory for model in request.models.values()] if isinstance(request, StepRequest) else []
    return sum(path.stat().st_size for directory in directories for path in directory.rglob("*.safetensors"))
