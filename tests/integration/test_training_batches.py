"""Padding and attention masks must not change what a model computes for a row."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.utils._python_dispatch import TorchDispatchMode

from sentmill.jobs.kinds.topics.training_spec import TopicsTrainingSpec
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.training.checkpoints import TrainingState
from sentmill.jobs.training.network import prune_unused_embeddings
from sentmill.jobs.training.optimization import StepRunner
from tests.support.training import PAIRS, SPEC, create_objective, save_base_model, save_xlnet


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "electra", "roberta", "xlm-roberta", "mpnet", "xlnet"])
def test_padded_batches_give_the_logits_of_single_rows(tmp_path, model_type):
    directory = tmp_path / "base"
    save_xlnet(directory) if model_type == "xlnet" else save_base_model(directory, model_type)
    objective = create_objective(Accelerator(cpu=True), directory, pairs=PAIRS[:12])
    logits = objective.compute_valid_logits()
    with torch.no_grad():
        expected = [
            objective.network(**objective._pad_sequences([sequence])).logits[0] for sequence in objective._valid
        ]
    np.testing.assert_allclose(logits, torch.stack(expected), atol=1e-6)


@pytest.mark.parametrize("kind", ["classifier", "multi_label", "soft_labels", "cosine", "rating"])
def test_padding_to_a_length_bucket_keeps_the_loss(tmp_path, kind):
    objective = create_objective(Accelerator(cpu=True), save_base_model(tmp_path / "base", "bert"), kind)
    rows = [3, 1, 4, 15]
    batch = objective.collate_static_batch(rows)
    assert batch["input_ids"].shape[1] in (16, 24, 32)
    assert not batch["attention_mask"][:, -1].any()
    expected = objective.compute_loss(objective.network, rows, np.random.default_rng(0))
    torch.testing.assert_close(objective.compute_batch_loss(objective.network, batch), expected)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("model_type", "kind", "imbalance"),
    [
        ("bert", "classifier", "weights"),
        ("bert", "rating", "none"),
        ("camembert", "multi_label", "weights"),
        ("distilbert", "classifier", "dice"),
        ("electra", "soft_labels", "none"),
        ("roberta", "cosine", "none"),
        ("xlm-roberta", "classifier", "none"),
    ],
)
def test_the_static_step_uses_no_operator_that_prevents_graph_capture(tmp_path, model_type, kind, imbalance):
    accelerator, directory = Accelerator(cpu=True), save_base_model(tmp_path / "base", model_type, dropout=0.1)
    objective = create_objective(accelerator, directory, kind, SPEC.model_copy(update={"imbalance": imbalance}))
    batch = objective.collate_static_batch([0, 1, 2])
    with (
        nullcontext()
        if kind == "cosine"
        else prune_unused_embeddings(
            objective.network, read_model_config(directory, "m"), objective.collect_token_ids()
        )
    ):
        runner = StepRunner(accelerator, objective, None)
        runner.run_step([0, 1, 2], 1e-3, [0])
        with OperatorRecorder() as recorder:
            runner._run_static_step(batch)
    assert "_fused_adamw_" in recorder.names
    # These read a tensor's values on the host, or create a tensor from host data.
    assert not recorder.names & {"_local_scalar_dense", "equal", "nonzero", "masked_select", "lift_fresh"}


def test_validation_windows_can_have_tokens_outside_the_trained_embeddings(tmp_path):
    directory, texts = save_base_model(tmp_path / "base", "bert"), [("dog " * 50 + "cat bird " * 20,), ("rain",)]
    objective = create_objective(Accelerator(cpu=True), directory, spec=TopicsTrainingSpec(name="m"), pairs=texts)
    expected = objective.compute_valid_logits()
    assert (len(objective._valid), len(expected)) == (3, 2)
    assert objective._tokenizer.backend.token_to_id("cat") not in objective.collect_token_ids()
    with prune_unused_embeddings(
        objective.network, read_model_config(directory, "base"), objective.collect_token_ids()
    ):
        np.testing.assert_allclose(objective.compute_valid_logits(), expected, atol=1e-6)


@pytest.mark.parametrize(("mse", "stale_epochs"), [(0.4, 0), (0.6, 1)])
def test_a_best_score_with_other_metrics_is_compared_by_its_loss(mse, stale_epochs):
    state = TrainingState(best_score=[0.9, -0.5])
    state.record_epoch({"r2": 1 - mse, "pearson": 0.8, "mse": mse}, 1, torch.nn.Linear(1, 1))
    assert state.stale_epochs == stale_epochs


def test_static_batches_respect_max_length_and_exclude_dynamic_steps(tmp_path):
    accelerator, directory = Accelerator(cpu=True), save_base_model(tmp_path / "base", "bert")
    objective = create_objective(accelerator, directory, pairs=[("dog " * 16, "cat " * 16)])
    objective._tokenizer.max_length = 40
    assert objective.collate_static_batch([0])["input_ids"].shape == (1, 40)
    assert objective.collate_static_batch([0] * 500) is None
    contrastive = create_objective(accelerator, directory, spec=SPEC.model_copy(update={"contrastive": 1}))
    assert contrastive.collate_static_batch([0]) is None
    assert create_objective(accelerator, save_base_model(tmp_path / "mpnet", "mpnet")).collate_static_batch([0]) is None
