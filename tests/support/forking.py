"""Start commands and child processes by forking a server that has imported their libraries.

Imports take most of the CPU time of a short command or training run. A forked process runs the same entry point with
its own pid, descriptors, environment and exit status. It differs in its parent, which is the server, and in sharing the
server's hash seed and import-time settings. Tests that depend on those use `Sentmill.use_fresh_interpreters`.
"""

import inspect
import json
import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

# A process is forked only if its environment has this variable, which names the directory of the servers' sockets.
DIRECTORY_VARIABLE = "FORK_SERVER_DIRECTORY"
_CHILD_MODULE = "sentmill.workers.execution.child"
_SERVER_NAMES = {"sentmill": "command", _CHILD_MODULE: "child"}
_MODEL_TYPES = ("auto", "bert", "distilbert", "mpnet", "roberta")
# Commands must not have a model runtime, nor huggingface_hub, which reads its environment variables on import.
_PRELOADED_MODULES = {
    "command": [
        *("sentmill.cli.*", "sentmill.jobs.*spec", "sentmill.jobs.*workflow", "sentmill.*_commands"),
        *("alembic.command", "alembic.config", "sqlalchemy.dialects.sqlite", "sqlalchemy.dialects.postgresql"),
        *("celery.app.base", "celery.app.amqp", "celery.app.control", "celery.apps.worker", "kombu.transport.redis"),
        *("joblib", "psycopg", "pyarrow.compute", "pyarrow.csv", "pyarrow.parquet", "rich.progress"),
        *("chardet", "ml_dtypes", "numpy.ma", "numpy.random", "regex", "sqlite3", "tokenizers"),
    ],
    "child": [
        *("sentmill.jobs.inference.openvino.*", "sentmill.jobs.scoring.*"),
        *("accelerate", "torch._dynamo", "scipy.stats", "sklearn.linear_model", "sklearn.metrics"),
        *(f"transformers.models.{name}.modeling_{name}" for name in _MODEL_TYPES),
        *("transformers.models.auto.tokenization_auto", "transformers.models.bert.tokenization_bert"),
    ],
}
# The supervisor sets these for each child, and libraries read them on import.
_CHILD_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
_Popen = subprocess.Popen


@contextmanager
def run_fork_servers():
    """Yield the environment variables that select the servers. Requests wait until the imports have finished."""
    with TemporaryDirectory() as directory, ExitStack() as stack:
        for name, module_names in _PRELOADED_MODULES.items():
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{directory}/{name}")
                listener.listen(128)
                script = Path(__file__).with_name("fork_server.py")
                server = _Popen(
                    [sys.executable, "-P", script, str(listener.fileno()), *module_names],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    env=os.environ | (_CHILD_ENVIRONMENT if name == "child" else {}),
                )
            stack.enter_context(server)
            stack.callback(server.kill)
        yield {DIRECTORY_VARIABLE: directory}


def patch_popen():
    subprocess.Popen = ForkingPopen


def parse_command(command):
    """Return the module that `command` runs and its arguments, or None if it needs a fresh interpreter."""
    match [command] if isinstance(command, str | os.PathLike) else [*map(os.fsdecode, command)]:
        case [program, *arguments] if program == str(Path(sys.executable).with_name("sentmill")):
            return "sentmill", arguments
        case [sys.executable, "-m", module, *arguments] | [sys.executable, "-P", "-m", module, *arguments]:
            uses_gpu = any(argument.startswith("cuda") for argument in arguments)  # CUDA breaks after a fork.
            if module in _SERVER_NAMES and not uses_gpu:
                return module, arguments
    return None


def get_umask():
    """`os.umask` would change it for the other threads."""
    return int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8)


class ForkingPopen(_Popen):
    _connection = None

    def _execute_child(self, *arguments):
        options = inspect.signature(super()._execute_child).bind(*arguments).arguments
        environment = os.environ if options["env"] is None else options["env"]
        if DIRECTORY_VARIABLE not in environment or not (entry_point := parse_command(self.args)):
            return super()._execute_child(*arguments)
        module, module_arguments = entry_point
        streams = (options[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        descriptors = {number: number if stream == -1 else stream for number, stream in enumerate(streams)}
        descriptors |= {number: number for number in options["pass_fds"]}
        request = {
            "command": [*map(os.fsdecode, self.args)],
            "module": module,
            "arguments": module_arguments,
            "descriptor_numbers": list(descriptors),
            "cwd": str(Path(options["cwd"] or ".").absolute()),
            "environment": dict(environment),
            "umask": get_umask() if options["umask"] == -1 else options["umask"],
            "start_new_session": options["start_new_session"],
            # A child's modules set environment variables on import.
            "reimports_sentmill": module == _CHILD_MODULE,
        }
        self._status_lock = threading.Lock()
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(f"{environment[DIRECTORY_VARIABLE]}/{_SERVER_NAMES[module]}")
        socket.send_fds(self._connection, [json.dumps(request, default=os.fspath).encode()], [*descriptors.values()])
        self.pid = int(self._connection.recv(32))
        Path(environment[DIRECTORY_VARIABLE], f"{os.getpid()}-{self.pid}").touch()
        pipe_ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(options[name] for name in pipe_ends))

    def poll(self):
        return self._receive_status(0) if self._connection else super().poll()

    def wait(self, timeout=None):
        if not self._connection:
            return super().wait(timeout)
        if self._receive_status(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _receive_status(self, timeout):
        if self.returncode is None:
            select.select([self._connection], [], [], None if timeout is None else max(timeout, 0))
            with self._status_lock:  # Another thread may have read it.
                if self.returncode is None and select.select([self._connection], [], [], 0)[0]:
                    self.returncode = int(self._connection.recv(32))
        return self.returncode

    def __del__(self):
        if self._connection:
            self._connection.close()
        super().__del__()


def list_forked_pids(parent_pid):
    """Return the pids that were forked on request of `parent_pid`, including those that have exited."""
    if DIRECTORY_VARIABLE not in os.environ:
        return []
    paths = Path(os.environ[DIRECTORY_VARIABLE]).glob(f"{parent_pid}-*")
    return sorted(int(path.name.partition("-")[2]) for path in paths)
