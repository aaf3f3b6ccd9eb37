"""Print the share of a training step that is not the model, for the table in docs/training.md."""

import time
from itertools import pairwise

import numpy as np
import torch

from fused_ntm import tasks
from fused_ntm.tasks.scoring import compute_cross_entropy

STEPS, WARM_UP = 60, 5


def time_step_stages(task, preset):
    recipe = task.recipe("ntm-lstm", preset)
    model = recipe.build("ntm-lstm", task.input_size, task.output_size)
    optimizer, laps = recipe.optimizer.build(model), []
    for step in range(WARM_UP + STEPS):
        marks = [time.process_time()]
        batch = task.training_batch(recipe.batch_size)
        marks.append(time.process_time())
        output = model(batch.input)[0]
        marks.append(time.process_time())
        logits = output.detach().requires_grad_()
        (compute_cross_entropy(logits, batch) / recipe.batch_size).backward()
        marks.append(time.process_time())
        output.backward(logits.grad)
        marks.append(time.process_time())
        optimizer.step(step)
        marks.append(time.process_time())
        laps.append([after - before for before, after in pairwise(marks)])
    return np.mean(laps[WARM_UP:], 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(
        "| Task | Preset | Step (ms) | Batch | Loss | Clipping and update | Together |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for preset in ("fast", "paper"):
        for name, task in tasks.TASKS.items():
            parts = time_step_stages(task, preset)
            batch, _, loss, _, update = parts / parts.sum()
            shares = " | ".join(f"{share:.0%}" for share in (batch, loss, update, batch + loss + update))
            print(f"| {name} | `{preset}` | {parts.sum() * 1e3:.2f} | {shares} |")
