"""Flower, read-only, and on loopback unless it has a password."""

import ipaddress
import os
import socket
from tempfile import TemporaryDirectory

from sentmill.storage.errors import InputError
from sentmill.storage.workspace import Workspace
from sentmill.workers.cluster.broker import Broker

_TASK_COLUMNS = "name,state,args,exception,received,runtime,worker,result"


def is_loopback(address: str) -> bool:
    try:
        return address == "localhost" or ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def is_port_free(address: str, port: int) -> bool:
    try:
        socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET).close()
    except OSError:
        return False
    return True


def run_flower(workspace: Workspace, address: str, port: int) -> None:
    from flower.options import options as flower_options  # Importing it defines global Tornado options.

    credentials = workspace.settings.flower_auth
    if credentials and not all(credentials.partition(":")):
        raise InputError("SENTMILL_FLOWER_AUTH must have the form user:password.")
    if credentials and not credentials.isascii():
        raise InputError("SENTMILL_FLOWER_AUTH has a non-ASCII character, which Flower cannot compare. Use ASCII only.")
    if not is_loopback(address) and not credentials:
        raise InputError(
            f"Flower on {address!r} would be open to the network. Set SENTMILL_FLOWER_AUTH=user:password first."
        )
    if not is_port_free(address, port):
        raise InputError(f"Flower cannot listen on {address}:{port}. Choose a free --port on an address of this host.")
    app = Broker(workspace).check().app
    app.set_current()
    options = [
        f"--address={address}",
        f"--port={port}",
        f"--tasks-columns={_TASK_COLUMNS}",
        "--logging=warning",
        "--read-only=true",
    ]
    if credentials:
        # Flower would split a command-line or environment value at commas, into several logins.
        os.environ.pop("FLOWER_BASIC_AUTH", None)
        flower_options.basic_auth = [credentials]
    # Flower runs any flowerconfig.py that it finds in its working directory.
    with TemporaryDirectory(dir=workspace.settings.home) as directory:
        os.chdir(directory)
        app.start(["flower", *options])
