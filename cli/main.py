"""The `sentmill` command. Each group of commands is imported only when it is used."""

import logging
import os
import signal
import sys
import warnings
from pkgutil import resolve_name
from typing import NoReturn

import click

from sentmill.jobs.registry import COMMAND_GROUPS, JOB_KINDS
from sentmill.storage.errors import SentmillError, redact_passwords, summarize_error
from sentmill.storage.gc_tuning import raise_gc_threshold, raise_mmap_threshold

# Name to import path and summary. The path is None for a command that is built from `JOB_KINDS`.
_COMMANDS: dict[str, tuple[str | None, str]] = {
    **{name.split()[0]: (None, kind.help or COMMAND_GROUPS[name.split()[0]]) for name, kind in JOB_KINDS.items()},
    "surgery": ("sentmill.cli.surgery:surgery", JOB_KINDS["surgery"].help),
    "neighbors": ("sentmill.cli.inspection:neighbors", "List the tokens nearest to a word."),
    "compare": ("sentmill.cli.inspection:compare", "Compare two texts, under one model or two."),
    "jobs": ("sentmill.cli.jobs:jobs", "List, follow, report on, fetch, cancel, resume and remove jobs."),
    "models": ("sentmill.cli.models:models", "Add, list, promote, roll back, export and remove registered models."),
    "worker": ("sentmill.cli.services:worker", "Run a worker for the cpu or the gpu pool."),
    "flower": ("sentmill.cli.services:flower", "Monitor workers and steps in a browser."),
    "up": ("sentmill.cli.services:up", "Start Redis, workers and Flower on this host."),
    "doctor": ("sentmill.cli.services:doctor", "Check the database, store, broker, workers and GPUs."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        import_path = _COMMANDS[cmd_name][0]
        if import_path:
            return resolve_name(import_path)
        return resolve_name("sentmill.cli.submission:get_submit_command")(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="sentmill")
def sentmill() -> None:
    """Durable batch jobs for sentence models."""


def _configure_process() -> None:
    """Apply the process-wide settings, which the Python API leaves to its caller."""
    raise_gc_threshold()
    raise_mmap_threshold()
    # Handle SIGTERM and SIGHUP like Ctrl-C: running steps are requeued and the job stays resumable.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(signal_number, signal.default_int_handler)
    logging.getLogger("sentmill").addHandler(logging.NullHandler())
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # openpyxl warns about styles and extensions, which are not read.
    warnings.filterwarnings("ignore", module="openpyxl")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"


def main() -> None:
    _configure_process()
    try:
        sentmill(prog_name="sentmill")
    except SentmillError as error:
        _exit_with_error(str(error), error.exit_status)
    except Exception as error:
        if os.environ.get("SENTMILL_DEBUG"):
            raise
        cause = summarize_error(getattr(error, "orig", error)).rstrip(".")
        _exit_with_error(
            f"{cause} ({type(error).__name__}). Try `sentmill doctor`; SENTMILL_DEBUG=1 shows the traceback.", 1
        )


def _exit_with_error(message: str, status: int) -> NoReturn:
    click.echo(f"Error: {redact_passwords(message)}", err=True)
    sys.exit(status)
