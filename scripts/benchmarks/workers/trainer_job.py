"""Trains a tiny BERT with Hugging Face's Trainer, and says when its first step was done.

The first generation goes on until it is killed. The same script runs under every launcher.
"""

import os
import sys
import time
from typing import Any

import pandas
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


class SayFirstStep(TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, arguments: Any, state: Any, control: Any, **more: Any) -> None:
        if state.global_step == 1:
            os.write(1, f"{restarts} {arguments.process_index} {os.getpid()} {time.monotonic()}\n".encode())
        time.sleep(0.05)


rows = pandas.DataFrame({"input_ids": torch.arange(64 * 8).reshape(64, 8).tolist(), "labels": [0, 1] * 32})
sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model("bert", vocab_size=512, **sizes))
arguments = TrainingArguments(
    sys.argv[1],
    max_steps=10**6,
    use_cpu=True,
    ddp_backend="gloo",
    report_to="none",
    save_strategy="no",
    logging_strategy="no",
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=Dataset.from_pandas(rows), callbacks=[SayFirstStep()]).train()
