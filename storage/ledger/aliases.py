"""Model aliases. Each change is appended to the alias's history, in the same transaction."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from sentmill.storage.errors import InputError
from sentmill.storage.ledger.database import Database
from sentmill.storage.ledger.models import lock_models
from sentmill.storage.ledger.schema import Alias, AliasAction, Job, ModelRecord, Promotion
from sentmill.storage.payloads import RegisteredModel


class AliasRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list_aliases(self, name: str | None = None) -> Sequence[Alias]:
        query = select(Alias).order_by(Alias.alias)
        with self._database.begin_read() as session:
            return session.scalars(query.where(Alias.name == name) if name else query).all()

    def find_model(self, name: str, alias: str) -> ModelRecord | None:
        query = select(ModelRecord).join(
            Alias, (Alias.name == ModelRecord.name) & (Alias.version == ModelRecord.version)
        )
        with self._database.begin_read() as session:
            return session.scalar(query.where(Alias.name == name, Alias.alias == alias))

    def list_history(self, name: str) -> Sequence[Promotion]:
        """Return the changes of all aliases of `name`, newest first."""
        with self._database.begin_read() as session:
            return session.scalars(select(Promotion).where(Promotion.name == name).order_by(Promotion.id.desc())).all()

    def promote(self, name: str, alias: str, version: int) -> Promotion:
        with self._database.begin_write() as session:
            lock_models(session)
            return _set_alias(session, name, alias, version, AliasAction.PROMOTE)

    def roll_back(self, name: str, alias: str) -> Promotion:
        """Undo the last change that is not yet undone. Removed versions are skipped."""
        with self._database.begin_write() as session:
            lock_models(session)
            stack: list[int | None] = []
            for change in _list_changes(session, name, alias):
                if change.action == AliasAction.ROLLBACK:
                    while stack.pop() != change.version:
                        pass
                stack.append(change.version)
            candidates = _list_version_numbers(session, name) - set(stack[-1:])
            version = next((version for version in reversed(stack) if version in candidates), None)
            if version is None:
                raise InputError(
                    f"{name}@{alias} has no earlier version to roll back to. See `sentmill models history {name}`, "
                    f"or choose a version with `sentmill models promote {name}:VERSION --alias {alias}`."
                )
            return _set_alias(session, name, alias, version, AliasAction.ROLLBACK)

    def remove(self, name: str, alias: str) -> Promotion:
        with self._database.begin_write() as session:
            lock_models(session)
            return _set_alias(session, name, alias, None, AliasAction.UNALIAS)


def promote_job_model(session: Session, job: Job, alias: str) -> str:
    """Point `alias` at the model of `job`, at most once per job. Return a log message, or raise `InputError`."""
    assert isinstance(job.model, RegisteredModel)
    name, version = job.model.name, job.model.version
    label, target = f"{name}:{version}", f"{name}@{alias}"
    lock_models(session)
    changes = _list_changes(session, name, alias)
    if any(change.job_id == job.id for change in changes):
        return f"This job has already promoted {label} to {target}."
    if changes and changes[-1].version == version:
        return f"{target} is already {label}."
    # After a failed training, a bare name or another alias means the previous version, which may have been rolled back.
    if job.spec.get("model") != label and any(change.previous_version == version for change in changes):
        raise InputError(
            f"{label} was not promoted, because {target} was moved away from it earlier. "
            f"To promote it again, name it as {label}."
        )
    baseline = job.model.others.get("against")
    if (
        isinstance(baseline, RegisteredModel)
        and (baseline.name, baseline.alias) == (name, alias)
        and baseline.version != changes[-1].version
    ):
        raise InputError(
            f"{label} was not promoted, because {target} has moved since this job resolved --against. "
            "Evaluate it again."
        )
    change = _set_alias(session, name, alias, version, AliasAction.PROMOTE, job.id)
    previous = f", replacing {name}:{change.previous_version}" if change.previous_version else ""
    return f"Promoted {label} to {target}{previous}."


def _list_changes(session: Session, name: str, alias: str) -> Sequence[Promotion]:
    query = select(Promotion).where(Promotion.name == name, Promotion.alias == alias)
    return session.scalars(query.order_by(Promotion.id)).all()


def _list_version_numbers(session: Session, name: str) -> set[int]:
    return set(session.scalars(select(ModelRecord.version).where(ModelRecord.name == name, ~ModelRecord.removed)))


def _set_alias(
    session: Session, name: str, alias: str, version: int | None, action: AliasAction, job_id: str | None = None
) -> Promotion:
    """Return the new entry of the history, or the latest one if the alias already points at `version`."""
    current = session.get(Alias, (name, alias))
    previous_version = current.version if current else None
    if version == previous_version:
        return _list_changes(session, name, alias)[-1]
    if version is None:
        session.delete(current)
    elif version in _list_version_numbers(session, name):
        session.merge(Alias(name=name, alias=alias, version=version))
    else:
        raise InputError(f"{name}:{version} cannot be promoted, because it was removed.")
    change = Promotion(
        name=name, alias=alias, action=action, version=version, previous_version=previous_version, job_id=job_id
    )
    session.add(change)
    session.flush()
    session.refresh(change)
    return change
