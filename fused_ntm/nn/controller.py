"""The built-in controllers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_ntm import functional, reference
from fused_ntm._torch import get_module_attributes, overrides_operators
from fused_ntm.nn.method_calls import MethodCall
from fused_ntm.ops.ntm import get_parameter_shapes
from fused_ntm.reference.dtypes import cast_tensor, get_compute_dtype, upcast_tensors
from fused_ntm.reference.ntm import run_controller_step
from fused_ntm.reference.validation import check_float
from fused_ntm_kernels.interface import CELLS, NTMShape

_STATE_NAMES = "initial_hidden", "initial_cell"


def select_ops(weights: Sequence[Any]) -> Any:
    """The kernels read a weight's storage, which would bypass the operators of a tensor subclass."""
    return reference if overrides_operators(weights) else functional


class Controller(nn.Module):
    """A stack of LSTM, GRU or tanh layers with `nn.LSTM`'s parameter names and a learned initial state.

    It follows the protocol of a custom controller, but the fused path only reads its weights.
    """

    def __init__(self, shape: NTMShape, input_size: int, **factory: Any) -> None:
        super().__init__()
        self.cell_type, self.hidden_size = shape.cell_type, shape.hidden_size
        shapes = {
            key.removeprefix("controller."): size
            for key, size in get_parameter_shapes(shape, input_size).items()
            if key.startswith("controller.")
        }
        self.weight_names, self.state_names = tuple(shapes), _STATE_NAMES[: shape.cell.state_count]
        shapes |= dict.fromkeys(self.state_names, (shape.num_layers, shape.hidden_size))
        for name, size in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(size, **factory)))
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "cell_type" not in state:  # format 1, whose three cells differ in their number of states
            name = ("feedforward", "gru", "lstm")[len(state["state_names"])]
            state["cell_type"], state["hidden_size"] = CELLS[name].cell_type, state.pop("units")
        super().__setstate__(state)

    def reset_parameters(self) -> None:
        for weight in self.get_weights():
            nn.init.uniform_(weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        for tensor in self.get_learned_state():
            nn.init.zeros_(tensor)

    def get_weights(self) -> list[Tensor]:
        return get_module_attributes(self, self.weight_names)

    def get_learned_state(self) -> list[Tensor]:
        tensors = get_module_attributes(self, self.state_names)
        for name, tensor in zip(self.state_names, tensors):
            check_float(name, tensor)
        return tensors

    def initial_state(self, batch_size: int) -> tuple[Tensor, ...]:
        # Copies, because FSDP frees the parameters' storage after each call.
        return tuple(
            [tensor.expand(batch_size, -1, -1).clone() for tensor in upcast_tensors(self.get_learned_state())]
        )

    def forward(self, input: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        if isinstance(input, MethodCall):
            return input.run(self)
        weights, state = upcast_tensors(self.get_weights()), tuple(upcast_tensors(state))
        input = cast_tensor(input, get_compute_dtype(input.dtype))
        return run_controller_step(select_ops(weights), self.cell_type, weights, input, state)
