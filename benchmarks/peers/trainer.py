"""Train with the transformers Trainer on a CSV of text,label, on Sentmill's schedule.

Prints its reported rows per second, its accuracy on a second file, and the seconds that this evaluation took.
"""

import argparse
import csv
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("input", type=Path)
parser.add_argument("--test", type=Path)
parser.add_argument("--batch-size", type=int)
parser.add_argument("--epochs", type=int)
parser.add_argument("--learning-rate", type=float)
parser.add_argument("--steps", type=int, default=-1, help="the maximum number of steps")
parser.add_argument("--tuned", action="store_true", help="bf16 where faster, length grouping, no NaN filter")
options = parser.parse_args()


def read_rows(path: Path) -> list[dict]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def encode_rows(rows: list[dict]) -> list[dict]:
    return [{**tokenizer(row["text"], truncation=True), "label": labels.index(row["label"])} for row in rows]


labels = sorted({row["label"] for row in read_rows(options.input)})
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(labels))
tuning = {}
if options.tuned:
    # Emulated bf16 is slower than fp32.
    has_bf16 = (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if torch.cuda.is_available()
        else torch.cpu._is_avx512_bf16_supported()
    )
    # The NaN filter synchronizes with the host in each step, and cuDNN compiles attention for each batch shape.
    tuning = {"bf16": has_bf16, "train_sampling_strategy": "group_by_length", "logging_nan_inf_filter": False}
    torch.backends.cuda.enable_cudnn_sdp(False)
with TemporaryDirectory() as directory:
    settings = TrainingArguments(
        directory,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        num_train_epochs=options.epochs,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        warmup_steps=0.1,
        weight_decay=0.01,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
        **tuning,
    )
    trainer = Trainer(model, settings, train_dataset=encode_rows(read_rows(options.input)), processing_class=tokenizer)
    metrics = {"rows_per_second": trainer.train().metrics["train_samples_per_second"]}
    trainer.save_model()
    evaluation_start, evaluation_cpu_start = time.perf_counter(), time.process_time()
    if options.test:
        predicted = trainer.predict(encode_rows(read_rows(options.test)))
        metrics["accuracy"] = float((predicted.predictions.argmax(1) == predicted.label_ids).mean())
    metrics["evaluation_seconds"] = time.perf_counter() - evaluation_start
    metrics["evaluation_cpu_seconds"] = time.process_time() - evaluation_cpu_start
print(json.dumps(metrics))
