"""The ops with the memory's rows partitioned over programs."""

import pytest
import torch

from tests.conftest import TRITON
from tests.kernels.gpu.cases import MemoryOpsCase

partition = pytest.importorskip("fused_ntm_kernels.gpu.memory.partition", exc_type=ModuleNotFoundError)
tiling_module = pytest.importorskip("fused_ntm_kernels.gpu.primitives.tiling")


@pytest.mark.parametrize(
    ("memory_size", "batch_size", "expected_count"),
    [
        ((128, 20), 1, 1),
        ((384, 64), 1, 1),
        ((1024, 64), 1, 32),
        ((1024, 64), 64, 4),
        ((1024, 64), 65, 1),
        ((1024, 64), 1000, 1),
        ((16384, 256), 1, 128),
    ],
)
def test_partition_count_follows_memory_and_batch_size(memory_size, batch_size, expected_count):
    tiling = tiling_module.make_tiling(torch.float32, *memory_size, 1)
    assert partition.plan_partitions(tiling, batch_size)[0] == expected_count


@pytest.mark.parametrize("backend", [TRITON], indirect=True)
def test_partitions_with_unequal_tile_counts_match_the_reference(backend, monkeypatch):
    monkeypatch.setattr(partition, "TARGET_PROGRAM_COUNT", 8)  # 4 partitions for 7 tiles
    MemoryOpsCase(50, 129, 1, batch_size=2).assert_matches_reference(backend.device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        MemoryOpsCase(1024, 64, 2, batch_size=33, dtype=torch.float32),
        MemoryOpsCase(5000, 100, 1, dtype=torch.float32),
    ],
    ids=str,
)
def test_large_memory_matches_reference_and_is_deterministic(case):
    case.assert_matches_reference("cuda")
    assert all(map(torch.equal, case.run("cuda"), case.run("cuda")))
