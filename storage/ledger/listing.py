"""List jobs without parsing the large JSON values of their records, such as training metrics."""

import json
from collections import namedtuple
from collections.abc import Collection, Sequence
from typing import Any, cast

import msgspec
from msgspec.json import Decoder
from sqlalchemy import JSON, Text, select

from sentmill.storage.ledger.database import Database
from sentmill.storage.ledger.schema import UNFINISHED, Job, Now, RecordType
from sentmill.storage.payloads import Destination, ModelReference, RowCounts
from sentmill.storage.records import Record, from_json


class _SelectedKeys(Record):
    """The keys that a listing reads from a job's spec, plan and metrics."""

    name: str = ""
    registered_model: str | None = msgspec.field(default=None, name="produced")
    counts: RowCounts = msgspec.field(default_factory=RowCounts)


def list_job_summaries(
    database: Database, limit: int | None, states: Collection[str] = (), max_age_seconds: float | None = None
) -> Sequence[Job]:
    """Return tuples with the scalar attributes of `Job`, and those that a listing reads from its JSON columns.

    A job's age counts from its end, so `max_age_seconds` excludes no unfinished job.
    """
    attributes = Job.__mapper__.columns.items()
    scalars = {key: column for key, column in attributes if not isinstance(column.type, JSON | RecordType)}
    texts = [Job.__table__.c[name].cast(Text) for name in ("spec", "model", "destination", "plan", "metrics")]
    query = select(*scalars.values(), *texts).order_by(Job.created_at.desc()).limit(limit)
    if states:
        query = query.where(Job.state.in_(states))
    if max_age_seconds is not None:
        query = query.where(Job.state.in_(UNFINISHED) | (Job.finished_at >= Now() - max_age_seconds))
    with database.begin_read() as session:
        rows = session.execute(query).all()
    # Its attributes are several times faster to read than a `Row`'s.
    summary_type = cast(Any, namedtuple)("Summary", [*scalars, "model_name", "model", "destination", "plan", "counts"])
    key_decoder, model_decoder, destination_decoder = map(Decoder, (_SelectedKeys, ModelReference, Destination))
    return [
        summary_type(
            *values,
            _decode_json(key_decoder, spec).name,
            None if model == "{}" else _decode_json(model_decoder, model),
            None if destination == "{}" else _decode_json(destination_decoder, destination),
            _decode_json(key_decoder, plan),
            _decode_json(key_decoder, metrics).counts,
        )
        for *values, spec, model, destination, plan, metrics in rows
    ]


def _decode_json(decoder: Decoder[Any], text: str) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.DecodeError:  # NaN, or a file name that is not UTF-8.
        return from_json(json.loads(text), cast(type, decoder.type))
