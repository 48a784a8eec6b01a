"""An ordinary Accelerate script."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(8, 1)
data = torch.utils.data.TensorDataset(torch.eye(8), torch.arange(8.0).unsqueeze(1))
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), lr=0.1), torch.utils.data.DataLoader(data, batch_size=2)
)
for inputs, targets in loader:
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
    optimizer.step()
total = sum(p.sum().item() for p in model.parameters())
print(f"result {accelerator.process_index} {accelerator.num_processes} {total!r}")
accelerator.end_training()
