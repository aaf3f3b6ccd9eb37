"""The functions of CPython's and torch's stable C interfaces that a launch calls.

Pointers that compiled code only passes on are int64.
"""

import ctypes
import sys
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding
from numba import types

_LIBRARY_NAMES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_LIBRARY_NAME = _LIBRARY_NAMES.get(sys.platform, "libtorch_cpu.so")
_TORCH = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY_NAME))
_PYTHON = ctypes.pythonapi
_INT64, _STATUS = types.int64, types.int32
INT64_PTR = types.CPointer(types.int64)

DTYPE_CODES = {
    torch.float32: _TORCH.aoti_torch_dtype_float32(),
    torch.float64: _TORCH.aoti_torch_dtype_float64(),
}


def _declare_function(library: Any, name: str, return_type: Any, *parameter_types: Any) -> Any:
    # Linked by name, not by address, so that cached code is valid in a later process.
    binding.add_symbol(f"fused_ntm_{name}", ctypes.cast(library[name], ctypes.c_void_p).value)
    return types.ExternalFunction(f"fused_ntm_{name}", return_type(*parameter_types))


get_tuple_size = _declare_function(_PYTHON, "PyTuple_Size", _INT64, _INT64)
get_tuple_item = _declare_function(_PYTHON, "PyTuple_GetItem", _INT64, _INT64, _INT64)
get_attribute = _declare_function(_PYTHON, "PyObject_GetAttr", _INT64, _INT64, _INT64)
decref = _declare_function(_PYTHON, "Py_DecRef", types.void, _INT64)
unbox_integer = _declare_function(_PYTHON, "PyLong_AsLongLong", _INT64, _INT64)
unbox_address = _declare_function(_PYTHON, "PyLong_AsVoidPtr", _INT64, _INT64)
unbox_float = _declare_function(_PYTHON, "PyFloat_AsDouble", types.float64, _INT64)
get_pending_error = _declare_function(_PYTHON, "PyErr_Occurred", _INT64)
release_gil = _declare_function(_PYTHON, "PyEval_SaveThread", _INT64)
acquire_gil = _declare_function(_PYTHON, "PyEval_RestoreThread", types.void, _INT64)

# These take a tensor handle, and write their result through the last argument.
get_data_pointer = _declare_function(_TORCH, "aoti_torch_get_data_ptr", _STATUS, INT64_PTR, INT64_PTR)
get_dtype = _declare_function(_TORCH, "aoti_torch_get_dtype", _STATUS, INT64_PTR, INT64_PTR)
get_rank = _declare_function(_TORCH, "aoti_torch_get_dim", _STATUS, INT64_PTR, INT64_PTR)
get_size = _declare_function(_TORCH, "aoti_torch_get_size", _STATUS, INT64_PTR, _INT64, INT64_PTR)
get_stride = _declare_function(_TORCH, "aoti_torch_get_stride", _STATUS, INT64_PTR, _INT64, INT64_PTR)

parallel_for = _declare_function(_TORCH, "torch_parallel_for", _STATUS, *[_INT64] * 4, INT64_PTR)

# The only private API used: a tensor handle is a pointer to the value of this attribute, the TensorImpl*.
IMPL_ATTRIBUTE = sys.intern("_cdata")
if not hasattr(torch.Tensor, IMPL_ATTRIBUTE):
    raise ImportError(f"the tensors of torch {torch.__version__} have no attribute {IMPL_ATTRIBUTE}")
