"""Runs the PTX of one program. A register is an array with an element for each thread."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.kernels.gpu.simulator.instructions import COLLECTIVE_OPCODES, PTX_DTYPES, decode_instruction
from tests.kernels.gpu.simulator.memory import Memory, SimulatorError


class Instruction(NamedTuple):
    text: str
    guard: str | None  # a predicate, with "!" before it if negated
    name: str
    modifiers: list[str]
    operands: list  # a vector is a list, and an address a tuple of base and offset


class Kernel(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, list[int]]  # labels are local to an inline assembly block, so a name may recur
    register_types: dict[str, str]
    parameters: list[str]


def _parse_operand(text):
    if text[0] == "{":
        return text[1:-1].split(",")
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return base, int(offset or 0)
    return text


@cache
def parse_ptx(ptx):
    header, body = re.sub(r"//.*|\.loc\s.*", "", ptx).partition(".entry")[2].split("{", 1)
    kernel = Kernel([], {}, {}, re.findall(r"\w+_param_\d+", header))
    for statement in re.split(r"\.file|\.section", body)[0].split(";")[:-1]:
        prefix, text = re.fullmatch(r"((?:[\s{}]|[$\w]+:(?!:))*)(.*)", statement, re.DOTALL).groups()
        for label in re.findall(r"[$\w]+", prefix):
            kernel.labels.setdefault(label, []).append(len(kernel.instructions))
        guard, opcode, operand_text = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*)", text, re.DOTALL).groups()
        if opcode == ".reg":
            ptx_type, *names = operand_text.replace(",", " ").split()
            for name, _, count in (name.rstrip(">").partition("<") for name in names):
                for number in range(int(count)) if count else [""]:
                    kernel.register_types[f"{name}{number}"] = ptx_type[1:]
        elif opcode != ".pragma":
            name, *modifiers = opcode.split(".")
            operands = map(_parse_operand, re.findall(r"\{.*?\}|[^,]+", "".join(operand_text.split())))
            kernel.instructions.append(
                Instruction(" ".join(text.split()), guard, name, modifiers, [*operands])
            )
    return kernel


@cache
def _decode_ptx(ptx):
    return [decode_instruction(instruction) for instruction in parse_ptx(ptx).instructions]


@cache
def _make_constant(text, ptx_type, thread_count):
    """An uninitialized register has all bits set: a NaN, or an invalid address."""
    if text == "global_smem":
        text = "0"
    elif not re.match(r"-?\d", text):
        text = "-1"
    number = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    if ptx_type == "pred":
        return np.full(thread_count, number != 0)
    return (
        np.full(thread_count, number % 2**64, np.uint64)
        .astype(f"u{PTX_DTYPES[ptx_type].itemsize}")
        .view(PTX_DTYPES[ptx_type])
    )


class Block:
    def __init__(self, ptx, parameters, buffers, program, grid, thread_count, shared_bytes):
        self.kernel, self.handlers, self.buffers = parse_ptx(ptx), _decode_ptx(ptx), buffers
        self.parameters = np.array(parameters, np.uint64)
        self.threads = np.arange(thread_count)
        self.shared = Memory("shared memory", 0, np.full(shared_bytes, 0xFF, np.uint8))
        self.pending_copies = [[]]  # asynchronous copies, by commit group
        self.mask = None  # the threads that run this instruction; None for all
        self.registers = {"%tid.x": self.threads.astype(np.uint32)}
        for index, name in enumerate(self.kernel.parameters):  # its address
            self.registers[name] = np.full(thread_count, index, np.uint64)
        for axis, index, size in zip("xyz", program, grid):
            self.registers[f"%nctaid.{axis}"] = np.full(thread_count, size, np.uint32)
            self.registers[f"%ctaid.{axis}"] = np.full(thread_count, index, np.uint32)

    def read_operand(self, operand, ptx_type):
        value, dtype = self.registers.get(operand), PTX_DTYPES[ptx_type]
        if value is None:
            return _make_constant(operand, ptx_type, len(self.threads))
        return (value if value.itemsize == dtype.itemsize else value.astype(f"u{dtype.itemsize}")).view(dtype)

    def write_register(self, register, value):
        if register == "_":
            return
        ptx_type = self.kernel.register_types[register]
        value = (
            value.view(PTX_DTYPES[ptx_type])
            if value.itemsize == PTX_DTYPES[ptx_type].itemsize
            else value.astype(PTX_DTYPES[ptx_type])
        )
        if self.mask is not None:
            value = np.where(self.mask, value, self.read_operand(register, ptx_type))
        self.registers[register] = value

    @property
    def active_threads(self):
        return self.threads if self.mask is None else self.threads[self.mask]

    def resolve_address(self, space, address):
        """Returns the `Memory` that the active threads access, and each one's address."""
        base, offset = address
        if space == "shared":
            return self.shared, self.read_operand(base, "s32")[self.active_threads].astype(np.int64) + offset
        addresses = self.read_operand(base, "s64")[self.active_threads] + offset
        for buffer in self.buffers:
            if buffer.contains_address(addresses[0]):
                return buffer, addresses
        raise SimulatorError("out of bounds of every tensor")

    def synchronize_threads(self):
        if self.mask is not None:
            raise SimulatorError("only some threads reach a barrier")
        for memory in (self.shared, *self.buffers):
            memory.synchronize_threads()

    def run(self):
        """Runs divergent groups of threads one at a time; they reconverge at collective instructions.

        A generator, which yields after each failed poll of another program's data.
        """
        instructions = self.kernel.instructions

        def get_priority(index):
            return instructions[index].name == "bar", instructions[index].name in COLLECTIVE_OPCODES, index

        groups = {0: np.ones(len(self.threads), bool)}
        while groups:
            index = min(groups, key=get_priority)
            for target, group in self._run_until_branch(index, groups.pop(index)):
                if group.any():
                    groups[target] = groups.get(target, False) | group
                    if target in self.kernel.labels.get("POLL", ()):
                        yield
        self.mask = None
        self.synchronize_threads()

    def _find_label(self, label, index):
        targets = self.kernel.labels[label]
        if label == "POLL":
            return max(target for target in targets if target <= index)
        return min(target for target in targets if target > index or len(targets) == 1)

    def _run_until_branch(self, start_index, group):
        """Stops at a branch or a reconvergence point. Returns (instruction index, thread mask) pairs."""
        divergent_mask = None if group.all() else group
        for index in range(start_index, len(self.handlers)):
            text, guard, name, _, operands = self.kernel.instructions[index]
            if divergent_mask is not None and index > start_index and name in COLLECTIVE_OPCODES:
                return [(index, group)]
            self.mask = divergent_mask
            if guard:
                self.mask = group & (self.read_operand(guard.lstrip("!"), "pred") != (guard[0] == "!"))
                count = np.count_nonzero(self.mask)
                if count == 0:
                    continue
                if count == len(group):
                    self.mask = None
            if name in ("bra", "ret"):
                taken_mask = group if self.mask is None else self.mask
                jump = [(self._find_label(operands[0], index), taken_mask)] if name == "bra" else []
                return [*jump, (index + 1, group & ~taken_mask)]
            try:
                self.handlers[index](self)
            except Exception as error:
                error.add_note(f"at {text}")
                raise
        return []
