"""The API has a function for each command, whose keywords are the command's options."""

import inspect
import subprocess
import sys
from typing import Literal, get_args, get_origin

import click
import pytest

import sentmill as api
from sentmill.cli.main import sentmill as command_line
from sentmill.jobs.registry import JOB_KINDS, get_spec_class
from sentmill.remote import list_location_options

FUNCTIONS = {
    "embed": "embed_texts",
    "match": "match_texts",
    "dedupe": "dedupe_texts",
    "score relatedness": "score_relatedness",
    "score relevance": "score_relevance",
    "score topics": "score_topics",
    "discover": "discover_topics",
    "train skipthought": "train_skipthought",
    "train relatedness": "train_relatedness",
    "train relevance": "train_relevance",
    "train embeddings": "train_embeddings",
    "train topics": "train_topics",
    "labels check": "check_labels",
    "labels next": "select_next_rows",
    "expand": "expand_vocabulary",
    "surgery": "apply_surgery",
    "distill": "distill_model",
    "evaluate": "evaluate_model",
    "neighbors": "find_neighbors",
    "compare": "compare_texts",
    "jobs list": "list_jobs",
    "jobs show": "get_job",
    "jobs watch": "watch_job",
    "jobs logs": "get_job_logs",
    "jobs report": "write_job_report",
    "jobs fetch": "fetch_results",
    "jobs cancel": "cancel_job",
    "jobs resume": "resume_job",
    "jobs rm": "remove_job",
    "models add": "add_model",
    "models list": "list_models",
    "models show": "get_model",
    "models export": "export_model",
    "models promote": "promote_model",
    "models rollback": "rollback_model",
    "models unalias": "unalias_model",
    "models history": "list_promotions",
    "models rm": "remove_model",
    "doctor": "run_diagnostics",
}
# These own their process: its signals, working directory and exit status.
SERVERS = {"worker", "flower", "up"}
# Options that select another function: `suggest_edits` and `list_job_steps`.
OPTIONS_OF_OTHER_FUNCTIONS = {"surgery": {"suggest", "text", "top_k"}, "jobs show": {"with_steps"}}


def find_commands(group=command_line, prefix=""):
    context = click.Context(group)
    commands = {}
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        is_group = isinstance(command, click.Group)
        commands |= find_commands(command, f"{name} ") if is_group else {prefix + name: command}
    return commands


def get_parameters(command_name):
    return inspect.signature(getattr(api, FUNCTIONS[command_name])).parameters


def test_every_command_has_a_function():
    assert find_commands().keys() - SERVERS == FUNCTIONS.keys()


@pytest.mark.parametrize("command_name", FUNCTIONS)
def test_every_option_is_a_keyword(command_name):
    parameters = find_commands()[command_name].params
    options = {option.name for option in parameters if isinstance(option, click.Option) and not option.hidden}
    expected = options - {"as_json"} - OPTIONS_OF_OTHER_FUNCTIONS.get(command_name, set())
    assert expected - get_parameters(command_name).keys() == set()


@pytest.mark.parametrize("kind", JOB_KINDS)
def test_keywords_equal_the_fields_of_the_spec(kind):
    fields, parameters = get_spec_class(kind).model_fields, get_parameters(kind)
    call_keywords = {"data", "output", "overwrite", "pool", "detach", "timeout", "key", "progress"}
    call_keywords |= {"priority", "after"}
    call_keywords.update(list_location_options(get_spec_class(kind)))
    assert parameters.keys() - call_keywords == fields.keys(), "Update sentmill/options.py."
    for name, field in fields.items():
        assert (parameters[name].default is inspect.Parameter.empty) == field.is_required(), name
        if get_origin(field.annotation) is Literal:
            assert set(get_args(parameters[name].annotation)) == set(get_args(field.annotation)), name
        elif field.annotation in (bool, int, bool | None, int | None, float | None):
            assert parameters[name].annotation == field.annotation, name


def test_every_export_resolves():
    assert sorted(name for names in api._EXPORTS_BY_MODULE.values() for name in names) == sorted(api.__all__)
    assert all(getattr(api, name).__name__ == name for name in api.__all__)


def test_importing_the_package_loads_no_dependency():
    code = "import sys, sentmill; print(sorted({'sqlalchemy', 'pyarrow', 'pydantic', 'click'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
