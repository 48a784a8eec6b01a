"""An ordinary ignite script."""

import ignite.distributed as idist
import torch
from ignite.engine import create_supervised_trainer


def train(local_rank):
    torch.manual_seed(idist.get_rank())
    data = torch.utils.data.TensorDataset(torch.eye(8), torch.arange(8.0).unsqueeze(1))
    model = idist.auto_model(torch.nn.Linear(8, 1))
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), lr=0.1))
    create_supervised_trainer(model, optimizer, torch.nn.MSELoss()).run(idist.auto_dataloader(data, batch_size=4), 3)
    print(f"result {idist.get_rank()} {idist.get_world_size()} {sum(p.sum().item() for p in model.parameters())!r}")


with idist.Parallel(backend="gloo") as parallel:
    parallel.run(train)
