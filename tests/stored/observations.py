"""What `generate.py` records of each stored file, and the tests compare. Only public names are used."""

import json
import shutil

import torch
from torch.utils._pytree import tree_leaves

from fused_ntm import tasks, text

PROMPT = "The Fox went to the"


def compute_loss(outputs):
    return sum(output.sin().sum() for output in tree_leaves(outputs))


def observe_module(module, inputs):
    """The outputs, and the gradients of the floating-point inputs and of the parameters."""
    inputs = [input.clone().requires_grad_(input.is_floating_point()) for input in inputs]
    outputs = tree_leaves(module(*inputs))
    leaves = {f"input {index}": input for index, input in enumerate(inputs) if input.requires_grad}
    leaves |= dict(module.named_parameters())
    gradients = torch.autograd.grad(compute_loss(outputs), list(leaves.values()), materialize_grads=True)
    return {"outputs": [output.detach() for output in outputs], "gradients": dict(zip(leaves, gradients))}


def read_weights(directory):
    return torch.load(directory / "checkpoint.pt", weights_only=True)["model"]


def observe_resume(directory, copy_directory, resume):
    """The change of each weight, and the log, when ``resume`` continues a copy of the run."""
    resume(shutil.copytree(directory, copy_directory))
    before, after = read_weights(directory), read_weights(copy_directory)
    records = map(json.loads, (copy_directory / "metrics.jsonl").read_text().splitlines())
    return {
        "updates": {name: after[name] - before[name] for name in before},
        "metrics": [{key: value for key, value in record.items() if key != "seconds"} for record in records],
    }


def observe_task_run(directory, copy_directory):
    run = tasks.load(directory, device="cpu")
    score = run.evaluate(length=3, sequences=8)

    def resume(out):
        tasks.train("copy", out=out, resume=True, sequences=run.sequences + 12, device="cpu")

    loaded = {"sequences": run.sequences, "cost_bits": score.cost_bits, "wrong_bits": score.wrong_bits}
    return loaded | observe_resume(directory, copy_directory, resume)


def observe_text_run(directory, copy_directory):
    run = text.load(directory, device="cpu")

    def resume(out):
        text.train(directory.parents[1] / "corpus.txt", out=out, resume=True, epochs=3, device="cpu")

    return {
        "summary": run.summary,
        "suggestions": dict(run.suggest(PROMPT, top=100)),
        "stories": [run.generate(PROMPT, length=12, temperature=value, seed=1) for value in (0, 0.8)],
        **observe_resume(directory, copy_directory, resume),
    }
