"""An ordinary Trainer script on a tiny model. Its first generation fails."""

import os
import sys

was_preloaded = {"pyarrow", "pandas", "datasets", "transformers.trainer"} <= set(sys.modules)
os.environ["HF_HOME"] = "cache"
os.environ["TOKENIZERS_PARALLELISM"] = "false"


def main():
    import datasets
    import pandas
    import torch
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

    set_seed(1)
    rows = pandas.DataFrame({"input_ids": torch.arange(256).reshape(32, 8).tolist()})
    data = datasets.Dataset.from_pandas(rows).map(lambda row: {"labels": row["input_ids"][0] % 16 // 8}, num_proc=2)
    config = BertConfig(
        vocab_size=256, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model = BertForSequenceClassification(config)
    options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "disable_tqdm": True}
    Trainer(model, TrainingArguments("out", max_steps=3, save_strategy="no", **options), train_dataset=data).train()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(1)
    total = sum(each.sum().item() for each in model.parameters())
    print("result", was_preloaded, datasets.config.HF_DATASETS_CACHE, total)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
