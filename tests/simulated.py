"""A second device without a GPU. It computes on the CPU, but mixes with it no more than CUDA does.

Its tensors say that they are on ``meta``, the one other device that every build of torch knows.
"""

from contextlib import contextmanager

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal}


class MisplacedTensor(Exception):
    """Not a ``RuntimeError``, which the code under test might catch."""


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.content = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise MisplacedTensor(f"{func} was given a tensor of a simulation that is over")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.content})"


class Operations(TorchDispatchMode):
    """``waits`` lists the operations for which the host would have waited for a GPU."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        is_remote, target = any(isinstance(x, Remote) for x in tensors), kwargs.get("device")
        if not is_remote and target != DEVICE:
            return func(*args, **kwargs)
        if name not in _COPIES:
            if name in _INDEXING:  # The indices alone may stay on the host.
                tensors = [args[0], *args[2:3]]
            # So may a single number, unless it is written to.
            written = tensors[:1] if func._schema.is_mutable else []
            for x in [*written, *(x for x in tensors if x.dim() and is_remote)]:
                if not isinstance(x, Remote):
                    raise MisplacedTensor(f"{func} mixes devices: {list(x.shape)} is on the host")
            if any(isinstance(x, torch.Generator) for x in leaves):
                raise MisplacedTensor(f"{func} draws on the device with the host's generator")
        has_mask = name in _INDEXING and any(getattr(i, "dtype", 0) == torch.bool for i in args[1])
        if name in _READS or target == CPU or has_mask:
            self.waits.append(str(func))
        local_args, local_kwargs = tree_map_only(Remote, lambda x: x.content, (args, kwargs))
        result = func(*local_args, **local_kwargs | ({"device": CPU} if target else {}))
        if name is aten.copy_:
            return args[0]
        if target == CPU:
            return result
        result = tree_map_only(torch.Tensor, Remote, result)
        return return_and_correct_aliasing(func, args, kwargs, result) if is_remote else result


class Literals(TorchFunctionMode):
    """torch turns Python values into ``meta`` tensors without an operation, losing them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return torch.tensor(args[1], **{"dtype": args[0].dtype} | kwargs).to(DEVICE)
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == str(DEVICE):
            return func(*args, **kwargs | {"device": None}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = [torch.tensor(i) if isinstance(i, list | np.ndarray) else i for i in index]
            value = [x if torch.is_tensor(x) else args[0].new_full((), x) for x in args[2:]]
            return func(args[0], tuple(index), *value)
        return func(*args, **kwargs)


@contextmanager
def simulated_device():
    """Within it, ``device="meta"`` is the simulated device."""
    with Literals(), Operations() as operations:
        yield operations
