"""CPU time and minor page faults of a training step, each case in a new process with one thread.

glibc adapts its thresholds to the blocks that a process has freed, so cases must not share a process.
"""

import resource
import statistics
import subprocess
import sys
import time

import torch

import fused_ntm

# layer, input size, hidden size, sequence length, batch size
CASES = {
    "NTM, B = 1": ("NTM", 9, 100, 41, 1),
    "NTM, B = 32": ("NTM", 9, 100, 41, 32),
    "LSTM, B = 8": ("LSTM", 64, 128, 100, 8),
    "GRU, B = 32": ("GRU", 64, 128, 100, 32),
    "GRU, B = 256": ("GRU", 32, 64, 200, 256),
}
WARMUP_STEPS, TIMED_STEPS = 8, 20


def measure_case(name: str) -> None:
    layer_name, input_size, hidden_size, length, batch_size = CASES[name]
    torch.set_num_threads(1)
    layer = getattr(fused_ntm, layer_name)(input_size, 8 if layer_name == "NTM" else hidden_size)
    input = torch.randn(length, batch_size, input_size)
    times, fault_counts = [], []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        start, start_faults = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        layer.zero_grad()
        with fused_ntm.use_backend("cpu"):
            layer(input)[0].square().mean().backward()
        times.append(time.process_time() - start)
        fault_counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_faults)
    milliseconds = 1e3 * min(times[WARMUP_STEPS:])
    print(f"{name}: {milliseconds:.2f} ms, {statistics.mean(fault_counts[WARMUP_STEPS:]):.0f} page faults")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure_case(sys.argv[1])
    else:
        for case_name in CASES:
            subprocess.run([sys.executable, __file__, case_name], check=True)
