"""Run jobs under a seeded series of faults, and compare each with a fault-free baseline."""

import time
from collections import deque
from dataclasses import dataclass

from sentmill.storage.ledger.schema import StepState
from tests.faults import faults


@dataclass(frozen=True)
class FaultInjection:
    job: str
    fault: str
    # The time until every step in progress had advanced. None at a job's start or end.
    recovery_seconds: float | None = None


class Campaign:
    def __init__(self, cluster, tiny_models, on_injection=lambda _: None):
        self._cluster, self._tiny_models, self._on_injection = cluster, tiny_models, on_injection
        self._baselines = {}
        self.injections = []
        self.jobs = 0

    def run_round(self, kind, opening_failpoint, midway_faults: deque, closing_failpoint):
        """Run one job, and inject faults from `midway_faults` while it has enough work left."""
        cluster = self._cluster
        if kind not in self._baselines:
            self._baselines[kind] = kind(cluster, self._tiny_models)
            self._baselines[kind].submit()
            self._baselines[kind].finish()
        round = kind(cluster, self._tiny_models, detach=cluster.rng.random() < 0.5)
        try:
            self._start_round(round, opening_failpoint)
            cluster.controls.block_step(next((step.id for step in round.list_steps() if step.name == "merge"), None))
            while midway_faults and round.can_inject_fault():
                self._inject_fault(round, midway_faults.popleft())
            faults.prepare_failpoint(closing_failpoint, round)
            cluster.controls.arm(closing_failpoint)
            round.finish()
            cluster.wait_until(lambda: not cluster.controls.is_armed(closing_failpoint), 20)
            self._record_injection(round, f"kill {closing_failpoint}")
            round.assert_equals(self._baselines[kind])
        except Exception as error:
            events = cluster.ledger.jobs.list_events(round.job.id)[-25:] if round.job else []
            error.add_note("\n".join([*map(str, self.injections[-3:]), *(event.message for event in events)]))
            raise
        self.jobs += 1

    def _start_round(self, round, failpoint):
        self._cluster.controls.set_delay(round.delay_seconds)
        self._cluster.controls.arm(failpoint)
        round.submit()
        # A submitter has nothing to publish while no worker is alive, or if a worker reconciles first.
        self._cluster.wait_until(
            lambda: not self._cluster.controls.is_armed(failpoint) or (round.job and round.is_in_progress())
        )
        if self._cluster.controls.disarm(failpoint):
            return
        self._record_injection(round, f"kill {failpoint}")
        if failpoint.startswith("submitter"):
            round.submitter.wait()
            if round.job is None or round.job.state == "staging":
                round.submit()
        self._cluster.wait_until(lambda: round.job and round.is_in_progress())

    def _inject_fault(self, round, name):
        if round.detach and "--detach" in round.submitter.args:
            round.submitter.wait()
        time.sleep(self._cluster.rng.random())
        faults.MIDWAY_FAULTS[type(round)][name](round)
        injected_at = time.monotonic()
        previous_progress = self._cluster.wait_until(lambda: _get_step_progress(round))
        affected_step_ids = [step.id for step in round.list_steps() if step.state != StepState.DONE and step.attempts]

        def has_recovered():
            assert round.job.state != "failed", round.job.error
            progress = _get_step_progress(round)
            has_advanced = progress != previous_progress or round.job.rows_done == round.job.rows_read
            return has_advanced and all(
                progress[step] != previous_progress[step] or progress[step][0] for step in affected_step_ids
            )

        self._cluster.wait_until(has_recovered)
        self._record_injection(round, name, time.monotonic() - injected_at)

    def _record_injection(self, round, fault, seconds=None):
        self.injections.append(FaultInjection(type(round).__name__.removesuffix("Round").lower(), fault, seconds))
        self._on_injection(self.injections[-1])


def _get_step_progress(round):
    """Return whether each step is done, and its checkpoint."""
    return {step.id: (step.state == StepState.DONE, step.output.checkpoint) for step in round.list_steps()}
