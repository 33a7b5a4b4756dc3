"""Where a model's layers go: experts kept on the CPU, remote workers, and fitting to free device memory."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_char_p, c_int32, c_int64, c_void_p

from .. import llama_cpp as raw
from .._errors import EngineError, InvalidArgumentError, ModelLoadError
from .bridge import Function, take_text
from .log import logger
from .params import sized

_cpu_buffer_type = Function("shim_cpu_buffer_type", c_void_p)
_expert_pattern = Function("shim_expert_pattern", c_int32)
_list_devices = Function("shim_list_devices", c_char_p, c_void_p, c_int64)
_fit = Function("shim_fit", c_char_p, c_void_p, c_void_p, c_void_p, c_void_p, c_int64)

_FREE_BYTES_A_DEVICE = 2**30


def keep_experts_on_cpu(params: raw.llama_model_params, layers: int | None) -> None:
    """For the first `layers` layers, or for all if that is None."""
    buffer_type = c_void_p()
    _cpu_buffer_type(ctypes.byref(buffer_type))
    patterns = [take_text(_expert_pattern(layer)) for layer in ([-1] if layers is None else range(layers))]
    overrides = [raw.llama_model_tensor_buft_override(pattern, buffer_type) for pattern in patterns]
    table = (raw.llama_model_tensor_buft_override * (len(overrides) + 1))(*overrides)
    params.tensor_buft_overrides = ctypes.cast(table, c_void_p)


def use_rpc_servers(params: raw.llama_model_params, servers: str | Sequence[str]) -> None:
    """Offload to these workers first, then to the local GPUs."""
    names = servers if isinstance(servers, Sequence) and not isinstance(servers, str) else str(servers).split(",")
    endpoints = [str(name).strip() for name in names]
    capacity, count = raw.llama_max_devices(), 0
    devices = (c_void_p * (capacity + 1))()
    for endpoint in (*endpoints, None):
        if endpoint is not None:
            host, _, port = endpoint.rpartition(":")
            if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
                raise InvalidArgumentError(f"rpc_servers takes host:port addresses, not {endpoint!r}.")
        try:
            tail = ctypes.byref(devices, count * ctypes.sizeof(c_void_p))
            count += _list_devices(endpoint and endpoint.encode(), tail, capacity - count)
        except EngineError as error:
            raise ModelLoadError(f"Cannot use the RPC server {endpoint}: {error}.") from None
    params.devices = ctypes.cast(devices, c_void_p)


def fit(path: str, model: raw.llama_model_params, context: raw.llama_context_params, reserved: int) -> None:
    """Offload as much as leaves a gigabyte, and `reserved` bytes more, free on each device."""
    split = (ctypes.c_float * raw.llama_max_devices())()
    overrides = (raw.llama_model_tensor_buft_override * raw.llama_max_tensor_buft_overrides())()
    trial = sized(context, 0)
    addresses = ctypes.addressof(model), ctypes.addressof(trial)
    if not _fit(os.fsencode(path), *addresses, split, overrides, _FREE_BYTES_A_DEVICE + reserved):
        logger.warning("n_gpu_layers='auto' found no placement that fits the free device memory.")
    context.n_ctx = trial.n_ctx
    # The parameters now point into these.
    vars(model)["_fitted"] = split, overrides
