"""The functions of the tuner's subprocesses: they compile, verify and time one configuration of a layer."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fused_ntm
from fused_ntm import backends, testing
from fused_ntm.benchmark.cases.base import make_uneven_lengths
from fused_ntm.benchmark.tuning.problems import Problem
from fused_ntm.testing.timer import Call, list_tensors, make_output_gradient, time_calls
from fused_ntm_kernels.gpu.rnn.config import DTYPES, LayerKey, Partition
from fused_ntm_kernels.gpu.rnn.tuning_table import MODES, Entry, override_entry
from fused_ntm_kernels.interface import CELLS

LENGTHS = (4, 16, 64, 256)  # the T at which a tuned layer is timed against cuDNN
CHECK_LENGTH = 6  # uses each slot of the exchange buffer with both tags, and then again
NARROW_INPUT_SIZE = 16  # leaves the recurrent kernel nearly all of a call's time
# Relative L2 errors against float64: three roundings of a 16-bit or TF32 operand, or a float32 sum's error.
TOLERANCES = {
    "bfloat16": 3 * 2.0**-7,
    "float16": 3 * 2.0**-10,
    "tf32": 3 * 2.0**-10,
    "float32": 100 * 2.0**-23,
}


class Measurement(NamedTuple):
    """Describes the call that a `Timer` receives."""

    candidate: Partition | str  # a partition, "fused" for the selected partitions, or "cudnn"
    mode: str  # "forward" or "backward" for a partition, else one of MODES
    length: int
    device: torch.device


Timer = Callable[[Call, Measurement], float]


def measure_seconds(call: Call, measurement: Measurement) -> float:
    """The wall time per call of consecutive calls, which is the larger of the host time and the GPU time."""
    call()
    estimate = time_calls(call, 1, measurement.device)[0]
    if estimate > 1e-3:
        return min(estimate, time_calls(call, 2, measurement.device)[0])
    return min(time_calls(call, 3, measurement.device)[0] for _ in range(2))


@contextmanager
def _use_partitions(layer: LayerKey, forward: Partition | None, backward: Partition | None) -> Iterator[None]:
    """The precision flag is left set: the process belongs to the tuner."""
    torch.backends.cudnn.allow_tf32 = layer.precision == "tf32"
    entry = Entry(layer.cell, layer.precision, (1, layer.hidden_size), (1, 1), forward, backward, {})
    with override_entry(entry), fused_ntm.use_backend("triton"):
        yield


@lru_cache(maxsize=8)
def _build_module(layer: LayerKey, input_size: int, device: torch.device, bidirectional: bool = False) -> Any:
    torch.manual_seed(0)
    options = {"bidirectional": bidirectional, "device": device, "dtype": DTYPES[layer.precision]}
    return getattr(fused_ntm, layer.cell)(input_size, layer.hidden_size, **options)


def _make_input(module: Any, length: int, batch_size: int, is_packed: bool = False) -> Any:
    weight = module.weight_ih_l0
    input = torch.randn(length, batch_size, module.input_size, dtype=weight.dtype, device=weight.device)
    packed = pack_padded_sequence(input, make_uneven_lengths(length, batch_size)) if is_packed else None
    (input if packed is None else packed.data).requires_grad_()
    return input if packed is None else packed


def _get_data(output: Any) -> Tensor:
    return output.data if isinstance(output, PackedSequence) else output


def _run_training(module: Any, input: Any, state: Any, **kwargs: Any) -> list[Tensor]:
    """The outputs, and the gradients of the input, the state and the parameters."""
    output, final_state = module(input, state, **kwargs)
    outputs = [_get_data(output), *list_tensors(final_state)]
    gradients = [make_output_gradient(tensor, index) for index, tensor in enumerate(outputs)]
    leaves = [_get_data(input), *list_tensors(state), *module.parameters()]
    return [*outputs, *torch.autograd.grad(outputs, leaves, gradients)]


@cache
def _prepare_compiler(target: str) -> list[Any]:
    from fused_ntm.testing.triton_tools import _triton

    os.nice(19)  # the GPU worker's timings include the host's time
    launches: list[Any] = []
    backends.triton_accepts_cpu = True
    _triton.set_compile_target(target)
    _triton.watch_compiler(launches.append)
    return launches


def compile_candidate(layer: LayerKey, candidate: Partition, target: str) -> str | None:
    """Fill Triton's disk cache without using the GPU. Returns the compiler's error, if any."""
    launches = _prepare_compiler(target)
    launches.clear()
    with _use_partitions(layer, candidate, candidate):
        module = _build_module(layer, NARROW_INPUT_SIZE, torch.device("cpu"))
        _run_training(module, _make_input(module, 2, 2), None)
    errors = [launch.compiled for launch in launches if isinstance(launch.compiled, Exception)]
    return f"it does not compile: {errors[0]!r}" if errors else None


@lru_cache(maxsize=1)
def _prepare_checks(
    layer: LayerKey, batch_size: int, device: torch.device
) -> list[tuple[Call, list[Tensor]]]:
    """Calls that together use every feature of the kernels, each with its float64 results."""
    checks: list[tuple[Call, list[Tensor]]] = []
    state_count = CELLS[layer.cell.lower()].state_count
    for is_packed in (False, True):
        module = _build_module(layer, NARROW_INPUT_SIZE, device, is_packed)
        input = _make_input(module, CHECK_LENGTH, batch_size, is_packed)
        template = _get_data(input).new_empty(1 + is_packed, batch_size, layer.hidden_size)
        state_tensors = [torch.rand_like(template).requires_grad_() for _ in range(state_count)]
        # The first sequence keeps its initial state, whose gradient would otherwise be zero at batch size 1.
        phases = torch.arange(CHECK_LENGTH, device=device)[:, None] + torch.arange(batch_size, device=device)
        kwargs = {} if is_packed else {"reset": phases % 5 == 3}
        state, float64_state = [
            tuple(tensors) if len(tensors) == 2 else tensors[0]
            for tensors in (state_tensors, [tensor.double() for tensor in state_tensors])
        ]
        with fused_ntm.use_backend("reference"):
            expected = _run_training(copy.deepcopy(module).double(), input.double(), float64_state, **kwargs)
        checks.append((partial(_run_training, module, input, state, **kwargs), expected))
    return checks


def _find_mismatch(problem: Problem, device: torch.device) -> str | None:
    tolerance = TOLERANCES[problem.precision]
    for call, expected_tensors in _prepare_checks(problem.layer, problem.batch_sizes[1], device):
        pairs = zip(call(), expected_tensors, strict=True)
        errors = [(actual - expected).norm() / expected.norm() for actual, expected in pairs]
        error = torch.stack(errors).max().item()
        if not error <= tolerance:
            return f"its relative error against float64 is {error:.1e}, above {tolerance:.1e}"
    return None


def evaluate_candidate(
    problem: Problem, candidate: Partition, device: torch.device, timer: Timer
) -> tuple[float, float] | str:
    """The seconds of its forward and of its backward pass, or why it failed the check."""
    testing.prepare_interpreter()
    with _use_partitions(problem.layer, candidate, candidate):
        if mismatch := _find_mismatch(problem, device):
            return mismatch
        module = _build_module(problem.layer, NARROW_INPUT_SIZE, device)
        input = _make_input(module, LENGTHS[-1], problem.batch_sizes[1])
        get_output = cache(lambda: module(input)[0])

        def run_backward() -> Any:
            return torch.autograd.grad(get_output(), input, get_output(), retain_graph=True)

        forward_seconds = timer(
            partial(module, input), Measurement(candidate, "forward", LENGTHS[-1], device)
        )
        backward_seconds = timer(run_backward, Measurement(candidate, "backward", LENGTHS[-1], device))
    from fused_ntm_kernels.gpu.primitives.exchange import check_exchange_status

    check_exchange_status(device)
    return forward_seconds, backward_seconds


def _time_layer(
    candidate: str, layer: LayerKey, batch_size: int, mode: str, device: torch.device, timer: Timer
) -> list[float]:
    module = _build_module(layer, layer.hidden_size, device)
    forward = module if candidate == "fused" else partial(getattr(torch.nn, layer.cell).forward, module)
    seconds = []
    for length in LENGTHS:
        input = _make_input(module, length, batch_size, mode.startswith("packed"))
        leaves = _get_data(input), *module.parameters()

        def run_layer(input: Any = input, leaves: Any = leaves) -> Any:
            output = _get_data(forward(input)[0])
            return torch.autograd.grad(output, leaves, output) if output.requires_grad else output

        with torch.set_grad_enabled(mode.endswith("training")):
            seconds.append(timer(run_layer, Measurement(candidate, mode, length, device)))
    return seconds


def time_against_cudnn(
    problem: Problem, forward: Partition, backward: Partition, device: torch.device, timer: Timer
) -> dict[str, tuple[list[float], list[float]]]:
    """For each of MODES, the fused layer's seconds and cuDNN's at each of LENGTHS.

    The fused layer is timed at the largest sizes of ``problem``. cuDNN gets the minimum of its times at the
    largest and at the smallest, so the comparison is conservative for every size between.
    """
    # Rounded up to a multiple of 8, since cuDNN is slow at odd sizes.
    smallest = problem.layer._replace(hidden_size=math.ceil(problem.hidden_sizes[0] / 8) * 8)
    size_extremes = {
        (problem.layer, problem.batch_sizes[1]),
        (min(smallest, problem.layer), problem.batch_sizes[0]),
    }
    results = {}
    with _use_partitions(problem.layer, forward, backward), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights")  # torch never flattens bfloat16 weights
        for mode in MODES:
            fused = _time_layer("fused", problem.layer, problem.batch_sizes[1], mode, device, timer)
            cudnn = [_time_layer("cudnn", *sizes, mode, device, timer) for sizes in size_extremes]
            results[mode] = fused, [min(seconds) for seconds in zip(*cudnn)]
    return results
