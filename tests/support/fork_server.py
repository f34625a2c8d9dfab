"""A server that imports a list of modules once, then forks a process for each request. See `forking.py`.

    python fork_server.py LISTENER_FD MODULE_OR_PATTERN...

It exits when its stdin closes.
"""

import atexit
import fcntl
import fnmatch
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import site
import socket
import sys
from contextlib import suppress
from pathlib import Path

MAX_REQUEST_BYTES = 1 << 20
_MAX_DESCRIPTORS = 16


def serve(listener):
    """Return a request and its file descriptors in each forked process. The server itself never returns."""
    connections = {}
    while True:
        readable, _, _ = select.select([listener, sys.stdin], [], [], 0.01 if connections else None)
        if sys.stdin in readable:
            os._exit(0)
        if listener in readable:
            connection, _ = listener.accept()
            message, descriptors, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, _MAX_DESCRIPTORS)
            if not message:  # The client was killed after it connected.
                connection.close()
                continue
            if (pid := os.fork()) == 0:
                for inherited in (listener, connection, *connections.values()):
                    inherited.close()
                return json.loads(message), descriptors
            for descriptor in descriptors:
                os.close(descriptor)
            connections[pid] = connection
            send_number(connection, pid)
        for pid in list(connections):
            if (result := os.waitpid(pid, os.WNOHANG))[0]:
                with connections.pop(pid) as connection:
                    send_number(connection, os.waitstatus_to_exitcode(result[1]))


def send_number(connection, number):
    with suppress(ConnectionError):
        connection.send(str(number).encode())


def install_descriptors(descriptors, target_numbers):
    """Give each of `descriptors` the number that it has in `target_numbers`. The two sets may overlap."""
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(target_numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, number in zip(copies, target_numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def reseed_generators():
    """Python reseeds only `random` after a fork."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def unload_sentmill():
    for name in [name for name in sys.modules if name.partition(".")[0] == "sentmill"]:
        del sys.modules[name]


def run_request(request, descriptors):
    """Set up the process as `subprocess` and the interpreter's start-up would, then run the requested module."""
    install_descriptors(descriptors, request["descriptor_numbers"])
    if request["start_new_session"]:
        os.setsid()
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    python_path = request["environment"].get("PYTHONPATH", "")
    has_other_path = python_path != os.environ.get("PYTHONPATH", "")
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.orig_argv, sys.argv = request["command"], [request["module"], *request["arguments"]]
    reseed_generators()
    if has_other_path or request["reimports_sentmill"]:
        unload_sentmill()
    if has_other_path:
        sys.path[:0] = python_path.split(os.pathsep)
        sys.modules.pop("sitecustomize", None)
        site.execsitecustomize()
    runpy.run_module(request["module"], run_name="__main__", alter_sys=True)


def import_modules(patterns):
    """Import each named module. A name with `*` is a pattern for Sentmill's modules."""
    package = importlib.import_module("sentmill")
    sentmill_names = [module.name for module in pkgutil.walk_packages(package.__path__, "sentmill.")]
    for pattern in patterns:
        for name in fnmatch.filter(sentmill_names, pattern) if "*" in pattern else [pattern]:
            importlib.import_module(name)


def exit_without_teardown(outcome):
    """Freeing the preloaded modules would copy every page that is shared with the server."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(outcome["status"])


def main(listener_descriptor, *patterns):
    outcome = {"status": 1}
    atexit.register(exit_without_teardown, outcome)  # Registered first, so it runs last.
    gc.disable()
    import_modules(patterns)
    runpy.run_path(str(Path(__file__).with_name("forking.py")))["patch_popen"]()
    gc.freeze()  # Collections in forked processes would otherwise copy every page.
    gc.enable()
    try:
        run_request(*serve(socket.socket(fileno=int(listener_descriptor))))
        outcome["status"] = 0
    except SystemExit as error:
        outcome["status"] = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
