"""One case of `check_op`: a sample in one dtype and layout, run by the reference and by the candidate."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fused_ntm import _torch
from fused_ntm._torch import list_named_tensors, map_tensors
from fused_ntm.testing.op_check.layouts import GuardedBuffers, copy_as_bytes
from fused_ntm.testing.op_check.samples import Sample
from fused_ntm.testing.op_check.tolerance import Error, measure_error, perturb_tensor

Results = dict[str, Tensor]  # outputs, then gradients
Transform = Callable[[Tensor], Tensor]
_PERTURBATION_COUNT = 3
_GRADIENT_PREFIX = "gradient of "


def _empty_strided(
    device: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Replaces `_torch.empty_strided_cpu` and `empty_strided_cuda`, which ignore deterministic mode."""
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


@contextmanager
def _fill_allocations_with_nan() -> Iterator[None]:
    """Deterministic mode fills ``torch.empty``, so an unwritten element cannot hold a stale correct value."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    allocators: Any = {
        f"empty_strided_{device}": partial(_empty_strided, device) for device in ("cpu", "cuda")
    }
    try:
        with warnings.catch_warnings(), mock.patch.multiple(_torch, **allocators):
            warnings.filterwarnings("ignore", ".*[Dd]eterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=warn_only)


def _view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _get_argument_names(reference: Callable[..., Any], argument_count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(reference).parameters.values())
    except ValueError:  # torch's built-in functions have no signature
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return names[:argument_count] + [f"argument {index}" for index in range(len(names), argument_count)]


def _are_bitwise_equal(first: Tensor, second: Tensor) -> bool:
    """Ignores NaN payloads, which depend on the hardware."""
    first_bytes, second_bytes = (copy_as_bytes(x.masked_fill(x.isnan(), 0)) for x in (first, second))
    return torch.equal(first_bytes, second_bytes) and torch.equal(first.isnan(), second.isnan())


class CaseRunner:
    """The constructor runs the reference, and `check_candidate` compares a candidate with its results."""

    def __init__(
        self,
        reference: Callable[..., Any],
        sample: Sample,
        dtype: torch.dtype,
        device: torch.device,
        layout: str,
        check_gradients: bool,
        seed: int,
    ) -> None:
        self.dtype, self.layout, self.check_gradients = dtype, layout, check_gradients
        self.argument_names = _get_argument_names(reference, len(sample.args))
        self.generator = torch.Generator().manual_seed(seed)
        self.output_gradients: Results = {}
        self.output_shapes: dict[str, torch.Size] = {}  # of the reference
        self.inputs = map_tensors(
            lambda tensor: tensor.detach().to(device, dtype if tensor.is_floating_point() else None),
            (tuple(sample.args), dict(sample.kwargs)),
        )
        named_inputs = self._list_named_inputs(self.inputs)
        for name, tensor in named_inputs:
            if tensor.is_complex():
                raise TypeError(f"{name} is complex: pass its real and imaginary parts as float tensors")
        self.max_reduction_length = max((size for _, x in named_inputs for size in x.shape), default=1)

        def run_in_float64(transform: Transform) -> Results:
            return self._run_function(
                reference, lambda x: transform(x.double()) if x.is_floating_point() else x
            )

        self.reference_results = self._run_function(reference, torch.clone)
        self.exact_results = run_in_float64(torch.clone)
        self.perturbed_results = [
            self._run_function(reference, partial(perturb_tensor, generator=self.generator))
            for _ in range(_PERTURBATION_COUNT)
        ]
        self.nan_free_results = self.exact_results
        if any(tensor.isnan().any() for _, tensor in named_inputs):
            self.nan_free_results = run_in_float64(lambda x: x.masked_fill(x.isnan(), 0.5))
        outputs = [self.exact_results[name].double().nan_to_num(0) for name in self.output_shapes]
        self.output_scale = min(1.0, max((float(x.abs().max()) for x in outputs if x.numel()), default=0.0))

    def check_candidate(self, candidate: Callable[..., Any]) -> tuple[list[Error], list[str]]:
        """The error of each output and gradient, and a message for each failed check."""
        problems: list[str] = []

        def run_candidate(backward: bool) -> Results:
            buffers = GuardedBuffers(self.layout)
            results = self._run_function(candidate, buffers.copy_tensor, backward)
            problems.extend(
                f"changed {name}, or memory near it"
                for name, tensor in self.passed_tensors
                if buffers.is_modified(tensor)
            )
            problems.extend(f"changed the shape or strides of {name}" for name in self.reshaped_names)
            return map_tensors(torch.clone, results)  # the next run may reuse an output's buffer

        first_results = run_candidate(backward=True)
        with _fill_allocations_with_nan():
            results = run_candidate(backward=True)
        if first_results.keys() != self.reference_results.keys():
            problems.append("is not differentiable like the reference; gradients=False checks only values")
        errors = [
            self._compare_result(name, name, results[name], problems)
            for name in self.reference_results
            if name in results
        ]
        if self.check_gradients:  # many ops have a separate inference path
            with _fill_allocations_with_nan():
                outputs = run_candidate(backward=False)
            errors += [
                self._compare_result(f"{name} under no_grad", name, output, problems)
                for name, output in outputs.items()
            ]
        problems += [
            f"{name} differs between two runs: a race, or uninitialized memory"
            for name, tensor in first_results.items()
            if not _are_bitwise_equal(tensor, results[name])
        ]
        return [error for error in errors if error], list(dict.fromkeys(problems))

    def _list_named_inputs(self, inputs: Any) -> list[tuple[str, Tensor]]:
        args, kwargs = inputs
        arguments = {**dict(zip(self.argument_names, args)), **kwargs}
        return [pair for name, value in arguments.items() for pair in list_named_tensors(name, value)]

    def _make_output_gradient(self, name: str, output: Tensor, transform: Transform) -> Tensor:
        """Equal in every run. In the sliced layout, axis 0 has a stride of 0, as after ``.sum(0)``."""
        if name not in self.output_gradients:
            shape = (1, *output.shape[1:]) if self.layout == "sliced" and output.dim() else output.shape
            values = torch.randn(shape, generator=self.generator, dtype=torch.float64, device="cpu")
            self.output_gradients[name] = values.to(output.device, self.dtype)
        return transform(self.output_gradients[name].to(output.dtype)).to(output.dtype).expand(output.shape)

    def _run_function(
        self, function: Callable[..., Any], transform: Transform, backward: bool = True
    ) -> Results:
        """Applies ``transform`` to each input and output gradient, and records them in ``passed_tensors``."""
        backward = backward and self.check_gradients
        args, kwargs = inputs = map_tensors(lambda tensor: transform(tensor).detach(), self.inputs)
        named_inputs = self._list_named_inputs(inputs)
        leaves = {name: x.requires_grad_() for name, x in named_inputs if backward and x.is_floating_point()}
        geometries = [(x.shape, x.stride()) for _, x in named_inputs]
        with torch.set_grad_enabled(backward):
            outputs = map_tensors(_view_as_real, function(*args, **kwargs))
        results = self._match_outputs(dict(list_named_tensors("output", outputs)))
        self.passed_tensors = list(named_inputs)
        self.reshaped_names = [
            name for (name, x), geometry in zip(named_inputs, geometries) if (x.shape, x.stride()) != geometry
        ]
        roots = {name: output for name, output in results.items() if output.requires_grad}
        if roots and leaves:
            grad_outputs = [self._make_output_gradient(name, x, transform) for name, x in roots.items()]
            self.passed_tensors += [(f"the gradient of {name}", x) for name, x in zip(roots, grad_outputs)]
            gradients = torch.autograd.grad(
                [*roots.values()], [*leaves.values()], grad_outputs, materialize_grads=True
            )
            results |= {_GRADIENT_PREFIX + name: gradient for name, gradient in zip(leaves, gradients)}
        return {name: tensor.detach() for name, tensor in results.items()}

    def _match_outputs(self, outputs: Results) -> Results:
        """``outputs`` under the reference's names: by name if the names are equal, else by position."""
        if not self.output_shapes:
            if not outputs:
                raise ValueError("reference must return at least one tensor, got none")
            self.output_shapes = {name: output.shape for name, output in outputs.items()}
        if outputs.keys() == self.output_shapes.keys():
            outputs = {name: outputs[name] for name in self.output_shapes}
        actual, expected = (
            [list(x.shape) for x in outputs.values()],
            [*map(list, self.output_shapes.values())],
        )
        if actual != expected:
            raise ValueError(f"the outputs have shapes {actual}, and the reference's have {expected}")
        return dict(zip(self.output_shapes, outputs.values()))

    def _compare_result(self, label: str, name: str, actual: Tensor, problems: list[str]) -> Error | None:
        """Appends to ``problems``. Returns None unless the result is a float of the expected dtype."""
        expected, exact = self.reference_results[name], self.exact_results[name]
        if (actual.dtype, actual.device) != (expected.dtype, expected.device):
            problems.append(
                f"{label} is {actual.dtype} on {actual.device}, not {expected.dtype} on {expected.device}"
            )
            return None
        if not expected.is_floating_point():
            if not torch.equal(actual, expected):
                problems.append(f"{label} differs from the reference")
            return None

        # Excluded are elements that overflow the dtype, and gradients that depend on a NaN input:
        # whether 0 · NaN is evaluated depends on how the derivative is factored.
        mask = expected.isfinite() & (exact.abs() < 0.99 * torch.finfo(expected.dtype).max)
        is_nan_dropped = exact.isnan() & ~actual.isnan()
        if name.startswith(_GRADIENT_PREFIX):
            mask &= exact == self.nan_free_results[name]
            is_nan_dropped &= ~actual.isnan().any()
        for is_mismatch, description in (
            (is_nan_dropped, "is not NaN"),
            (exact.isinf() & (actual != exact), "is not infinite"),
            (mask & ~actual.isfinite(), "is not finite"),
        ):
            if is_mismatch.any():
                first_index = is_mismatch.nonzero()[0].tolist()
                problems.append(f"{label} {description} where the reference is, first at {first_index}")

        error = measure_error(
            label,
            actual,
            exact=exact.double(),
            reference=expected,
            perturbed=[results[name] for results in self.perturbed_results],
            mask=mask,
            output_scale=self.output_scale,
            reduction_length=self.max_reduction_length,
        )
        if error.share > 1:
            problems.append(str(error))
        return error
