"""An ordinary Lightning script."""

import os

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Regression()
data = torch.utils.data.TensorDataset(torch.eye(8), torch.arange(8.0).unsqueeze(1))
shape = {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "num_nodes": int(os.environ["GROUP_WORLD_SIZE"])}
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", max_epochs=3, enable_progress_bar=False, **shape)
trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=2))
print(f"result {trainer.global_rank} {trainer.world_size} {sum(p.sum().item() for p in model.parameters())!r}")
