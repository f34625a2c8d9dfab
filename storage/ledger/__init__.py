"""The ledger: the SQL record of jobs, steps, runners and registered models."""

from sentmill.storage.ledger.aliases import AliasRecords
from sentmill.storage.ledger.database import Database
from sentmill.storage.ledger.jobs import JobRecords
from sentmill.storage.ledger.models import ModelRecords
from sentmill.storage.ledger.runners import RunnerRecords
from sentmill.storage.ledger.steps import StepRecords
from sentmill.storage.settings import Settings


class Ledger:
    def __init__(self, settings: Settings) -> None:
        self.database = Database(settings.database_url)
        self.jobs = JobRecords(self.database)
        self.steps = StepRecords(self.database, settings.lease_seconds)
        self.runners = RunnerRecords(self.database, settings.lease_seconds)
        self.models = ModelRecords(self.database)
        self.aliases = AliasRecords(self.database)
