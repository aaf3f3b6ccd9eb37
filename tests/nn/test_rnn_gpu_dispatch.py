"""How `auto` selects cuDNN or the fused kernels from the tuning tables, on fake CUDA tensors."""

import json

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.utils.parametrize import register_parametrization
from torch.nn.utils.rnn import PackedSequence

import fused_ntm
from fused_ntm.nn import rnn_dispatch
from fused_ntm.testing.timer import use_precision
from tests.support.comparison import assert_close, get_tolerance, list_tensors, run_forward_backward
from tests.support.rnn_cases import RNNCase

pytest.importorskip("triton")

from fused_ntm_kernels.gpu.rnn import launchers, tuning_table
from fused_ntm_kernels.gpu.rnn.config import DTYPES, LayerKey, Partition
from fused_ntm_kernels.gpu.runtime.device import DeviceInfo

GPU = DeviceInfo("Some GPU / 80GB", 100)
MIN_LENGTHS = {"inference": None, "training": 20, "packed inference": 5, "packed training": 5}
ENTRY = tuning_table.Entry(
    "LSTM", "float32", (65, 128), (3, 8), Partition(1, 32), Partition(2, 16, 8, True), MIN_LENGTHS
)


@pytest.fixture
def table_paths(tmp_path, monkeypatch):
    """The paths of the user's table and the shipped one, neither of which exists yet."""
    monkeypatch.setenv("FUSED_NTM_TUNING_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(tuning_table, "SHIPPED_DIRECTORY", tmp_path / "shipped")
    monkeypatch.setattr(tuning_table, "get_device_info", lambda _: GPU)
    tuning_table.clear_cache()
    for name in ("user", "shipped"):
        (tmp_path / name).mkdir()
    yield [tmp_path / name / "some-gpu-80gb-100sm.json" for name in ("user", "shipped")]
    tuning_table.clear_cache()


def get_cudnn_reason(length=20, batch_size=4, hidden_size=100, is_packed=False, cell="LSTM", **options):
    layer = getattr(fused_ntm, cell)(3, hidden_size, **options)
    batch_sizes = torch.tensor([batch_size] + [1] * (length - 1))
    with FakeTensorMode():
        shape = (batch_size + length - 1, 3) if is_packed else (length, batch_size, 3)
        data = torch.empty(shape, device="cuda", dtype=options.get("dtype"))
    return rnn_dispatch.get_torch_kernel_reason(
        layer, PackedSequence(data, batch_sizes) if is_packed else data, None
    )


def test_no_table_selects_cudnn_and_no_cooperative_kernel(table_paths):
    assert "`fused-ntm tune`" in get_cudnn_reason(length=65_535)
    assert get_cudnn_reason(length=65_536) is None
    for precision in DTYPES:
        for hidden_size in (1, 64, 65, 128, 129, 512, 1024):
            config = launchers.select_config(
                LayerKey("GRU", precision, hidden_size), 0, 4, torch.device("cpu"), True
            )
            assert config.slot_size == 0


def test_table_selects_fused_kernel_only_inside_measured_ranges(table_paths):
    tuning_table.write_table(table_paths[0], GPU, "", [ENTRY])
    fused_calls = [
        {},
        {"hidden_size": 65},
        {"batch_size": 8},
        {"bidirectional": True},
        {"length": 5, "is_packed": True},
    ]
    assert [get_cudnn_reason(**call) for call in fused_calls] == [None] * len(fused_calls)
    for call in [
        {"length": 19},
        {"batch_size": 9},
        {"batch_size": 2},
        {"batch_size": 5, "bidirectional": True},
    ]:
        assert str(table_paths[0]) in get_cudnn_reason(**call)
    for call in [{"hidden_size": 129}, {"cell": "GRU"}, {"dtype": torch.float16}, {"proj_size": 5}]:
        assert get_cudnn_reason(**call) is not None
    with torch.no_grad():
        assert "cuDNN is at least as fast" in get_cudnn_reason(length=1000)
    with use_precision(torch.backends.cudnn.rnn, True):
        assert "no tuning table" in get_cudnn_reason()


def test_user_table_overrides_shipped_table_per_size(table_paths):
    tuning_table.write_table(table_paths[1], GPU, "", [ENTRY])
    assert get_cudnn_reason() is None
    tuning_table.write_table(
        table_paths[0],
        GPU,
        "",
        [ENTRY._replace(batch_sizes=(4, 4), min_lengths=dict.fromkeys(tuning_table.MODES))],
    )
    assert str(table_paths[0]) in get_cudnn_reason()
    assert get_cudnn_reason(batch_size=5) is None


def test_unlisted_batch_size_uses_nearest_partition(table_paths):
    larger = ENTRY._replace(batch_sizes=(9, 16), forward=Partition(4, 32))
    tuning_table.write_table(table_paths[0], GPU, "", [ENTRY, larger])
    layer, device = LayerKey("LSTM", "float32", 100), torch.device("cpu")
    assert [
        launchers.select_config(layer, 0, size, device, False).block_batch for size in (1, 8, 9, 5000)
    ] == [1, 1, 4, 4]


@pytest.mark.parametrize(
    ("old", "new", "state"),
    [
        ('"version": 1', '"version": 0', "outdated"),
        ('"triton": "', '"triton": "1', "outdated"),
        ("]}\n", "", "damaged"),
        ("{", "\0", "damaged"),
        ('"sm_count": 100', '"sm_count": 99', "damaged"),
        ('"units_per_program": 32', '"units_per_program": 24', "damaged"),
        ('"units_per_program": 32', '"units_per_program": 128', "damaged"),
        ('"block_batch": 1', '"block_batch": "1"', "damaged"),
        ('"num_warps"', '"warps"', "damaged"),
        ('"training": 20', '"training": "20"', "damaged"),
        ('"precision": "float32"', '"precision": "int8"', "damaged"),
        ("[3, 8]", "[8, 3]", "damaged"),
    ],
)
def test_unusable_table_is_ignored_with_one_message(table_paths, caplog, old, new, state):
    tuning_table.write_table(
        table_paths[1], GPU, "", [ENTRY._replace(min_lengths=MIN_LENGTHS | {"training": 30})]
    )
    tuning_table.write_table(table_paths[0], GPU, "", [ENTRY])
    text = table_paths[0].read_text()
    assert old in text
    table_paths[0].write_text(text.replace(old, new))
    assert all(str(table_paths[1]) in get_cudnn_reason(batch_size=size) for size in (3, 4, 5))
    (message,) = caplog.messages
    assert f"the {state} tuning table {table_paths[0]}" in message


def test_table_saved_by_a_windows_editor_is_read(table_paths):
    tuning_table.write_table(table_paths[0], GPU, "", [ENTRY])
    table_paths[0].write_text(table_paths[0].read_text(), encoding="utf-8-sig", newline="\r\n")
    assert tuning_table.read_table(table_paths[0], GPU) == [ENTRY]


def test_shipped_table_of_another_triton_release_is_skipped_without_a_message(
    table_paths, monkeypatch, caplog
):
    tuning_table.write_table(table_paths[1], GPU, "", [ENTRY])
    monkeypatch.setattr(tuning_table, "TRITON_RELEASE", "1.0")
    assert "no tuning table" in get_cudnn_reason()
    assert not caplog.messages


def test_entry_without_verified_kernel_reports_reason(table_paths):
    tuning_table.write_table(table_paths[0], GPU, "", [ENTRY._replace(forward=None, backward=None)])
    assert "no kernel passed its check" in get_cudnn_reason()


def test_dispatch_evaluates_no_parametrization(table_paths):
    layer = register_parametrization(fused_ntm.LSTM(3, 4), "weight_hh_l0", torch.nn.Dropout())
    state = torch.get_rng_state()
    assert rnn_dispatch.may_need_backward(layer, torch.zeros(1), None)
    assert not rnn_dispatch.may_need_backward(layer.requires_grad_(False), torch.zeros(1), None)
    assert torch.equal(torch.get_rng_state(), state)
    layer = fused_ntm.LSTM(3, 4).requires_grad_(False)
    del layer.bias_hh_l0
    layer.bias_hh_l0 = torch.zeros(16, requires_grad=True)
    assert rnn_dispatch.may_need_backward(layer, torch.zeros(1), None)


@pytest.mark.parametrize(("has_cudnn", "expected"), [(True, torch.float16), (False, torch.bfloat16)])
def test_cuda_bfloat16_autocast_dtype_matches_torch(has_cudnn, expected, monkeypatch):
    monkeypatch.setattr(rnn_dispatch, "get_autocast_matmul_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", has_cudnn)
    with FakeTensorMode():
        data = torch.empty(2, 3, device="cuda")
    for name in ("auto", "triton", "reference"):
        with fused_ntm.use_backend(name):
            assert rnn_dispatch.get_autocast_dtype(data) == expected


@pytest.mark.parametrize("refused_kernel", ["forward", "backward"])
def test_rejected_cooperative_launch_falls_back_to_non_cooperative_kernel(
    refused_kernel, table_paths, monkeypatch, caplog
):
    def launch_on_few_sms(kernel, grid, *arguments, **options):
        if options.get("launch_cooperative_grid") and refused_kernel in kernel.__name__:
            raise RuntimeError("Triton Error [CUDA]: too many blocks in cooperative launch")
        launch(kernel, grid, *arguments, **options)

    launch, device = launchers.launch_kernel, "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(launchers, "launch_kernel", launch_on_few_sms)
    monkeypatch.setattr(tuning_table, "_ignored_devices", set())
    entry = ENTRY._replace(hidden_sizes=(17, 32), forward=Partition(1, 16), backward=Partition(1, 16))
    tuning_table.write_table(table_paths[0], GPU, "", [entry])
    with fused_ntm.use_backend("triton"):
        RNNCase("LSTM", 20, "state", length=2, batch_size=1).assert_matches_reference(device)
    (message,) = caplog.messages
    assert "fewer SMs are usable" in message


def test_shipped_tables_are_current_and_named_after_device(monkeypatch):
    for path in tuning_table.SHIPPED_DIRECTORY.glob("*.json"):
        header = json.loads(path.read_bytes())
        device_info = DeviceInfo(**header["device"])
        monkeypatch.setattr(tuning_table, "TRITON_RELEASE", header["triton"])
        assert path.name == tuning_table.get_file_name(device_info)
        assert tuning_table.read_table(path, device_info)


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_eval_mode_with_gradients_stays_on_cudnn_without_dropout(cell, table_paths):
    layer = getattr(fused_ntm, cell)(3, 8, num_layers=2, dropout=0.5, device="cuda").eval()
    input = torch.randn(5, 2, 3, device="cuda", requires_grad=True)
    assert fused_ntm.explain(layer, input).backend == "torch"
    actual = run_forward_backward(layer, input)
    assert (layer.training, layer.dropout) == (False, 0.5)
    with fused_ntm.use_backend("reference"):
        assert_close(actual, run_forward_backward(layer, input), get_tolerance(torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_bfloat16_autocast_dtype_matches_cudnn_on_every_path(cell, input_dtype):
    entry = ENTRY._replace(
        batch_sizes=(1, 9), backward=None, min_lengths=dict.fromkeys(tuning_table.MODES, 1)
    )
    layer, input = getattr(fused_ntm, cell)(3, 8, device="cuda"), torch.randn(5, 2, 3, device="cuda")
    input, reset = input.to(input_dtype), torch.zeros(5, 2, dtype=torch.bool, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        expected = [tensor.dtype for tensor in list_tensors(getattr(torch.nn, cell).forward(layer, input))]
        with tuning_table.override_entry(entry):
            assert fused_ntm.explain(layer, input).backend == "triton"
            assert [tensor.dtype for tensor in list_tensors(layer(input))] == expected
        assert [tensor.dtype for tensor in list_tensors(layer(input, reset=reset))] == expected
        assert [tensor.dtype for tensor in list_tensors(layer.eval()(input))] == expected
