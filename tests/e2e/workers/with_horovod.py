"""An ordinary Horovod script. Its argument is how many times to initialise: MPI allows only once."""

import socket
import sys

import horovod.torch as hvd
import torch

for turn in range(int(sys.argv[1])):
    hvd.init()
    total = hvd.allreduce(torch.tensor([hvd.rank() + 1]), op=hvd.Sum).item()
    sys.stdout.write(
        f"turn {turn} over {'gloo' if hvd.gloo_enabled() else 'mpi'} on {socket.gethostname()}: "
        f"rank {hvd.rank()}/{hvd.size()} local {hvd.local_rank()}/{hvd.local_size()} "
        f"cross {hvd.cross_rank()}/{hvd.cross_size()} sum {total}\n"
    )
    sys.stdout.flush()
    hvd.shutdown()
