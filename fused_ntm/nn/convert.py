"""Switching a model's recurrent layers between torch's classes and the drop-in classes."""

from collections.abc import Mapping
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fused_ntm.nn.rnn import GRU, LSTM
from fused_ntm.nn.rnn_cells import GRUCell, LSTMCell

Model = TypeVar("Model", bound=nn.Module)

_FUSED_CLASSES: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.LSTMCell: LSTMCell, nn.GRUCell: GRUCell}
_TORCH_CLASSES = {fused: original for original, fused in _FUSED_CLASSES.items()}


def convert(model: Model) -> Model:
    """Give each `torch.nn` LSTM, GRU, LSTMCell and GRUCell in ``model`` its drop-in class. Returns ``model``.

    Only the classes change, so parameters, hooks and optimizers keep working. Subclasses are skipped.
    """
    return _swap_classes(model, _FUSED_CLASSES)


def revert(model: Model) -> Model:
    """Undo `convert`, also for layers that were constructed as drop-in classes. Returns ``model``."""
    return _swap_classes(model, _TORCH_CLASSES)


def _swap_classes(model: Model, classes: Mapping[type, type]) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        new_class = classes.get(parametrize.type_before_parametrizations(module))
        if new_class is None:
            continue
        if parametrize.is_parametrized(module):
            # Its generated class holds the weights' properties, and is shared with the module's deep copies.
            generated_class = type(module)
            new_class = type(generated_class.__name__, (new_class,), dict(vars(generated_class)))
        module.__class__ = new_class
        vars(module).pop("__overloads__", None)  # left by torch.jit.script, and specific to the old class
    return model
