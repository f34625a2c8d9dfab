"""Registered models. The versions of a name are append-only."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import func, select, text, update
from sqlalchemy.orm import Session

from sentmill.storage.errors import InputError
from sentmill.storage.ledger.database import Database
from sentmill.storage.ledger.schema import Alias, ModelRecord
from sentmill.storage.payloads import ModelFiles
from sentmill.storage.records import Json


class ModelRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, name: str, files: ModelFiles, card: Json) -> ModelRecord:
        with self._database.begin_write() as session:
            return add_version(session, name, files, card)

    def list_versions(self, name: str | None = None) -> Sequence[ModelRecord]:
        """Return the versions of `name`, or of all models, most recently registered first."""
        query = select(ModelRecord).where(~ModelRecord.removed).order_by(ModelRecord.id.desc())
        with self._database.begin_read() as session:
            return session.scalars(query.where(ModelRecord.name == name) if name else query).all()

    def find_default_version(self, name: str) -> ModelRecord | None:
        with self._database.begin_read() as session:
            return find_default_version(session, name)

    def record_export(self, model: ModelRecord, digest: str) -> None:
        """Add `digest` to the `export_digests` of `model`."""
        files = replace(model.files, export_digests=sorted({*model.files.export_digests, digest}))
        with self._database.begin_write() as session:
            session.execute(update(ModelRecord).where(ModelRecord.id == model.id).values(files=files))

    def remove(self, model: ModelRecord) -> None:
        """Mark `model` as removed. Raise `InputError` if an alias points at it."""
        with self._database.begin_write() as session:
            lock_models(session)
            if alias := session.scalar(select(Alias.alias).filter_by(name=model.name, version=model.version).limit(1)):
                raise InputError(
                    f"{model.label} cannot be removed while it is {model.name}@{alias}. Promote another version, "
                    f"or run `sentmill models unalias {model.name}@{alias}`."
                )
            session.execute(update(ModelRecord).where(ModelRecord.id == model.id).values(removed=True))


def find_default_version(session: Session, name: str) -> ModelRecord | None:
    """Return the default version of `name`: the last one submitted, regardless of registration order."""
    versions = session.scalars(select(ModelRecord).where(ModelRecord.name == name, ~ModelRecord.removed))
    return max(versions, key=lambda model: (model.submitted_at, model.version), default=None)


def lock_models(session: Session) -> None:
    """Serialize the changes to versions and aliases. On SQLite, the write transaction already does."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(text("LOCK TABLE models IN EXCLUSIVE MODE"))


def add_version(session: Session, name: str, files: ModelFiles, card: Json) -> ModelRecord:
    lock_models(session)
    latest = session.scalar(select(func.max(ModelRecord.version)).where(ModelRecord.name == name)) or 0
    model = ModelRecord(name=name, version=latest + 1, files=files, card=card)
    session.add(model)
    return model
