"""Computes one node on ggml's CPU backend, and counts how often our kernels did the work."""

import ctypes
import functools
import itertools
import os
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

from llama_cpp import _library

GGML_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, np.dtype(np.int32): 26}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def ggml(name, *arguments):
    function = _library.load("ggml")[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


class Graph:
    def __enter__(self):
        self._context = ggml("init", InitParams(2**26))
        return self

    def __exit__(self, *exception):
        ggml("free", self._context)

    def __call__(self, name, *arguments):
        return ggml(name, self._context, *arguments)

    def tensor(self, array, ggml_type=None, shape=None):
        """For a type that NumPy lacks, `array` holds the bytes and `shape` counts the numbers."""
        shape = shape or array.shape
        ggml_type = GGML_TYPES[array.dtype] if ggml_type is None else int(ggml_type)
        made = self("new_tensor", ggml_type, len(shape), (c_int64 * 4)(*shape[::-1]))
        ctypes.memmove(ggml("get_data", made), array.tobytes(), array.nbytes)
        return made

    def result(self, node, shape, n_threads):
        result = np.full(shape, np.nan, np.float32)
        assert ggml("nbytes", node).value == result.nbytes
        ctypes.memmove(ggml("get_data", node), result.ctypes.data, result.nbytes)  # so that a gap shows
        ggml("build_forward_expand", graph := self("new_graph"), node)
        self("graph_compute_with_ctx", graph, n_threads)
        ctypes.memmove(result.ctypes.data, ggml("get_data", node), result.nbytes)
        return result


@functools.cache
def operation(name):
    return next(op for op in itertools.count() if ctypes.cast(ggml("op_name", op), c_char_p).value == name.encode())


def kernel_runs(name):
    """How many nodes of an operation, such as "MUL_MAT", our kernels have computed: the variant's, if there is one."""
    variant = os.environ.get("KERNEL_VARIANT")
    count = (ctypes.CDLL(variant) if variant else _library.load("ggml"))["patched_runs"]
    count.restype = c_uint64
    return count(operation(name))
