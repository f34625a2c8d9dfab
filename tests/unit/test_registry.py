"""The registry's lazy imports resolve, and payloads survive the ledger's and the child pipe's JSON."""

import json
import math
import pkgutil
from importlib import import_module
from pathlib import Path

import msgspec
import pytest

import sentmill.jobs
from sentmill.jobs.core.calls import ChildFunction, LocalModel
from sentmill.jobs.core.kind import load_object
from sentmill.jobs.core.spec import JobSpec
from sentmill.jobs.core.workflow import Workflow
from sentmill.jobs.kinds.topics.training_spec import TopicsTrainingSpec
from sentmill.jobs.registry import COMMAND_GROUPS, JOB_KINDS
from sentmill.jobs.training.payloads import SupervisedPlan, SupervisedRequest
from sentmill.storage.payloads import Destination, ModelReference, Plan
from sentmill.storage.records import from_json, to_json


@pytest.mark.parametrize("name", JOB_KINDS)
def test_lazy_imports_of_a_job_kind_resolve(name):
    kind = JOB_KINDS[name]
    workflow = kind.load_workflow()
    assert isinstance(workflow, Workflow)
    assert issubclass(workflow.spec_class, JobSpec) and issubclass(workflow.plan_type, Plan)
    assert kind.report is None or callable(load_object(kind.report))
    assert kind.help or name.split()[0] in COMMAND_GROUPS
    if scorer := getattr(workflow.spec_class, "scorer", None):
        assert callable(pkgutil.resolve_name(scorer))


def test_each_child_function_names_its_implementation():
    names = [module.name for module in pkgutil.walk_packages(sentmill.jobs.__path__, "sentmill.jobs.")]
    modules = [import_module(name) for name in names if name.endswith(".payloads")]
    functions = [value for module in modules for value in vars(module).values() if isinstance(value, ChildFunction)]
    assert functions
    for function in functions:
        assert pkgutil.resolve_name(function.name).declaration is function
        msgspec.inspect.multi_type_info([function.request_type, function.result_type])


def test_request_round_trips_with_nan_and_undecodable_file_names():
    path = Path("/caf\udce9")
    request = SupervisedRequest(
        job_id="job",
        spec=TopicsTrainingSpec(name="m", frozen=True),
        plan=SupervisedPlan(data={"sha256": {path.name: "0"}, "mean": math.nan}),
        models={"model": LocalModel("m", path, path)},
        files={"train": path},
        scratch=path,
    )
    decoded = from_json(json.loads(json.dumps(to_json(request))), SupervisedRequest)
    assert math.isnan(decoded.plan.data.pop("mean")) and math.isnan(request.plan.data.pop("mean"))
    assert to_json(decoded) == to_json(request)
    assert (type(decoded.spec), decoded.model.directory) == (TopicsTrainingSpec, path)


SIGNATURE = {"network": {"kind": "Transformer", "config": {}}, "settings": {}, "pooling": [], "trained": {}}
DESTINATION = {"path": "/out.csv", "name": "out.csv", "overwrite": True, "host": "host", "proof": "/.marker"}


@pytest.mark.parametrize(
    ("record_type", "stored"),
    [
        (ModelReference, {"source": "awaited", "name": "m", "awaits": {"job": "job", "outline": SIGNATURE}}),
        (ModelReference, {"source": "folder", "name": "/m", "version": "a", "digest": "ab"}),
        (Plan, {"staged_in": "jobs/job/staged", "outline": SIGNATURE, "produced": "m:1"}),
        (Destination, DESTINATION),
        (Destination, DESTINATION | {"replaces": None}),
    ],
)
def test_records_keep_their_stored_keys(record_type, stored):
    assert json.loads(json.dumps(to_json(from_json(stored, record_type)))) == stored
