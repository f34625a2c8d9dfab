"""The commands that submit a job. Their options come from the specs."""

from typing import Any

import click

from sentmill.cli import options
from sentmill.cli.progress import open_job_client
from sentmill.jobs.registry import COMMAND_GROUPS, JOB_KINDS, get_spec_class
from sentmill.remote import list_location_options
from sentmill.storage.ledger.schema import Priority
from sentmill.storage.tables.arrow_init import initialize_arrow_without_pandas
from sentmill.submission import prepare_submission

# Text, because a path object would drop a slash from a URL.
_PATH = click.Path(readable=False)
_KEY_OPTION = click.option("--key", metavar="NAME", help="If a job has this key already, join it and start no other.")
_PRIORITY_OPTION = click.option(
    "--priority",
    type=click.Choice([priority.value for priority in Priority]),
    help="Workers run the steps of a higher priority first. Default: normal.",
)
_AFTER_OPTION = click.option(
    "--after", metavar="JOB", multiple=True, help="Start once this job has ended, even if it failed. Repeatable."
)


def get_submit_command(name: str) -> click.Command:
    if name in JOB_KINDS:
        return _build_command(name)
    return click.Group(
        name, [_build_command(kind) for kind in JOB_KINDS if kind.startswith(f"{name} ")], help=COMMAND_GROUPS[name]
    )


def _build_command(kind: str) -> click.Command:
    spec = get_spec_class(kind)
    parameters = options.build_spec_parameters(spec)
    if spec.inputs_metavar:
        parameters.append(click.Argument(["inputs"], metavar=spec.inputs_metavar, nargs=-1, required=True, type=_PATH))
    parameters.sort(key=lambda parameter: parameter.name in spec.trailing_arguments)
    shared_options = [options.as_json, options.timeout, options.detach, options.pool, _KEY_OPTION]
    shared_options += [_AFTER_OPTION, _PRIORITY_OPTION]
    if spec.writes_output:
        output_help = "A file or an s3:// object, whose extension selects the format; a database URL; or -."
        parameters.insert(
            0, click.Option(["-o", "--output"], required=not spec.is_output_optional, type=_PATH, help=output_help)
        )
        shared_options.append(options.overwrite)
    shared_options += [options.LOCATION_OPTIONS[name] for name in reversed(list_location_options(spec))]

    def submit(
        pool: str | None,
        detach: bool,
        timeout: float | None,
        as_json: bool,
        key: str | None,
        priority: str | None,
        after: tuple[str, ...],
        inputs: tuple[str, ...] = (),
        output: str | None = None,
        overwrite: bool = False,
        **values: Any,
    ) -> None:
        initialize_arrow_without_pandas()
        options.require_free_stdout(output, as_json)
        prepared = prepare_submission(kind, values, inputs, output, overwrite, pool, key, detach, priority, after)
        with open_job_client(timeout, as_json, detach) as client, prepared as submission:
            client.submit(submission, detach)

    for option in shared_options:
        submit = option(submit)
    return click.command(kind.split()[-1], help=spec.__doc__, params=parameters)(submit)
