"""The messages on the pipe between a supervisor and its child process."""

import json
from multiprocessing.connection import Connection
from typing import Any

from sentmill.jobs.core.progress import Event, Heartbeat, Watchdog
from sentmill.storage.records import Record, from_json, to_json


class Call(Record, tag=True):
    # A `ChildFunction`'s name, and the JSON value of its request.
    function: str
    request: Any


class CheckpointRequest(Record, tag=True):
    pass


class Result(Record, tag=True):
    value: Any


class Failure(Record, tag=True):
    """The function raised. A `SentmillError` has only a `message`, and a `BatchTooLargeError` its `batch_size`."""

    message: str = ""
    traceback: str = ""
    batch_size: int = 0


ChildMessage = Result | Failure | Event | Heartbeat | Watchdog


def send_message(connection: Connection, message: Record) -> None:
    connection.send_bytes(json.dumps(to_json(message)).encode())


def receive_message(connection: Connection, message_type: Any) -> Any:
    return from_json(json.loads(connection.recv_bytes()), message_type)
