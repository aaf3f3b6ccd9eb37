"""On a real GPU: the cases that the other tests interpret, compile and simulate."""

import pytest
import torch

from fused_ntm.benchmark.cases.base import GraphedCall
from fused_ntm.testing.timer import bind_inputs, list_tensors
from tests.kernels.gpu import suites

pytestmark = pytest.mark.gpu

SUITES = "TYPICAL", "PAPER", "EDGE_NTMS", "EDGE_OPS", "EDGE_RNNS", "OTHER_OPTIONS", "TF32", "LARGE_MEMORY"
SUITES += "NTM_BLOCKS", "PAPER_BLOCKS"
SUITES += "EDGE_COOPERATIVE", "LARGE_COOPERATIVE"


def skip_if_too_few_sms(case):
    group_size = -(-case.case.hidden_size // case.partition[1]) if getattr(case, "partition", None) else 0
    if group_size > (0 if torch.version.hip else torch.cuda.get_device_properties(0).multi_processor_count):
        pytest.skip(f"needs an NVIDIA GPU with {group_size} SMs")


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=f"{name}-{case}") for name in SUITES for case in getattr(suites, name).cases],
)
def test_outputs_and_gradients_match_reference(case):
    skip_if_too_few_sms(case)
    case.assert_matches_reference("cuda")


@pytest.mark.parametrize(
    "case",
    [
        suites.COPY._replace(length=41, batch_size=1024),
        *suites.TYPICAL.cases[2:],
        *suites.LARGE_COOPERATIVE.cases,
    ],
    ids=str,
)
def test_results_are_bitwise_deterministic(case):
    """A race causes a difference between runs, most likely at high occupancy."""
    skip_if_too_few_sms(case)
    expected = case.run("cuda")
    for _ in range(10):
        assert all(map(torch.equal, case.run("cuda"), expected))


def test_cooperative_layer_on_all_sms_replays_in_cuda_graph():
    case = suites.LARGE_COOPERATIVE.cases[0]._replace(sm_count=1000)
    skip_if_too_few_sms(case)
    layer, input = case.case.make_layer("cuda"), torch.randn(20, 50, 3, device="cuda", dtype=case.case.dtype)
    with case.use_config("cuda"):
        call = bind_inputs(layer, (input,), backward=True)
        replay = GraphedCall(call)
        for _ in range(3):
            input.normal_()
            assert all(map(torch.equal, replay(), list_tensors(call())))
