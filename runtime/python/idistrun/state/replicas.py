"""What DistributedDataParallel means for a commit: which tensors all ranks have, and in what order it adds them."""

from __future__ import annotations

import sys
from typing import Any

from idistrun.state.instances import instances_of

Order = list[int]  # of a wrapper's parameters


def _parameters(wrapper: Any) -> list[Any]:
    ignored = wrapper.parameters_to_ignore
    return [each for name, each in wrapper.module.named_parameters() if name not in ignored]


class Replicas:
    def __init__(self) -> None:
        wrappers = instances_of("torch.nn.parallel.DistributedDataParallel")
        # By the shapes of their parameters, which tell them apart in the next generation too.
        self.wrappers = [(repr([tuple(each.shape) for each in _parameters(one)]), one) for one in wrappers]
        self.wrappers.sort(key=lambda pair: pair[0])
        self.parameters = [each for wrapper in wrappers for each in _parameters(wrapper)]
        self.optimizers = instances_of("torch.optim.Optimizer") if wrappers else []
        self.orders: dict[str, Order] = {}

    def addresses(self) -> set[int]:
        """Of the parameters, and of what optimizers keep for them."""
        tensors = list(self.parameters)
        for optimizer in self.optimizers:
            state = getattr(optimizer, "state", {})
            tensors += [each for parameter in self.parameters for each in state.get(parameter, {}).values()]
        plain = (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter) if tensors else ()
        return {each.data_ptr() for each in tensors if type(each) in plain and each.layout == self.parameters[0].layout}

    def bucket_orders(self) -> dict[str, Order]:
        """Collective. DDP sorts its buckets after its first step. From three ranks on, a sum's bits depend on that."""
        for key, wrapper in self.wrappers:
            if key in self.orders or not _can_replay(wrapper):
                continue
            # Its next forward pass would, and by then the order of the first step may be gone with the process.
            wrapper._has_rebuilt_buckets = wrapper._has_rebuilt_buckets or wrapper.reducer._rebuild_buckets()
            if wrapper._has_rebuilt_buckets:
                numbers = {id(each): number for number, each in enumerate(_parameters(wrapper))}
                buckets = wrapper.reducer._get_zeros_like_grad_buckets()
                self.orders[key] = [numbers[id(each)] for bucket in buckets for each in bucket.parameters()]
        return self.orders

    def replay(self, orders: dict[str, Order]) -> None:
        """Collective. Shows each wrapper gradients of zero in that order, as its first step would."""
        for key, wrapper in self.wrappers:
            if key not in orders or wrapper._has_rebuilt_buckets:
                continue
            parameters = _parameters(wrapper)
            wrapper.reducer.prepare_for_backward([])
            for number in orders[key]:
                parameters[number].backward(sys.modules["torch"].zeros_like(parameters[number]))
            wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
            wrapper.zero_grad()


def _can_replay(wrapper: Any) -> bool:
    is_sparse = any(getattr(module, "sparse", False) is True for module in wrapper.modules())
    return bool(wrapper.process_group.size() > 2 and not wrapper.static_graph and not is_sparse)
