"""Options that several commands share, and options made from a spec's fields."""

from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click

from sentmill.storage.errors import InputError

if TYPE_CHECKING:
    from sentmill.jobs.core.spec import JobSpec

POOLS = ["gpu", "cpu"]

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON value on stdout.")
detach = click.option("--detach", is_flag=True, help="Print the job's id and return; the job continues.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace the output file if it exists.")
pool = click.option("--pool", type=click.Choice(POOLS), help="Use only this pool, or this kind of device.")
timeout = click.option(
    "--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Stop waiting after this long, with exit status 1."
)

# The options that qualify a URL or `-`.
LOCATION_OPTIONS = {
    "table": click.option("--table", metavar="NAME", help="With a database URL as input: the table or view to read."),
    "query": click.option("--query", metavar="SQL", help="With a database URL as input: the SELECT to read."),
    "format": click.option("--format", metavar="EXTENSION", help="The format of the input -. Default: csv."),
    "output_table": click.option("--output-table", metavar="NAME", help="With a database URL as -o: the table."),
    "output_format": click.option("--output-format", metavar="EXTENSION", help="The format of -o -. Default: csv."),
}

_METAVARS = {
    **dict.fromkeys(("text", "corpus_text", "label"), "COLUMN"),
    **dict.fromkeys(("model", "rerank_model", "against", "augment_model", "base"), "MODEL"),
    **dict.fromkeys(("max_errors", "valid_share", "label_hint"), "FRACTION"),
    **dict.fromkeys(("valid", "unlabelled", "label_names", "vectors", "texts", "edits"), "FILE"),
    "topics": "NAMES|FILE",
    "sheet": "NAME",
    "scale": "LOW-HIGH",
    "positive": "LABEL",
}
_LEADING_OPTIONS = (
    "name",
    "text",
    "corpus_text",
    "label",
    "model",
    "topics",
    "valid",
    "vectors",
    "edits",
    "texts",
    "against",
)


def require_free_stdout(output: str | None, prints_json: bool) -> None:
    if output == "-" and prints_json:
        raise InputError("-o - and --json both write to standard output. Omit one of them.")


def build_spec_parameters(spec: "type[JobSpec]") -> list[click.Parameter]:
    """Return a parameter for each field of `spec`. Values are raw or None: `spec` converts and defaults them."""
    from sentmill.storage.tables.options import (
        ReadOptions,  # Deferred, so that `jobs list` does not import pydantic.
    )

    parameters: list[click.Parameter] = []
    for name, field in spec.model_fields.items():
        flag = name.replace("_", "-")
        types = {field.annotation, *get_args(field.annotation)}
        default_help = f" Default: {field.default}." if not field.is_required() and field.default else ""
        settings: dict[str, Any] = {"help": f"{field.description}{default_help}"}
        settings |= {"required": True} if field.is_required() else {"default": None}
        if field.description is None:
            parameters.append(click.Argument([name]))
        elif bool in types:
            switch = f"--{flag}" if field.default is False else f"--{flag}/--no-{flag}"
            parameters.append(click.Option([switch], is_flag=True, **settings))
        elif get_origin(field.annotation) is Literal:
            parameters.append(click.Option([f"--{flag}"], type=click.Choice(get_args(field.annotation)), **settings))
        else:
            settings["metavar"] = _METAVARS.get(name, "N" if int in types else "X" if float in types else "TEXT")
            parameters.append(click.Option([f"--{flag}"], multiple=get_origin(field.annotation) is list, **settings))
    return sorted(
        parameters, key=lambda option: (option.name not in _LEADING_OPTIONS, option.name in ReadOptions.model_fields)
    )
