"""The LSTM and GRU cases, against their `torch.nn` counterparts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.nn.utils.rnn import pack_padded_sequence

import fused_ntm
from fused_ntm.benchmark.cases.base import TORCH, TORCHRL, Case, Workload, count_tokens, make_uneven_lengths
from fused_ntm.benchmark.results import FASTEST_BASELINE, FORCED, FUSED, PARITY, Target
from fused_ntm_kernels.interface import CELLS

CELL_LOOP, LAYER_LOOP = "cell loop", "layer loop"
# The hidden sizes at which the persistent GPU kernels have a target, by the dtype's size in bytes.
TARGET_HIDDEN_SIZES = {2: range(128, 1025), 4: range(128, 513), 8: range(0)}


def _mask_state(state: Any, mask: Tensor) -> Any:
    return state * mask if isinstance(state, Tensor) else (state[0] * mask, state[1] * mask)


def run_step_loop(module: torch.nn.Module, input: Tensor, reset: Tensor | None) -> Tensor:
    """The baseline for ``reset``: one call of ``module``, a cell or a layer, per time step."""
    is_layer = isinstance(module, torch.nn.RNNBase)
    masks = [None] * len(input) if reset is None else (~reset).to(input.dtype).unsqueeze(-1).unbind()
    state, outputs = None, []
    for step, mask in zip(input.split(1) if is_layer else input.unbind(), masks):
        state = module(step, state if state is None or mask is None else _mask_state(state, mask))
        outputs.append(state if isinstance(state, Tensor) else state[0])
        state = state[1] if is_layer else state
    return torch.cat(outputs) if is_layer else torch.stack(outputs)


def _run_on_backend(name: str, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    with fused_ntm.use_backend(name):
        return function(*inputs)


def _flatten_weights(layer: torch.nn.RNNBase, dtype: torch.dtype) -> None:
    """`flatten_parameters` skips bfloat16, which makes cuDNN copy the weights at every call."""
    added_dtypes = {dtype} - cudnn.CUDNN_TENSOR_DTYPES
    cudnn.CUDNN_TENSOR_DTYPES.update(added_dtypes)
    try:
        layer.flatten_parameters()
    finally:
        cudnn.CUDNN_TENSOR_DTYPES.difference_update(added_dtypes)


@dataclass(frozen=True)
class RNNWorkload(Workload):
    """Adds what a third-party baseline needs."""

    reset: Tensor | None  # [T, B]


@dataclass(frozen=True)
class RNNCase(Case):
    category = "rnn"

    cell: str  # "LSTM" or "GRU"
    length: int
    batch_size: int
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    packed: bool = False
    reset: bool = False
    ieee: bool = False  # on a GPU, turns off TF32, which is the default of cuDNN and of the fused layers

    @property
    def group(self) -> str:
        if self.on_gpu and not (self.packed or self.reset):  # cuDNN's kernel depends on the dtype
            return f"{self.cell}, {str(self.dtype).removeprefix('torch.')}"
        return self.cell + ", packed" * self.packed + ", reset" * self.reset

    def get_name_parts(self) -> list[Any]:
        return [
            self.cell.lower(),
            f"T{self.length}-B{self.batch_size}-I{self.input_size}-U{self.hidden_size}",
            self.num_layers > 1 and f"{self.num_layers}layers",
            *(option for option in ("bidirectional", "packed", "reset", "ieee") if getattr(self, option)),
        ]

    @property
    def uses_tf32(self) -> bool:
        return self.on_gpu and self.dtype == torch.float32 and not self.ieee

    @property
    def _has_cell_loop_baseline(self) -> bool:
        is_basic_lstm = (
            self.cell == "LSTM" and self.num_layers == 1 and not self.bidirectional and not self.packed
        )
        return self.reset or (self.graphed and is_basic_lstm and self.length > 1)

    def _make_layers(self) -> tuple[Any, Any]:
        """The fused layer and torch's, sharing their parameters."""
        fused_layer, torch_layer = (
            getattr(library, self.cell)(
                self.input_size, self.hidden_size, self.num_layers, bidirectional=self.bidirectional
            ).to(self.device, self.dtype)
            for library in (fused_ntm, torch.nn)
        )
        fused_layer.load_state_dict(torch_layer.state_dict(keep_vars=True), assign=True)
        _flatten_weights(torch_layer, self.dtype)
        return fused_layer, torch_layer

    def make_workload(self) -> RNNWorkload:
        fused_layer, torch_layer = self._make_layers()
        input: Any = self.make_input(self.length, self.batch_size, self.input_size)
        if self.packed:
            input = pack_padded_sequence(input, make_uneven_lengths(self.length, self.batch_size))
        (input.data if self.packed else input).requires_grad_(self.backward)
        reset = (torch.rand(self.length, self.batch_size) < 0.05).to(self.device) if self.reset else None

        def run_layer(layer: Callable[..., Any], input: Any, *_: Tensor) -> Tensor:
            output = layer(input)[0]
            return output.data if self.packed else output

        run_fused = partial(run_layer, partial(fused_layer, reset=reset))
        candidates: dict[str, Callable[..., Any]] = {
            FUSED: run_fused,
            FORCED: partial(_run_on_backend, "triton" if self.on_gpu else "cpu", run_fused),
        }
        if self.reset:
            candidates[LAYER_LOOP] = lambda input, *_: run_step_loop(torch_layer, input, reset)
        else:
            candidates[TORCH] = partial(run_layer, torch_layer)
        if self._has_cell_loop_baseline:
            cell = getattr(torch.nn, f"{self.cell}Cell")(self.input_size, self.hidden_size)
            cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh = torch_layer.parameters()
            candidates[CELL_LOOP] = lambda input, *_: run_step_loop(cell, input, reset)
        return RNNWorkload(candidates, (input, *torch_layer.parameters()), reset)

    def _get_cpu_target_ratio(self) -> float:
        if self.cell == "GRU" and self.hidden_size <= 256:
            return 5 if self.batch_size == 1 else 2
        if self.packed:
            return 2
        return 1.5 if self.cell == "LSTM" and self.hidden_size <= 128 and self.batch_size <= 4 else PARITY

    def _list_gpu_targets(self) -> list[Target]:
        is_in_range = self.hidden_size in TARGET_HIDDEN_SIZES[self.dtype.itemsize]
        if is_in_range and self.batch_size <= 64 and self.length >= 100:
            if self.reset:
                return [Target(TORCHRL, 2), Target(FASTEST_BASELINE, PARITY)]
            if self.packed or self.dtype != torch.float16:
                return [Target(TORCH, 2)]
        return [Target(FASTEST_BASELINE if self.reset else TORCH, PARITY)]

    def list_targets(self) -> list[Target]:
        if self.on_gpu:
            return self._list_gpu_targets()
        return [Target(FASTEST_BASELINE, 10) if self.reset else Target(TORCH, self._get_cpu_target_ratio())]

    def count_multiply_adds(self) -> int:
        directions, hidden_size = 1 + self.bidirectional, self.hidden_size
        # Summed over the layers: each gate reads the layer's input and its hidden state.
        fan_in = self.input_size + ((self.num_layers - 1) * directions + self.num_layers) * hidden_size
        weight_count = directions * CELLS[self.cell.lower()].gate_count * hidden_size * fan_in
        num_tokens = count_tokens(self.length, self.batch_size, self.packed)
        return num_tokens * weight_count * (3 if self.backward else 1)


def list_cases() -> Iterator[Case]:
    for cell in ("LSTM", "GRU"):
        yield RNNCase(cell, 1, 1, 64, 128)
        yield RNNCase(cell, 1000, 1, 32, 128)
        yield RNNCase(cell, 41, 1, 9, 256, num_layers=3)
        yield RNNCase(cell, 100, 4, 16, 32)
        yield RNNCase(cell, 37, 3, 19, 77)
        yield RNNCase(cell, 256, 16, 64, 64)
        yield RNNCase(cell, 20, 32, 100, 256, quick=True)
        yield RNNCase(cell, 50, 128, 50, 150)
        yield RNNCase(cell, 32, 64, 512, 512)
        yield RNNCase(cell, 16, 8, 256, 1024)
        yield RNNCase(cell, 100, 16, 64, 128, bidirectional=True)
        yield RNNCase(cell, 100, 16, 64, 128, bidirectional=True, packed=True, quick=cell == "LSTM")
        yield RNNCase(cell, 128, 2, 64, 128, reset=True)
        yield RNNCase(cell, 10_000, 1, 8, 32)
        yield RNNCase(cell, 10, 1000, 20, 50)
        yield from (RNNCase(cell, 60, 8, 40, 96, dtype=dtype) for dtype in (torch.float64, torch.bfloat16))
