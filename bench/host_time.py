"""The host's time per launch and per call of the Triton backend: ``python -m bench.host_time``.

With a GPU, it is the time to enqueue the work. Without one, Triton's launcher calls the tests' stub of
the CUDA driver, and torch's ops run on small CPU tensors. Each time is the minimum of many samples.
"""

import sys
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest import mock

import torch

import fused_ntm
from fused_ntm import functional
from tests.kernels.gpu.simulator.driver_stub import install_driver_stub

SAMPLE_COUNT, CALLS_PER_SAMPLE = 200, 5  # few enough calls that the driver's launch queue never fills


def measure_microseconds(function, device):
    samples = []
    for _ in range(SAMPLE_COUNT):
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS_PER_SAMPLE):
            function()
        samples.append(time.perf_counter() - start)
    return min(samples) / CALLS_PER_SAMPLE * 1e6


class EmptyOp(torch.autograd.Function):
    """Replaces the NTM's op, to measure torch's own overhead for such a call."""

    @staticmethod
    def forward(ctx, features, *parameters):
        ctx.save_for_backward(*parameters)
        return torch.empty_like(features)

    @staticmethod
    def backward(ctx, grad):
        return None, *map(torch.empty_like, ctx.saved_tensors)


def make_cases(device):
    """By name, a function that returns one tensor, and the tensors to differentiate with respect to."""

    def make_tensors(*shapes):
        return [torch.rand(shape, device=device, requires_grad=True) for shape in shapes]

    address = make_tensors((2, 128, 20), (2, 1, 20), (2, 1), (2, 1), (2, 1, 3), (2, 1), (2, 1, 128))
    write = make_tensors((2, 128, 20), (2, 1, 128), (2, 1, 20), (2, 1, 20))
    # Small weights, because with the stub the host also executes torch's GEMMs and copies.
    ntm = fused_ntm.NTM(10, 8, hidden_size=8, memory_size=(16, 4), device=device)
    lstm = fused_ntm.LSTM(10, 32, device=device)
    input = torch.randn(2, 2, 10, device=device)
    features = torch.empty(4, ntm.output.in_features, device=device)
    weights, output_layer = (
        [*ntm.controller.parameters(), *ntm.heads.parameters(), ntm.initial_reads],
        ntm.output,
    )

    def run_empty_op():
        packed_features = EmptyOp.apply(features, ntm.initial_weights.softmax(-1), *weights)
        return output_layer(packed_features).view(2, 2, -1)

    return {
        "address": (lambda: functional.address(*address), address),
        "write": (lambda: functional.write(*write), write),
        "NTM": (lambda: ntm(input)[0], list(ntm.parameters())),
        "NTM with lengths": (lambda: ntm(input, lengths=[1, 2])[0], list(ntm.parameters())),
        "NTM with an empty op": (run_empty_op, list(ntm.parameters())),
        "LSTM": (lambda: lstm(input)[0], list(lstm.parameters())),
    }


def run_training_call(forward, inputs, grad_output):
    torch.autograd.grad(forward(), inputs, grad_output)


def record_launches(function):
    """The last launch of each kernel in ``function()``: through the launch cache, and through Triton."""
    from fused_ntm_kernels.gpu.runtime.launch import launch_kernel

    launches = {}

    def record_launch(kernel, grid, *arguments, **options):
        launches[kernel.__name__] = (
            partial(launch_kernel, kernel, grid, *arguments, **options),
            partial(kernel[grid], *arguments, enable_fp_fusion=True, **options),
        )
        launch_kernel(kernel, grid, *arguments, **options)

    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if (
                name.startswith("fused_ntm_kernels.gpu.")
                and vars(module).get("launch_kernel") is launch_kernel
            ):
                patches.enter_context(mock.patch.object(module, "launch_kernel", record_launch))
        function()
    return launches


def print_row(*values):
    print(
        "|",
        " | ".join(f"{value:.1f}" if isinstance(value, float) else value for value in values),
        "|",
        flush=True,
    )


def print_tables(device):
    launches = {}
    print_row("Call", "Forward without gradients, µs", "Forward + backward, µs")
    print("|---|--:|--:|")
    for name, (forward, inputs) in make_cases(device).items():
        training_call = partial(run_training_call, forward, inputs, torch.ones_like(forward()))
        launches |= record_launches(training_call)
        with torch.no_grad():
            inference_time = measure_microseconds(forward, device)
        print_row(name, inference_time, measure_microseconds(training_call, device))
    print()
    print_row("Repeated launch", "Cached, µs", "Through Triton, µs")
    print("|---|--:|--:|")
    for name, functions in launches.items():
        print_row(f"`{name}`", *[measure_microseconds(function, device) for function in functions])


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.cuda.get_device_name() if device == "cuda" else "Driver stub", end="\n\n")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the stub leaves every output uninitialized
    with nullcontext() if device == "cuda" else install_driver_stub(), fused_ntm.use_backend("triton"):
        print_tables(device)


if __name__ == "__main__":
    main()
