"""Select the steps to publish. Each job gets at most one message per worker slot, so jobs share the pools."""

from collections import Counter
from collections.abc import Mapping

from sqlalchemy import func, select, update

from sentmill.storage.ledger.database import Database
from sentmill.storage.ledger.schema import RUNNABLE, Job, Now, Step, StepState
from sentmill.storage.ledger.steps import LARGEST_FIRST, is_ready

# An idle worker receives a message in about a second. One pending this long while a slot is idle is lost.
MESSAGE_TIMEOUT_SECONDS = 5


def reserve_messages(database: Database, job_id: str, slots: Mapping[str, int]) -> list[tuple[Job, Step]]:
    """Record the pool of each step that should be published now. The caller publishes after this commits."""
    with database.begin_write() as session:
        job = session.get(Job, job_id, with_for_update=True)
        if job is None or not job.on_cluster or job.state not in RUNNABLE:
            return []
        in_flight = select(Step.pool).where(Step.job_id == job_id, Step.state != StepState.DONE, Step.pool.is_not(None))
        used_slots = Counter(session.scalars(in_flight))
        free_slots = [pool for pool in job.pools for _ in range(slots.get(pool, 0) - used_slots[pool])]
        unpublished = select(Step).join(Job).where(Job.id == job_id, Step.pool.is_(None), *is_ready())
        steps = session.scalars(unpublished.order_by(*LARGEST_FIRST).limit(len(free_slots))).all()
        for step, pool in zip(steps, free_slots, strict=False):
            step.pool, step.published_at = pool, session.scalar(select(Now()))
        return [(job, step) for step in steps]


def reset_lost_messages(database: Database, slots: Mapping[str, int]) -> None:
    """Make steps publishable again if their message is overdue, or went to a pool that has no worker left."""
    with database.begin_read() as session:
        running = select(Step.pool, func.sum(Step.slots)).where(Step.state == StepState.RUNNING).group_by(Step.pool)
        busy_slots = dict(session.execute(running).all())
        full_pools = [pool for pool, count in slots.items() if busy_slots.get(pool, 0) >= count]
        is_lost = (
            Step.state == StepState.PENDING,
            Step.published_at < Now() - MESSAGE_TIMEOUT_SECONDS,
            Step.pool.not_in(full_pools),
        )
        step_ids = session.scalars(select(Step.id).where(*is_lost)).all()
    for step_id in step_ids:
        with database.begin_write() as session:
            session.execute(update(Step).where(Step.id == step_id, *is_lost).values(pool=None, published_at=None))
