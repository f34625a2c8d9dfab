"""Requests for calling child-process entry points directly."""

from pathlib import Path

from sentmill.jobs.core.calls import LocalModel, StepRequest


def build_local_model(directory):
    return LocalModel(directory.name, directory, Path(f"{directory}-cache"))


def build_step_request(scratch, spec=None, plan=None, models=None, files=None, **fields):
    """`models` maps each role to a model directory."""
    local_models = {role: build_local_model(directory) for role, directory in (models or {}).items()}
    return StepRequest(
        job_id="job", spec=spec, plan=plan, models=local_models, files=files or {}, scratch=scratch, **fields
    )
