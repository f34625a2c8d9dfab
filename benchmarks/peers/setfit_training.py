"""Train SetFit on a CSV of text,label, with its paper's 20 pairs for each row and label, and measure it on a second."""

import argparse
import json
import sys
import time
from contextlib import redirect_stdout
from tempfile import TemporaryDirectory

import pandas as pd
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("train")
parser.add_argument("test")
parser.add_argument("--steps", type=int, default=-1, help="the maximum number of contrastive steps")
options = parser.parse_args()

train, test = pd.read_csv(options.train), pd.read_csv(options.test)
model = SetFitModel.from_pretrained(options.model)
with TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
    arguments = TrainingArguments(
        directory, num_iterations=20, max_steps=options.steps, save_strategy="no", report_to="none"
    )
    trainer = Trainer(model, arguments, Dataset.from_pandas(train))
    trainer.train()
started = time.perf_counter()
accuracy = float((test.label == list(model.predict(test.text.tolist()))).mean())
result = {"accuracy": accuracy, "steps": trainer.st_trainer.state.global_step}
print(json.dumps(result | {"evaluation_seconds": time.perf_counter() - started}))
