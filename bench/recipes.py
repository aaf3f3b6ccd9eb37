"""Times the example recipes end to end, and what `patch_torch` adds to a call: python -m bench.recipes"""

import runpy
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import fused_ntm

EXAMPLES = Path(__file__).parents[1] / "examples"


class StepLoopLSTM(nn.LSTM):
    """``reset`` as a loop over time steps, the usual form in recurrent PPO."""

    def forward(self, input: Tensor, state: tuple[Tensor, Tensor], reset: Tensor):
        outputs = []
        for step, mask in zip(input.split(1), (~reset).unsqueeze(2)):
            output, state = super().forward(step, (state[0] * mask, state[1] * mask))
            outputs.append(output)
        return torch.cat(outputs), state


def measure_seconds(call: Callable[[], object], is_patched: bool = False, repeat_count: int = 1) -> float:
    """The minimum CPU time of ``repeat_count`` calls."""
    seconds = []
    with fused_ntm.patch_torch() if is_patched else nullcontext():
        for _ in range(repeat_count):
            start = time.thread_time()
            call()
            seconds.append(time.thread_time() - start)
    return min(seconds)


def print_speedup(
    name: str, run_baseline: Callable[[], object], run_fused: Callable[[], object], is_patched: bool
) -> None:
    pairs = [(measure_seconds(run_baseline), measure_seconds(run_fused, is_patched)) for _ in range(3)]
    baseline_seconds, fused_seconds = map(min, zip(*pairs))
    speedup = baseline_seconds / fused_seconds
    print(f"{name}: {baseline_seconds:.2f} s, fused {fused_seconds:.2f} s, {speedup:.1f}x")


def print_overhead(layer: nn.Module, input: Tensor) -> None:
    with fused_ntm.patch_torch():
        assert fused_ntm.explain(layer, input).backend == "torch"
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            call = partial(layer, input)
            overheads = [
                measure_seconds(call, True, 30) - measure_seconds(call, False, 30) for _ in range(31)
            ]
        print(
            f"{layer} on {list(input.shape)}, {mode.__name__}: {statistics.median(overheads) * 1e6:+.0f} µs"
        )


def main() -> None:
    torch.set_num_threads(1)
    ppo, speech = [
        runpy.run_path(f"{EXAMPLES / name}.py") for name in ("recurrent_ppo", "speech_enhancement")
    ]
    baseline_agent, fused_agent = ppo["Agent"](), ppo["Agent"]()
    baseline_agent.lstm = StepLoopLSTM(3, ppo["HIDDEN_SIZE"])
    train_baseline, train_fused = [
        partial(ppo["train_agent"], agent, 4) for agent in (baseline_agent, fused_agent)
    ]
    print_speedup("recurrent PPO", train_baseline, train_fused, False)
    train_denoiser = partial(speech["train_denoiser"], 20)
    print_speedup("speech enhancement", train_denoiser, train_denoiser, True)
    print_overhead(nn.LSTM(8, 130), torch.randn(5, 9, 8))
    print_overhead(nn.GRU(4, 4, dtype=torch.bfloat16), torch.randn(1, 1, 4, dtype=torch.bfloat16))


if __name__ == "__main__":
    main()
