"""`sentmill models`."""

from pathlib import Path
from typing import Any

import click

from sentmill.cli import options
from sentmill.cli.printing import print_json, print_record, print_table
from sentmill.model_commands import (
    DEFAULT_ALIAS,
    add_model,
    export_model,
    get_model,
    list_models,
    list_promotions,
    promote_model,
    remove_model,
    rollback_model,
    unalias_model,
)
from sentmill.storage.errors import InputError

model_reference = click.argument("reference", metavar="MODEL")
alias_reference = click.argument("reference", metavar="NAME[@ALIAS]")
alias_option = click.option("--alias", help=f"The same as @ALIAS. Default: {DEFAULT_ALIAS}.")


@click.group()
def models() -> None:
    """Add, list, promote, roll back, export and remove registered models."""


@models.command()
@model_reference
@click.option("--name", required=True, help="The name to register it under. An existing name gains a version.")
@options.as_json
def add(reference: str, name: str, as_json: bool) -> None:
    """Copy a directory or a Hugging Face model into the store, under a name."""
    model = add_model(reference, name=name)
    if as_json:
        print_json(model)
    else:
        click.echo(model["model"])


@models.command("list")
@options.as_json
def list_command(as_json: bool) -> None:
    """List registered models, newest first."""
    descriptions = list_models()
    if as_json:
        print_json(descriptions)
        return
    rows = (
        (
            model["model"],
            ",".join(model["aliases"]),
            "".join(f"{name} {value:.4f}" for name, value in model["headline_metric"].items()),
            *(model[key] for key in ("kind", "created_at", "base")),
        )
        for model in descriptions
    )
    print_table(("MODEL", "ALIASES", "METRIC", "KIND", "ADDED", "BASE"), rows)


@models.command()
@click.argument("reference", metavar="NAME:VERSION")
@click.option("--alias", default=DEFAULT_ALIAS, show_default=True, help="Jobs then name the version as NAME@ALIAS.")
@options.as_json
def promote(reference: str, alias: str, as_json: bool) -> None:
    """Point an alias at a version."""
    _print_promotion(promote_model(reference, alias=alias), as_json)


@models.command()
@alias_reference
@alias_option
@options.as_json
def rollback(reference: str, alias: str | None, as_json: bool) -> None:
    """Undo an alias's last promotion. Repeat it to go further back."""
    _print_promotion(rollback_model(reference, alias=alias), as_json)


@models.command()
@alias_reference
@alias_option
@options.as_json
def unalias(reference: str, alias: str | None, as_json: bool) -> None:
    """Remove an alias. Its version stays."""
    _print_promotion(unalias_model(reference, alias=alias), as_json)


@models.command()
@alias_reference
@options.as_json
def history(reference: str, as_json: bool) -> None:
    """List a model's promotions and rollbacks, newest first."""
    changes = list_promotions(reference)
    if as_json:
        print_json(changes)
        return
    keys = ("created_at", "alias", "action", "model", "previous_model", "job")
    rows = ([change[key] or "" for key in keys] for change in changes)
    print_table(("TIME", "ALIAS", "ACTION", "MODEL", "PREVIOUS", "JOB"), rows)


def _print_promotion(change: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(change)
        return
    outcome = f"is {change['model']}" if change["model"] else "is removed"
    previous = f" It was {change['previous_model']}." if change["previous_model"] else ""
    click.echo(f"{change['name']}@{change['alias']} {outcome}.{previous}", err=True)


@models.command()
@model_reference
@options.as_json
def show(reference: str, as_json: bool) -> None:
    """Describe a registered model, a directory or a Hugging Face model."""
    description = get_model(reference)
    if as_json:
        print_json(description)
    else:
        print_record(description, exclude=("per_class", "history"))


@models.command()
@model_reference
@click.argument("directory", required=False, type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The same as DIRECTORY.")
def export(reference: str, directory: Path | None, output: Path | None) -> None:
    """Write a model to a new directory that transformers or sentence-transformers loads."""
    output_directory = directory or output
    if output_directory is None or (directory and output):
        raise InputError("Pass exactly one output directory: sentmill models export MODEL DIRECTORY.")
    export_model(reference, output_directory)
    click.echo(f"Wrote {output_directory}", err=True)


@models.command("rm")
@model_reference
def remove(reference: str) -> None:
    """Remove one version of a registered model."""
    click.echo(f"Removed {remove_model(reference)}.", err=True)
