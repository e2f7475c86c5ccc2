"""A device that computes on the CPU, refuses to mix with it as CUDA does, and counts transfers and waits."""

import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE, CPU = torch.device("meta"), torch.device("cpu")
COUNTS = Counter()  # "upload" does not block; "blocking upload", "download" and "read" wait for the device
LACKING = set()  # types that the device does not have
READING = aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.nonzero_numpy
INDEXING = aten.index.Tensor, aten.index_put_.default, aten.index_put.default


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype in LACKING:
            raise TypeError(f"the device has no {held.dtype}")
        layout = dict(strides=held.stride(), storage_offset=held.storage_offset(), dtype=held.dtype)
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return dispatch(operator, arguments, options or {})

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("a tensor on a device has no array")
        return self.cpu().numpy(force=True)

    def __reduce_ex__(self, protocol):
        return self.held.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copied = OnDevice(self.held.clone()).requires_grad_(self.requires_grad)
        copied._is_param = getattr(self, "_is_param", False)
        return copied


def note_transfer(to_device, non_blocking):
    COUNTS[("upload" if non_blocking else "blocking upload") if to_device else "download"] += 1


def dispatch(operator, arguments, options):
    if operator is aten.to.device:
        return dispatch(aten._to_copy.default, arguments[:1], dict(device=arguments[1], dtype=arguments[2]))
    tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
    on_host = [x for x in tensors if not isinstance(x, OnDevice)]
    reads_device, target = len(on_host) < len(tensors), options.get("device")
    if not reads_device and target != DEVICE:
        return operator(*arguments, **options)
    gives_device = reads_device if target is None else target == DEVICE
    if operator in (aten._to_copy.default, aten.to.dtype_layout):
        if reads_device != gives_device:
            note_transfer(gives_device, options.get("non_blocking"))
            options = options | ({"copy": True} if operator is aten.to.dtype_layout else {})
    elif operator is aten.copy_.default:
        gives_device = isinstance(arguments[0], OnDevice)
        if on_host and arguments[1].ndim:
            note_transfer(gives_device, arguments[2:] == (True,))
    elif reads_device and target is None and any(x.ndim for x in on_host):
        if operator not in INDEXING or not isinstance(arguments[0], OnDevice):
            raise RuntimeError(f"{operator} got tensors on two devices")
        note_transfer(True, False)
    is_masked = operator in INDEXING and any(x is not None and x.dtype == torch.bool for x in arguments[1])
    if is_masked or operator.overloadpacket in READING:
        COUNTS["read"] += 1

    held, held_options = tree_map_only(OnDevice, lambda x: x.held, (arguments, options))
    result = operator(*held, **held_options | ({} if target is None else {"device": CPU}))
    if operator._schema.is_mutable and result is held[0]:
        return arguments[0]
    if not gives_device:
        return result
    is_inference = arguments[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(is_inference):
        return tree_map_only(torch.Tensor, OnDevice, result)


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return dispatch(operator, arguments, options or {})


def built_on_the_host(make):
    """torch builds a tensor from Python values without a call that a mode would see."""

    def made(data, dtype=None, device=None, **options):
        tensor = make(data, dtype=dtype, **options)
        return tensor if device is None else tensor.to(device)

    return made


@contextmanager
def as_the_gpu(module, lacking=()):
    """In this block, --cuda or --device meta puts that script's agent on the stand-in."""
    builders = {name: built_on_the_host(getattr(torch, name)) for name in ("tensor", "as_tensor")}
    find_device = module.find_device
    COUNTS.clear()
    LACKING.update(lacking)
    module.widest_float.cache_clear()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        with (
            mock.patch.object(module, "find_device", lambda args: DEVICE if args.cuda else find_device(args)),
            mock.patch.object(torch.accelerator, "current_accelerator", return_value=DEVICE),
            mock.patch.multiple(torch, **builders),
            mock.patch.object(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused"),
            mock.patch("torch.nn.utils.clip_grad._device_has_foreach_support", return_value=True),
            Mode(),
        ):
            yield COUNTS
    finally:
        LACKING.clear()
        torch.__future__.set_overwrite_module_params_on_conversion(False)
