"""Running a function forward and backward, and comparing the tensors of two runs."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path


def list_tensors(tree):
    """The tensors of a pytree, in order. A `PackedSequence` contributes only its data."""
    leaves = tree_leaves(tree, is_leaf=lambda node: isinstance(node, PackedSequence))
    return [
        leaf.data if isinstance(leaf, PackedSequence) else leaf
        for leaf in leaves
        if isinstance(leaf, Tensor | PackedSequence)
    ]


def make_grad_outputs(outputs):
    """A pseudorandom gradient for each output, with the same values in every dtype and on every device."""
    generator = torch.Generator().manual_seed(1)
    return [(torch.randint(-8, 9, output.shape, generator=generator) / 8).to(output) for output in outputs]


def compute_loss(outputs):
    """A weighted sum. A uniform sum would have no gradient through weights that sum to 1."""
    outputs = list_tensors(outputs)
    return sum((output * weight).sum() for output, weight in zip(outputs, make_grad_outputs(outputs)))


def run_forward_backward(function, /, *arguments, grad_outputs=None, materialize_grads=False, **keywords):
    """The output tensors, then the gradient of each argument and parameter that requires one.

    ``function`` may be a module or a module's method. The gradients are those of `compute_loss`, unless
    ``grad_outputs`` is passed.
    """
    outputs = list_tensors(function(*arguments, **keywords))
    module = getattr(function, "__self__", function)
    parameters = list(module.parameters()) if isinstance(module, nn.Module) else []
    leaves = [tensor for tensor in list_tensors((arguments, keywords, parameters)) if tensor.requires_grad]
    pairs = zip(outputs, grad_outputs or make_grad_outputs(outputs), strict=True)
    roots, grads = zip(*[(output, grad) for output, grad in pairs if output.requires_grad])
    return [*outputs, *torch.autograd.grad(roots, leaves, grads, materialize_grads=materialize_grads)]


def get_tolerance(dtype):
    """The relative L2 error that a recurrent layer may have in ``dtype``.

    Half precision rounds the result and the tensor cores' operands, a few roundings in all. In float32 and
    float64 the error comes from sums of a few hundred terms.
    """
    return (3 if dtype.itemsize == 2 else 100) * torch.finfo(dtype).eps


def compute_relative_error(actual, expected, atol=0.0):
    """The L2 error in excess of ``atol``, over the norm of ``expected``. Infinite if only that norm is 0."""
    assert actual.shape == expected.shape, f"shape is {actual.shape}, expected {expected.shape}"
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = (actual - expected).norm() - atol
    return 0.0 if error <= 0 else (error / expected.norm()).item()


def assert_close(actual, expected, rtol=None, atol=0.0):
    """Compare two pytrees of tensors, which must agree in structure, shapes, dtypes and devices.

    Each tensor must satisfy ``‖actual - expected‖ <= rtol ‖expected‖ + atol`` in the L2 norm, where ``atol``
    is for gradients that cancel to zero. An expected float64 CPU tensor stands for the exact value, and is
    compared with any dtype and device. Without ``rtol``, each element must be within torch's default
    tolerance for its dtype.
    """
    actual, expected = (
        {keystr(path): leaf for path, leaf in tree_leaves_with_path(tree)} for tree in (actual, expected)
    )
    assert expected, "expected has no tensors"
    assert actual.keys() == expected.keys(), f"tensors are {list(actual)}, expected {list(expected)}"
    if rtol is None:
        torch.testing.assert_close(actual, expected)
        return
    for path, tensor in expected.items():
        if not (tensor.dtype == torch.float64 and tensor.is_cpu):
            assert actual[path].dtype == tensor.dtype, f"tensor{path} has dtype {actual[path].dtype}"
            assert actual[path].device == tensor.device, f"tensor{path} has device {actual[path].device}"
        error = compute_relative_error(actual[path], tensor, atol)
        assert error <= rtol, f"tensor{path} has a relative error of {error:.1e}, above rtol={rtol:.1e}"
