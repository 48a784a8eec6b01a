"""Trains a small model with dropout on shuffled data, in the framework that its first argument names, and prints the
weights. With a batch as the second, the last rank sends itself SIGTERM there. With "plain", it has no callback.

KILLS has a batch for each generation, at which the last rank kills itself. SETUP has words that vary the training."""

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
BACKEND, SETUP = os.environ.get("BACKEND"), os.environ.get("SETUP", "").split()
KILL = os.environ.get("KILLS", "").split()[int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) :][:1]
EPOCHS, BATCH = 3, 4 if SIZE > 1 else 8
WORKERS = int("workers" in SETUP or "persistent" in SETUP)
OPTIONS = {} if "paced" in SETUP else {"commit_every": 1}

torch.manual_seed(0)
inputs = torch.randn(8 * BATCH * SIZE, 8)  # so an epoch has 8 batches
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
            if [str(len(steps))] == KILL and RANK == SIZE - 1:
                os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": (self.layers(x).squeeze(1) - labels).square().mean()}


def loader(data, **options):
    generator = torch.Generator().manual_seed(RANK) if "generator" in SETUP else None
    persistent = "persistent" in SETUP
    return DataLoader(data, BATCH, num_workers=WORKERS, persistent_workers=persistent, generator=generator, **options)


def unfreeze_late(net, epoch):
    """For the start of an epoch. Only on one rank, since DDP does not follow this."""
    if "unfreeze" in SETUP and epoch == 1:
        net.layers[0].requires_grad_(True)


class Stream(torch.utils.data.IterableDataset):
    """It ends within a step of two batches."""

    def __iter__(self):
        return iter(DATA[: 7 * BATCH * SIZE])


def shard(net):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(net, mesh=init_device_mesh("cpu", (SIZE,)))


def with_transformers(net):
    from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

    options = {
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "dataloader_num_workers": WORKERS,
        "dataloader_persistent_workers": "persistent" in SETUP,
        "save_only_model": "only-model" in SETUP,
        "ddp_find_unused_parameters": False,
    }
    options |= {"num_train_epochs": EPOCHS, "eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 2}
    if "stream" in SETUP:
        options["max_steps"] = 9
    if "early" in SETUP:
        options |= {"eval_on_start": True, "save_strategy": "epoch", "num_train_epochs": 6}
        options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    arguments = TrainingArguments("out", use_cpu=True, learning_rate=0.01, report_to=[], **options)
    callbacks = [] if EVENT == "plain" else [idistrun.TrainerCallback(**OPTIONS)]
    callbacks += [EarlyStoppingCallback(3)] if "early" in SETUP else []
    data = Stream() if "stream" in SETUP else DATA
    trainer = Trainer(net, arguments, train_dataset=data, eval_dataset=DATA[:16], callbacks=callbacks)
    trainer.train(resume_from_checkpoint=idistrun.TrainerCallback.last_checkpoint("out"))
    if "twice" in SETUP:
        trainer.train()


def with_lightning(net):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def configure_model(self):
            if "fsdp" in SETUP:
                shard(self.net)

        def on_train_epoch_start(self):
            self.scale = 1 + self.current_epoch
            unfreeze_late(self.net, self.current_epoch)

        def train_dataloader(self):
            return loader(DATA[: len(DATA) - 2 * BATCH * self.current_epoch * ("reload" in SETUP)], shuffle=True)

        def val_dataloader(self):
            return loader(DATA[:16])

        def training_step(self, batch):
            return self.net(**batch)["loss"] * self.scale

        def on_train_batch_end(self, *_):
            with torch.no_grad():
                self.net.layers[0].bias.mul_(0.99)

        def validation_step(self, batch):
            self.log("valid", self.net(**batch)["loss"], sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), plateau]
            return [optimizer], [{"scheduler": each, "monitor": "valid"} for each in schedules]

    callback = idistrun.LightningCallback(**OPTIONS)
    worst = lightning.pytorch.callbacks.ModelCheckpoint(monitor="valid", mode="max")
    strategies = lightning.pytorch.strategies
    strategy = strategies.DDPStrategy(process_group_backend=BACKEND) if SIZE > 1 else "auto"
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=SIZE,
        strategy=strategies.ModelParallelStrategy(SIZE, 1) if "fsdp" in SETUP else strategy,
        max_epochs=EPOCHS,
        accumulate_grad_batches=8 if "one-step" in SETUP else 2,
        val_check_interval=4,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        logger="best" in SETUP,
        reload_dataloaders_every_n_epochs=2 if "reload" in SETUP else 0,
        callbacks=[worst] * ("best" in SETUP) + [callback] * (EVENT != "plain"),
    )
    module = Module()
    trainer.fit(module, ckpt_path=callback.checkpoint)
    if "best" in SETUP:
        module.load_state_dict(torch.load(worst.best_model_path)["state_dict"])
    if "twice" in SETUP:
        trainer.fit_loop.max_epochs += EPOCHS
        trainer.fit(module)


def with_ignite(net):
    from ignite.engine import Engine, Events

    dist.init_process_group(BACKEND or "gloo")
    model = shard(net) if "fsdp" in SETUP else torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if "zero" in SETUP:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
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
        idistrun.IgniteHandler(to_save, **OPTIONS).attach(engine, resume=True)
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: schedule.step())
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: sampler and sampler.set_epoch(engine.state.epoch))
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: unfreeze_late(net, engine.state.epoch - 1))
    data, validation = loader(DATA, shuffle=not sampler, sampler=sampler), loader(DATA[:16])
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: list(validation))
    for _ in range(2 if "twice" in SETUP else 1):
        engine.run(data, max_epochs=EPOCHS)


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
net.layers[0].requires_grad_("unfreeze" not in SETUP)
torch.manual_seed(RANK)
with torch.profiler.profile() if BACKEND else open(os.devnull) as profile:
    globals()["with_" + FRAMEWORK](net)
assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
parameters = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in net.parameters()]
weights = hashlib.sha256(repr([each.tolist() for each in parameters]).encode()).hexdigest()
titles = {event.name.partition(":")[0] for event in profile.events() if ":all_reduce" in event.name} if BACKEND else []
print(f"\nresult {weights} {len(steps)} {','.join(titles)}\n", end="")
if dist.is_initialized():
    dist.destroy_process_group()
