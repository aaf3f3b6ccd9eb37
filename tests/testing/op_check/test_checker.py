"""`check_op` on plain PyTorch functions, each correct or with one known fault."""

import itertools

import pytest
import torch

from fused_ntm import reference, testing, use_backend


def compute_scaled_sum(values, scale):
    return (values * scale).sum(-1)


def make_samples():
    return [(torch.randn(3, 400), torch.rand(400))]


def check_scaled_sum(candidate, **options):
    return testing.check_op(
        candidate, reference=compute_scaled_sum, samples=make_samples, device="cpu", **options
    )


def make_gradient_fault(transform):
    """`compute_scaled_sum`, with ``transform`` applied to the output gradient."""

    class TransformGradient(torch.autograd.Function):
        forward = staticmethod(lambda ctx, output: output.clone())
        backward = staticmethod(lambda ctx, grad: transform(grad))

    return lambda values, scale: TransformGradient.apply(compute_scaled_sum(values, scale))


def compute_by_matmul(values, scale):
    compute_dtype = torch.promote_types(values.dtype, torch.float32)
    return (values.to(compute_dtype) @ scale.to(compute_dtype)).to(values.dtype)


def add_relative_error(values, scale):
    return compute_scaled_sum(values, scale) * (1 + 3e-5)


def compute_in_float32(values, scale):
    return compute_scaled_sum(values.float(), scale.float()).to(values.dtype)


def accumulate_in_input_dtype(values, scale):
    return sum((values * scale).unbind(-1))


def assume_contiguous_input(values, scale):
    return compute_scaled_sum(values.as_strided(values.shape, (400, 1)), scale)


def read_out_of_bounds(values, scale):
    out_of_bounds = scale.detach().as_strided((1,), (1,), scale.storage_offset() + 400)
    return compute_scaled_sum(values, scale) + 0 * out_of_bounds


def write_out_of_bounds(values, scale):
    scale.data.as_strided((1,), (1,), scale.storage_offset() + 400).zero_()
    return compute_scaled_sum(values, scale)


def mutate_input(values, scale):
    output = compute_scaled_sum(values.clone(), scale)
    values.data.zero_()
    return output


def read_uninitialized_memory(values, scale):
    return compute_scaled_sum(values, scale) + 0 * torch.empty(3, dtype=values.dtype)


call_counter = itertools.count()


def compute_nondeterministically(values, scale):
    return compute_scaled_sum(values, scale) * (1 + next(call_counter) % 2 * torch.finfo(values.dtype).eps)


def raise_index_error(values, scale):
    raise IndexError("kernel error")


FAULTS = {
    "output: largest error": add_relative_error,
    "gradient of scale: largest error": make_gradient_fault(lambda grad: 1.001 * grad),
    "changed the gradient of output": make_gradient_fault(lambda grad: (grad.clone(), grad.data.zero_())[0]),
    "changed values": mutate_input,
    "changed scale, or memory near it": write_out_of_bounds,
    "output is not finite": read_out_of_bounds,
    "is not finite where the reference is, first at [0]": read_uninitialized_memory,
    "differs between two runs": compute_nondeterministically,
    "output under no_grad": lambda *args: compute_scaled_sum(*args) + (not torch.is_grad_enabled()),
    "is not differentiable": lambda *args: compute_scaled_sum(*args).detach(),
    "is torch.float64 on cpu, not torch.float32": lambda *args: compute_scaled_sum(*args).double(),
    "shapes [[3, 1]], and the reference's have [[3]]": lambda *args: compute_scaled_sum(*args)[:, None],
    "raised IndexError: kernel error (test_checker.py:": raise_index_error,
}


def test_check_op_different_summation_order_passes():
    report = check_scaled_sum(compute_by_matmul)
    assert report.passed, str(report)
    assert str(report) == "12 passed, 0 failed, 0 skipped"
    errors = {case.dtype: case.max_error for case in report.cases}
    assert errors[torch.float64] < 1e-13 < errors[torch.float32] < 1e-4 < errors[torch.bfloat16]
    for case in report.cases:
        assert case.rms_error <= case.max_error
        names = ["output", "gradient of values", "gradient of scale", "output under no_grad"]
        assert [error.name for error in case.errors] == names


def test_check_op_sequential_sum_of_thousands_of_terms_passes():
    def read_sequentially(memory, weights):
        terms = (weights.unsqueeze(-1) * memory.unsqueeze(1)).numpy()
        return torch.from_numpy(terms.cumsum(2)[:, :, -1])  # torch's cumsum accumulates in float64

    options = {"dtypes": [torch.float32, torch.float64], "gradients": False, "only": "many rows/contiguous"}
    for seed in range(5):
        report = testing.check_op(read_sequentially, "read", device="cpu", seed=seed, **options)
        assert report.passed, str(report)


@pytest.mark.parametrize("message", FAULTS)
def test_check_op_reports_each_fault(message):
    report = check_scaled_sum(FAULTS[message], dtypes=[torch.float32], strided=False)
    assert not report.passed
    assert not report
    assert message in str(report)


@pytest.mark.parametrize(
    ("candidate", "failing_dtypes"),
    [(compute_in_float32, {torch.float64}), (accumulate_in_input_dtype, {torch.bfloat16, torch.float16})],
)
def test_check_op_precision_loss_fails_only_affected_dtypes(candidate, failing_dtypes):
    report = check_scaled_sum(candidate, strided=False, gradients=False)
    assert {case.dtype for case in report.failures} == failing_dtypes


@pytest.mark.parametrize(
    "candidate",
    [assume_contiguous_input, make_gradient_fault(lambda grad: grad.as_strided(grad.shape, (1,)))],
)
def test_check_op_assumed_stride_fails_only_if_strided(candidate):
    assert check_scaled_sum(candidate, strided=False).passed
    assert "sliced" in {case.layout for case in check_scaled_sum(candidate).failures}


def test_check_op_without_gradients():
    assert check_scaled_sum(lambda *args: compute_scaled_sum(*args).detach(), gradients=False).passed


def test_check_op_counts_skipped_cases():
    def compute_only_float32(values, scale):
        if values.dtype != torch.float32:
            raise NotImplementedError("float32 only")
        return compute_scaled_sum(values, scale)

    report = check_scaled_sum(compute_only_float32)
    assert (report.passed, report.skipped) == (True, 9)
    assert str(report.cases[-1]).endswith("skipped, float32 only")
    assert not check_scaled_sum(compute_only_float32, dtypes=[torch.float16]).passed
    assert not testing.check_op(compute_scaled_sum, reference=compute_scaled_sum, samples=[]).passed


def test_check_op_reproduce_runs_single_case(capsys):
    with use_backend("reference"):
        case = check_scaled_sum(add_relative_error, seed=7).failures[1]
    assert "use_backend('reference')" in case.reproduce
    exec(case.reproduce, {})
    assert capsys.readouterr().out == f"{case}\n0 passed, 1 failed, 0 skipped\n"


def test_check_op_reproduce_enables_interpreter_before_imports(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("fused_ntm.testing.op_check.checker.prepare_interpreter", lambda: None)
    for setting, prefix in (("1", "import os; os.environ['TRITON_INTERPRET'] = '1'; "), ("0", "")):
        monkeypatch.setenv("TRITON_INTERPRET", setting)
        (case,) = check_scaled_sum(compute_by_matmul, dtypes=[torch.float32], strided=False).cases
        assert case.reproduce.startswith(f"{prefix}import fused_ntm")


def test_check_op_is_deterministic_and_preserves_global_state():
    rng_state = torch.get_rng_state()
    first, repeated, other = (
        check_scaled_sum(compute_by_matmul, dtypes=[torch.float32], seed=seed) for seed in (1, 1, 2)
    )
    assert first == repeated
    assert first.cases[0].errors != other.cases[0].errors
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not torch.are_deterministic_algorithms_enabled()


def test_check_op_integer_tensors_kwargs_and_multiple_outputs():
    def gather_rows(table, index, *, power):
        return {"rows": table[index] ** power, "best": table.argmax(-1)}

    def gather_with_wrong_argmax(table, index, *, power):
        return gather_rows(table, index, power=power) | {"best": table.argmin(-1)}

    samples = [testing.Sample("rows", (torch.randn(5, 3), torch.tensor([4, 0])), {"power": 2})]
    assert testing.check_op(gather_rows, reference=gather_rows, samples=samples).passed
    assert "output['best'] differs" in str(
        testing.check_op(gather_with_wrong_argmax, reference=gather_rows, samples=samples)
    )


def test_check_op_matches_dict_outputs_by_key():
    def is_passing(candidate):
        return testing.check_op(
            candidate, reference=lambda x: {"sin": x.sin(), "cos": x.cos()}, samples=[(torch.randn(3),)]
        ).passed

    assert is_passing(lambda x: {"cos": x.cos(), "sin": x.sin()})
    assert is_passing(lambda x: (x.sin(), x.cos()))
    assert not is_passing(lambda x: {"cos": x.sin(), "sin": x.cos()})


def test_check_op_complex_outputs():
    options = {"reference": torch.fft.rfft, "samples": [(torch.randn(3, 8),)], "dtypes": [torch.float32]}
    assert testing.check_op(lambda x: torch.fft.fft(x / 3)[:, :5] * 3, **options).passed
    assert not testing.check_op(lambda x: torch.fft.rfft(x).conj(), **options).passed


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_check_op_checks_gradients_with_grad_mode_disabled(mode):
    with mode():
        options = {"reference": compute_scaled_sum, "samples": make_samples(), "dtypes": [torch.float32]}
        assert testing.check_op(compute_by_matmul, **options).passed
        assert "gradient of scale" in str(testing.check_op(make_gradient_fault(torch.neg), **options))


def test_check_op_reports_input_reshaped_in_place():
    report = check_scaled_sum(
        lambda values, scale: compute_scaled_sum(values, scale.unsqueeze_(0)), gradients=False
    )
    assert "changed the shape or strides of scale" in str(report)


def address_without_epsilon(memory, key, beta, gate, shift, gamma, previous, **eps):
    ones = torch.ones_like(gamma)
    powers = reference.address(memory, key, beta, gate, shift, ones, previous, **eps) ** gamma[..., None]
    return powers / powers.sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("op", "candidate", "sample"),
    [
        ("address", address_without_epsilon, "powers underflow"),
        ("address", lambda *args, **eps: reference.address(*args), "large eps"),
        ("address", lambda *args, **eps: reference.address(*args, **eps).nan_to_num(), "NaN in previous"),
        ("read", lambda memory, weights: reference.read(memory, weights.abs()), "signed weights"),
        ("read", lambda memory, w: reference.read(memory, w) + 0 * memory.sum(), "NaN in memory"),
    ],
)
def test_check_op_builtin_samples_cover_extreme_values(op, candidate, sample):
    report = testing.check_op(candidate, op, dtypes=[torch.float32], device="cpu", strided=False)
    assert sample in {case.sample for case in report.failures}
    assert "irregular" not in {case.sample for case in report.failures}


@pytest.mark.parametrize("op", ["lstm_cell", "gru_cell"])
def test_check_op_torch_cells_pass(op):
    def run_torch_cell(*args):
        if len(args) == 6 and args[4] is None:
            raise NotImplementedError("torch requires both biases or neither")
        return getattr(torch, op)(*args)

    report = testing.check_op(run_torch_cell, op, dtypes=[torch.float32, torch.float64])
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"op": "adress"}, ValueError, "op must be one of content_weights, address"),
        ({"reference": compute_scaled_sum}, ValueError, "both reference and samples"),
        ({"op": "read", "dtypes": [torch.int32]}, TypeError, "dtypes must be among"),
        ({"op": "read", "only": "nothing"}, ValueError, "only must be the name of a sample"),
        ({"op": "read", "samples": [torch.ones(1)]}, TypeError, "list of argument tuples"),
        (
            {"reference": compute_scaled_sum, "samples": [(torch.ones(1) * 1j, 2)]},
            TypeError,
            "values is complex",
        ),
        (
            {"reference": raise_index_error, "samples": make_samples},
            IndexError,
            "raised by the reference on sample",
        ),
    ],
)
def test_check_op_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        testing.check_op(compute_scaled_sum, **options)
