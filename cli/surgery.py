"""`sentmill surgery`: submit edits as a job, or with --suggest print an edits template."""

from typing import Any

import click

from sentmill.cli.printing import print_json
from sentmill.cli.submission import get_submit_command
from sentmill.formatting import sanitize_text
from sentmill.jobs.inspection.suggestion import render_edits_template
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER
from sentmill.remote import INPUT_OPTIONS
from sentmill.storage.errors import InputError
from sentmill.storage.tables.options import ReadOptions
from sentmill.suggestion import DEFAULT_TOP_K, suggest_edits

_submit_command = get_submit_command("surgery")
# Parameters that a job requires and --suggest does not.
_REQUIRED_PARAMETERS = [parameter for parameter in _submit_command.params if parameter.required]
for _parameter in _REQUIRED_PARAMETERS:
    _parameter.required = False


@click.command(help=_submit_command.help, params=_submit_command.params)
@click.option(
    "--suggest",
    type=click.Path(readable=False),
    metavar="CORPUS",
    help="Instead of editing, print the frequent words that MODEL splits into tokens, as an edits template.",
)
@click.option("--text", metavar="COLUMN", help="With --suggest: the text column. Default: inferred.")
@click.option(
    "--top-k", type=click.IntRange(1), metavar="N", help=f"With --suggest: word count. Default: {DEFAULT_TOP_K}."
)
@click.pass_context
def surgery(context: click.Context, /, suggest: str | None, text: str | None, top_k: int | None, **values: Any) -> None:
    if suggest is not None:
        _suggest_edits(suggest, text, top_k or DEFAULT_TOP_K, values)
        return
    if text or top_k:
        raise InputError("--text and --top-k go with --suggest. Leave them out.")
    for parameter in _REQUIRED_PARAMETERS:
        if values[str(parameter.name)] is None:
            raise click.MissingParameter(ctx=context, param=parameter)
    context.invoke(_submit_command, **values)


def _suggest_edits(corpus: str, text: str | None, count: int, values: dict[str, Any]) -> None:
    passed_values = {name: value for name, value in values.items() if value is not None}
    read_option_names = {*ReadOptions.model_fields, *INPUT_OPTIONS}
    for name in sorted(passed_values.keys() - {"model", "as_json", *read_option_names}):
        if passed_values[name]:
            raise InputError(f"--suggest only prints words, and makes no model. Leave --{name.replace('_', '-')} out.")
    read_options = {name: value for name, value in passed_values.items() if name in read_option_names}
    result = suggest_edits(
        passed_values.get("model", DEFAULT_ENCODER), corpus, text=text or None, top_k=count, **read_options
    )
    if values["as_json"]:
        print_json(result)
    else:
        click.echo(sanitize_text(render_edits_template(result["words"], result["model"])), nl=False)
