"""Runs train.py with device=cuda on a CPU build of torch: python simulated_cuda.py "ARGUMENTS" ...

Tensors report a CUDA device and compute on the host, so the numbers are real. That reaches the branches for CUDA and
its autocast, and shows mixed devices and each wait of the host. It says nothing of kernels, streams or NCCL.
For each launch, it prints a JSON line with the places that waited in each turn of the loop.
"""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parent.parent
# Autograd and indexing ask C++ for the device's guard and hooks, which a CPU build lacks.
STAND_INS = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
struct PresentCuda final : at::CUDAHooksInterface {
  explicit PresentCuda(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
};
namespace at {
using CUDAHooks = ::PresentCuda;
REGISTER_CUDA_HOOKS(CUDAHooks);
static c10::impl::DeviceGuardImplRegistrar guard(kCUDA, new c10::impl::FakeGuardImpl<kCUDA>());
}
"""


def load_stand_ins():
    library = Path(tempfile.gettempdir(), f"trainlet-cuda-{os.getuid()}-{importlib.metadata.version('torch')}.so")
    if not library.exists():
        package = Path(importlib.util.find_spec("torch").origin).resolve().parent
        paths = [f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib"]
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", *paths, "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, "-o", "stand-ins.so"], input=STAND_INS, text=True, check=True)
        Path("stand-ins.so").replace(library)
    ctypes.CDLL(str(library))


load_stand_ins()  # torch looks for them once, as it is imported

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

MAY_MIX = {"copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_"}
NEEDS_VALUES = {"_local_scalar_dense", "nonzero", "bincount", "masked_select", "equal", "unique_consecutive"}
waits = [[]]


def note_wait(operation):
    ours = [frame for frame in traceback.extract_stack() if ROOT in Path(frame.filename).parents]
    frame = next(
        frame for frame in reversed(ours) if "site-packages" not in frame.filename and frame.filename != __file__
    )
    if threading.current_thread() is threading.main_thread():
        waits[-1].append(f"{Path(frame.filename).name}:{frame.lineno} {operation}")


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device="cuda:0", **layout)
        tensor.values_on_host = values
        return tensor

    def __tensor_flatten__(self):
        return ["values_on_host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Simulated(inner["values_on_host"])

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, dict(kwargs or {}))


def dispatch(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    from_device = any(isinstance(tensor, Simulated) for tensor in tensors)
    to_device = kwargs["device"].type == "cuda" if kwargs.get("device") else from_device
    if name == "copy_":
        to_device = isinstance(args[0], Simulated)
    if not from_device and not to_device:
        return operator(*args, **kwargs)
    from_host = any(tensor.ndim and not isinstance(tensor, Simulated) for tensor in tensors)
    if from_device and from_host and name not in MAY_MIX:
        raise RuntimeError(f"{name} got tensors on both the CPU and CUDA")
    crosses = name in MAY_MIX and (from_host or not from_device or not to_device)
    by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
    if name in NEEDS_VALUES or by_mask or (crosses and not kwargs.get("non_blocking")):
        note_wait(name)
    on_host = kwargs | {"device": torch.device("cpu")} if kwargs.get("device") else kwargs
    plain_args, plain_kwargs = pytree.tree_map_only(Simulated, lambda tensor: tensor.values_on_host, (args, on_host))
    if name == "_log_softmax" and args[2]:  # only CUDA's kernel goes from half to full precision
        plain_args = (plain_args[0].float(), args[1], False)
    if name == "_log_softmax_backward_data":
        result = operator(*plain_args[:3], args[0].dtype).to(args[3])
    else:
        result = operator(*plain_args, **plain_kwargs)
    if result is None or not to_device:
        return result
    return return_and_correct_aliasing(operator, args, kwargs, pytree.tree_map_only(torch.Tensor, Simulated, result))


class Factories(TorchDispatchMode):
    """Catches the calls that make a tensor on the device from none that is there."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, dict(kwargs or {}))


def set_data(tensor, values):
    """Assigning to `.data` cannot change a tensor's class, and swapping can."""
    if not isinstance(values, Simulated):
        return torch._C.TensorBase.data.__set__(tensor, values)
    is_weight = isinstance(tensor, torch.nn.Parameter)
    torch.utils.swap_tensors(tensor, torch.nn.Parameter(values, tensor.requires_grad) if is_weight else values.detach())


def pretend():
    card = SimpleNamespace(name="H100", total_memory=80e9, major=9, minor=0)
    answers = {"is_available": True, "is_bf16_supported": True, "device_count": 1, "current_device": 0}
    answers |= {"get_device_capability": (9, 0), "get_device_name": card.name, "get_device_properties": card}
    for name in [*answers, "_lazy_init", "set_device", "manual_seed"]:
        setattr(torch.cuda, name, lambda *_, name=name, **__: answers.get(name))
    torch.Tensor.data = property(torch._C.TensorBase.data.__get__, set_data)
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(device=...) is a copy, which Factories sees
    torch.autograd.set_multithreading_enabled(False)
    sys.modules["bitsandbytes"] = None  # it would load a real CUDA library


if __name__ == "__main__":
    pretend()
    sys.path.insert(0, str(ROOT))
    import model
    import train

    model.GPU_CHUNK, model.CHUNK_ROWS = 1, 128
    train.peak_flops = lambda *_: 1e12  # a product of a GPU's size would take seconds
    learning_rate = train.learning_rate
    train.learning_rate = lambda *given: waits.append([]) or learning_rate(*given)
    with Factories():
        for job in sys.argv[1:]:
            waits[:] = [[]]
            train.main([*shlex.split(job), "device=cuda"])
            print(json.dumps({"job": job, "waits": waits}))
