"""Runs torch's samples and error cases for its four recurrent layers on the fused ones, per backend."""

import copy
import re
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

import fused_ntm
from fused_ntm.nn.patch import is_patched, suspend_patch
from tests.support.comparison import run_forward_backward


def make_layer(name, sample):
    library = torch.nn if is_patched() else fused_ntm
    return getattr(library, name)(*sample.constructor_input.args, **sample.constructor_input.kwargs)


def run_samples(info, device):
    options = {"device": device, "dtype": torch.float64, "requires_grad": True, "training": True}
    samples = info.module_inputs_func(info, with_packed_sequence=True, **options)
    for sample in samples:
        fused_layer = make_layer(info.module_cls.__name__, sample).to(device, torch.float64)
        forward_input = sample.forward_input
        actual = run_forward_backward(fused_layer, *forward_input.args, **forward_input.kwargs)
        with suspend_patch():
            expected = run_forward_backward(
                fused_ntm.revert(copy.deepcopy(fused_layer)), *forward_input.args, **forward_input.kwargs
            )
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)  # some gradients nearly cancel
    return len(samples)


def run_errors(info, device):
    options = {"device": device, "dtype": torch.float32, "requires_grad": False, "training": True}
    errors, name = info.module_error_inputs_func(info, **options), info.module_cls.__name__
    for error in errors:
        sample = error.module_error_input
        if error.error_on == ModuleErrorEnum.CONSTRUCTION_ERROR:
            with pytest.raises(error.error_type, match=error.error_regex):
                make_layer(name, sample)
        else:
            layer = make_layer(name, sample).to(device)
            with pytest.raises(error.error_type, match=error.error_regex):
                layer(*sample.forward_input.args, **sample.forward_input.kwargs)
    return len(errors)


if __name__ == "__main__":
    for argument in sys.argv[1:]:  # a backend, or "patched_" and a backend for torch's layers
        backend_name = argument.removeprefix("patched_")
        device = "cuda" if backend_name == "triton" and torch.cuda.is_available() else "cpu"
        if (backend_name, device) == ("triton", "cpu"):
            fused_ntm.testing.prepare_interpreter()
        for info in module_db:
            if re.fullmatch(r"nn\.(LSTM|GRU)(Cell)?", info.name):
                with (
                    fused_ntm.use_backend(backend_name),
                    nullcontext() if backend_name == argument else fused_ntm.patch_torch(),
                ):
                    samples, errors = run_samples(info, device), run_errors(info, device)
                print(f"{info.module_cls.__name__} on {argument}: {samples} samples, {errors} errors")
