"""What the scenario `fine_tune` needs from Transformers: `prepare` before it, and `compare` after it."""

import json
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

NAME = "distilbert/distilgpt2"
model = AutoModelForCausalLM.from_pretrained(NAME).eval()

if sys.argv[1] == "prepare":
    text = " ".join(f"Rank {rank} waits for rank {rank + 1}, which has not come." for rank in range(30))
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0, : 12 * 16].view(12, 16)
    save_file({"tokens": tokens}, "tokens.safetensors")
    Path("published.safetensors").symlink_to(hf_hub_download(NAME, "model.safetensors"))
    model.save_pretrained("sharded", max_shard_size="100MB")
    torch.save(model.state_dict(), "state.pt")
    model.config.save_pretrained("tuned")
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    schedule = get_cosine_schedule_with_warmup(optimizer, 2, 5)
    tokens, losses = load_file("tokens.safetensors")["tokens"], []
    for batch in tokens.split(3):
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        final = [each(tokens, labels=tokens).loss.item() for each in (model, type(model).from_pretrained("tuned"))]
    print(json.dumps({"losses": losses, "final": final}))
