"""Writes one file of each type that the library stores, with the values that it gives.

`format-1` was written by `python generate.py format-1` with commit c617024 on `PYTHONPATH`. Never
regenerate a directory: add one for each new format. The expected values come from the reference backend,
but for those of the op `linear`. The script uses that commit's names, some of which no longer exist.
"""

import sys
import tempfile
from pathlib import Path

import torch
from observations import compute_loss, observe_module, observe_task_run, observe_text_run
from torch.fx.experimental.proxy_tensor import make_fx

import fused_ntm
from fused_ntm import benchmark, functional, tasks, text
from fused_ntm.training import OptimizerSettings

NTM_SIZES = {"hidden_size": 4, "memory_size": (5, 3)}
TEXT_SIZES = {"embedding_size": 4, "hidden_size": 6, "batch_size": 4, "window": 8, "device": "cpu"}
TEXT_OPTIONS = {
    "lstm": {},
    "gru-chars": {"cell": "gru", "layers": 2, "tokens": "chars", "window": 32},
    "ntm": {"cell": "ntm"},
    "classic": {"preset": "classic", "batch_size": 32, "window": 4},
}


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ntm, self.ntm_cell = fused_ntm.NTM(3, 2, **NTM_SIZES), fused_ntm.NTMCell(3, 2, **NTM_SIZES)
        self.lstm, self.gru = fused_ntm.LSTM(3, 4), fused_ntm.GRU(3, 4)
        self.lstm_cell, self.gru_cell = fused_ntm.LSTMCell(3, 4), fused_ntm.GRUCell(3, 4)

    def forward(self, input, reset, lengths):
        outputs = [layer(input, reset=reset)[0] for layer in (self.ntm, self.lstm, self.gru)]
        outputs += [self.ntm_cell(input[0])[0], *self.lstm_cell(input[0]), self.gru_cell(input[0])]
        h, c = outputs[-3:-1]
        outputs += functional.lstm_cell(input[1], (h, c), *self.lstm_cell.parameters())
        outputs.append(functional.gru_cell(input[1], h, *self.gru_cell.parameters()))
        # No layer exports this op, which serves eager calls.
        outputs += torch.ops.fused_ntm.linear(
            input[2], self.gru_cell.weight_ih, self.gru_cell.bias_ih, "auto"
        )
        return [*outputs, self.ntm(input, lengths=lengths)[0]]


class Functions(torch.nn.Module):
    def forward(self, memory, key, scalars, shift):
        content = functional.content_weights(memory, key, scalars)
        weights = functional.address(memory, key, scalars, scalars, shift, 1 + scalars, content)
        return functional.read(memory, weights), functional.write(memory, weights, key.sigmoid(), key)


def save_layers(directory):
    layers = {
        "NTM-lstm": fused_ntm.NTM(3, 2, num_layers=2, read_heads=2, memory_init="learned", **NTM_SIZES),
        "NTM-gru": fused_ntm.NTM(3, None, controller="gru", batch_first=True, **NTM_SIZES),
        "NTM-feedforward": fused_ntm.NTM(3, 2, controller="feedforward", memory_init="random", **NTM_SIZES),
        "NTMCell": fused_ntm.NTMCell(3, 2, **NTM_SIZES),
        "LSTM": fused_ntm.LSTM(3, 4, 2, bidirectional=True),
        "GRU": fused_ntm.GRU(3, 4, 2, batch_first=True),
        "LSTMCell": fused_ntm.LSTMCell(3, 4),
        "GRUCell": fused_ntm.GRUCell(3, 4),
    }
    expected = {}
    for name, layer in layers.items():
        inputs = [torch.randn(2, 3) if name.endswith("Cell") else torch.randn(4, 2, 3)]
        torch.save(layer, directory / f"{name}.pt")
        with fused_ntm.use_backend("cpu"):
            layer(*inputs)
        torch.save(layer, directory / f"{name}-called.pt")
        with fused_ntm.use_backend("reference"):
            expected[name] = {"inputs": inputs, "repr": repr(layer), **observe_module(layer, inputs)}
    with fused_ntm.use_backend("reference"), torch.no_grad():
        ntm, (input,) = layers["NTM-lstm"], expected["NTM-lstm"]["inputs"]
        trace = ntm.trace(input)
        torch.save(trace.state, directory / "NTMState.pt")
        torch.save(trace, directory / "NTMTrace.pt")
        expected["NTMState"] = {"fields": trace.state._asdict(), "next_output": ntm(input, trace.state)[0]}
        expected["NTMTrace"] = trace._asdict() | {"state": tuple(trace.state)}
    return expected


def save_program(module, inputs, path):
    program = torch.export.export(module, tuple(inputs))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    torch.export.save(program, path)


def save_programs(directory):
    layers, functions = Layers(), Functions()
    layer_inputs = [torch.randn(4, 2, 3), torch.rand(4, 2) < 0.3, torch.tensor([2, 4])]
    function_inputs = [torch.randn(2, 5, 3), torch.randn(2, 2, 3), torch.rand(2, 2), torch.rand(2, 2, 3)]
    expected = {}
    for name, module, inputs in (("layers", layers, layer_inputs), ("functions", functions, function_inputs)):
        save_program(module, inputs, directory / f"{name}.pt2")
        with fused_ntm.use_backend("reference"):
            expected[name] = {"inputs": inputs, **observe_module(module, inputs)}

    parameters = {name: value.detach() for name, value in layers.named_parameters()}

    def compute_gradients(input, reset, *tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in (input, *tensors)]
        weights = dict(zip(parameters, leaves[5:]))
        outputs = torch.func.functional_call(layers, weights, (leaves[0], reset, None))
        loss = compute_loss([outputs, functions(*leaves[1:5])])
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    inputs = [*layer_inputs[:2], *function_inputs, *parameters.values()]
    graph = make_fx(compute_gradients, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
    save_program(graph, inputs, directory / "backward.pt2")
    with fused_ntm.use_backend("reference"):
        expected["backward"] = {"inputs": inputs, "outputs": compute_gradients(*inputs)}
    return expected


def observe_copy(observe, directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        return observe(directory, Path(temporary_directory, "run"))


@fused_ntm.use_backend("reference")
def save_task_runs(directory):
    expected = {}
    for name, optimizer, model, sequences, restart in (
        ("adam", "adam", "ntm-lstm", 24, None),
        ("graves", "graves", "ntm-feedforward", 24, None),
        ("rmsprop", "rmsprop", "lstm", 24, None),
        ("restarted", "adam", "lstm", 224, (200, 0.0)),
    ):
        settings = OptimizerSettings(optimizer, 1e-2, 0.5, 0.1, (0.8, 0.9), ((0, 1.0), (20, 0.1)))
        recipe = tasks.Recipe(settings, 4, restart=restart, **NTM_SIZES)
        task = type("SmallCopy", (tasks.Copy,), {"recipe": lambda *_, recipe=recipe: recipe})()
        tasks.train(task, model=model, sequences=sequences, out=directory / name, device="cpu")
        expected[name] = observe_copy(observe_task_run, directory / name)
    return expected


@fused_ntm.use_backend("reference")
def save_text_runs(directory):
    corpus = directory.parent / "corpus.txt"
    pairs = [
        (animal, goal) for animal in ("Fox", "Crow", "Hare", "Owl") for goal in ("river", "café", "mill")
    ]
    stories = [f"The {animal} went to the {goal}.\n\nThere the {animal} slept.\n" for animal, goal in pairs]
    corpus.write_text("\n\n\n".join(stories), encoding="utf-8")
    for name, options in TEXT_OPTIONS.items():
        text.train(corpus, out=directory / name, epochs=2, **TEXT_SIZES | options)
    return {name: observe_copy(observe_text_run, directory / name) for name in TEXT_OPTIONS}


def save_results(directory):
    results = benchmark.survey(["gru_cell"], device=torch.device("cpu"), compile=False, seconds=0.02, batch=2)
    results.add(benchmark.Figure("size", "cpu", 1.5, "MB", 2.0, "an example"), results.runs[0])
    results.save(directory / "results.json")
    return {row.name: {"verdict": row.verdict, "speedup": row.speedup()} for row in results.rows}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for save in (save_task_runs, save_text_runs, save_programs, save_layers, save_results):
        output_directory = Path(sys.argv[1], save.__name__.removeprefix("save_"))
        if not (output_directory / "expected.pt").exists():
            output_directory.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            torch.save(save(output_directory), output_directory / "expected.pt")
    for lock_file in Path(sys.argv[1]).rglob(".lock"):
        lock_file.unlink()
