"""Trains a small model with dropout on shuffled data, in the framework that its first argument names, and prints the
weights. With a step as the second, the last rank sends itself SIGTERM there. With "plain", it has no callback."""

import hashlib
import os
import signal
import sys

import idistrun
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

FRAMEWORK, EVENT = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else ""
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BACKEND, LOADERS = os.environ.get("BACKEND"), int(os.environ.get("LOADERS", 0))
EPOCHS, BATCH = 3, 8 // SIZE  # so an epoch has 8 batches

torch.manual_seed(0)
inputs = torch.randn(64, 8)
DATA = [{"x": x, "labels": x.sum()} for x in inputs]
steps = []


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))

    def forward(self, x, labels):
        if self.training:
            steps.append(1)
            if str(len(steps)) == EVENT and RANK == SIZE - 1:
                os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": (self.layers(x).squeeze(1) - labels).square().mean()}


def with_transformers(net):
    from transformers import Trainer, TrainingArguments

    options = {
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "dataloader_num_workers": LOADERS,
    }
    options |= {"num_train_epochs": EPOCHS, "eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 2}
    arguments = TrainingArguments("out", use_cpu=True, learning_rate=0.01, report_to=[], **options)
    callbacks = [] if EVENT == "plain" else [idistrun.TrainerCallback()]
    trainer = Trainer(net, arguments, train_dataset=DATA, eval_dataset=DATA[:16], callbacks=callbacks)
    trainer.train(resume_from_checkpoint=idistrun.TrainerCallback.last_checkpoint("out"))


def with_lightning(net):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return self.net(**batch)

        def validation_step(self, batch):
            self.log("valid", self.net(**batch)["loss"], sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    callback = idistrun.LightningCallback()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=SIZE,
        strategy=lightning.pytorch.strategies.DDPStrategy(process_group_backend=BACKEND) if SIZE > 1 else "auto",
        max_epochs=EPOCHS,
        accumulate_grad_batches=2,
        val_check_interval=0.5,
        log_every_n_steps=1,
        logger=False,
        callbacks=[] if EVENT == "plain" else [callback],
    )
    loaders = DataLoader(DATA, BATCH, shuffle=True, num_workers=LOADERS), DataLoader(DATA[:16], BATCH)
    trainer.fit(Module(), *loaders, ckpt_path=callback.checkpoint)


def with_ignite(net):
    from ignite.engine import Engine, Events

    dist.init_process_group(BACKEND or "gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    sampler = DistributedSampler(DATA) if SIZE > 1 else None

    def step(engine, batch):
        optimizer.zero_grad()
        output = model(**batch)
        output["loss"].backward()
        optimizer.step()
        return output

    engine = Engine(step)
    if EVENT != "plain":
        to_save = {"model": model, "optimizer": optimizer, "schedule": schedule}
        idistrun.IgniteHandler(to_save).attach(engine, resume=True)
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: schedule.step())
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: sampler and sampler.set_epoch(engine.state.epoch))
    engine.run(DataLoader(DATA, BATCH, shuffle=not sampler, sampler=sampler, num_workers=LOADERS), max_epochs=EPOCHS)


def with_accelerate(net):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 0.01), DataLoader(DATA, BATCH)
    )
    for batch in loader:
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        optimizer.step()
        assert len(accelerator.gather_for_metrics(batch["labels"])) == 8 and accelerator.reduce(loss) > 0


if BACKEND:
    import idistrun.torch

    if FRAMEWORK in ("transformers", "accelerate"):
        dist.init_process_group(BACKEND)
net = Net()
torch.manual_seed(RANK)
with torch.profiler.profile() if BACKEND else open(os.devnull) as profile:
    globals()["with_" + FRAMEWORK](net)
weights = hashlib.sha256(repr([each.tolist() for each in net.parameters()]).encode()).hexdigest()
titles = {event.name.partition(":")[0] for event in profile.events() if ":all_reduce" in event.name} if BACKEND else []
print(f"\nresult {weights} {len(steps)} {','.join(titles)}\n", end="")
if dist.is_initialized():
    dist.destroy_process_group()
