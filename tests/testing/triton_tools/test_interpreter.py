import os

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="kernels run on the GPU")


@triton.jit
def load_and_cast(source, index, target):
    return tl.load(source + index).to(target.dtype.element_ty)


@triton.jit
def cast_kernel(source, target, block_count):
    for block in range(block_count):
        index = block * 1024 + tl.arange(0, 1024)
        tl.store(target + index, load_and_cast(source, index, target))


def test_interpreter_bfloat16_conversion_matches_torch_in_dynamic_loop():
    values = torch.randint(-(2**31), 2**31, (4096,), dtype=torch.int32).view(torch.float32)
    values[:6] = torch.tensor([torch.inf, -torch.inf, torch.nan, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38])
    for source in (values, values.bfloat16()):
        target = torch.empty(4096, dtype=torch.bfloat16 if source is values else torch.float32)
        cast_kernel[(1,)](source, target, 4)
        torch.testing.assert_close(target, source.to(target.dtype), rtol=0, atol=0, equal_nan=True)
