"""Runner leases: of workers, and of clients that run or wait for a job."""

from collections import Counter
from collections.abc import Collection, Sequence

from sqlalchemy import delete, or_, select

from sentmill.storage.ledger.database import Database
from sentmill.storage.ledger.schema import Now, RunnerRecord


class RunnerRecords:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._lease_seconds = lease_seconds

    def renew(self, runner: RunnerRecord) -> None:
        with self._database.begin_write() as session:
            runner.lease_until = session.scalars(select(Now())).one() + self._lease_seconds
            session.merge(runner)

    def list_alive(self) -> Sequence[RunnerRecord]:
        with self._database.begin_read() as session:
            return session.scalars(select(RunnerRecord).where(RunnerRecord.lease_until > Now())).all()

    def count_slots_by_pool(self) -> Counter[str]:
        return Counter(runner.pool for runner in self.list_alive() if runner.pool for _ in range(runner.slots))

    def remove(self, runner_ids: Collection[str]) -> None:
        """Remove `runner_ids`, and every runner whose lease has expired."""
        with self._database.begin_write() as session:
            session.execute(
                delete(RunnerRecord).where(or_(RunnerRecord.id.in_(runner_ids), RunnerRecord.lease_until < Now()))
            )
