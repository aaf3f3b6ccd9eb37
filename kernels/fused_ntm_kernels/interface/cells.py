"""The recurrent cells that the kernels implement.

Code outside ``cells/`` asks a `CellSpec` what a cell has, and never which cell it is.
docs/internals/architecture.md has the steps for a new cell.
"""

from typing import NamedTuple


class CellSpec(NamedTuple):
    """Only numbers, so that Numba can index `CELL_SPECS` at run time and Triton can specialize on one."""

    cell_type: int  # the index in CELL_SPECS; op schemas and pickles store it
    gate_count: int  # G, the rows of W_ih for each hidden unit
    is_recurrent: bool  # it has a hidden state h, W_hh and b_hh
    has_cell_state: bool  # it has a second state c. Otherwise the pointwise update reads h itself.
    has_separate_hidden_gates: bool  # W_hh·h + b_hh is not just added to the input's gates

    @property
    def state_count(self) -> int:
        return self.is_recurrent + self.has_cell_state


CELLS = {
    "feedforward": CellSpec(
        cell_type=0, gate_count=1, is_recurrent=False, has_cell_state=False, has_separate_hidden_gates=False
    ),
    "lstm": CellSpec(  # gates in torch's order: input, forget, candidate, output
        cell_type=1, gate_count=4, is_recurrent=True, has_cell_state=True, has_separate_hidden_gates=False
    ),
    "gru": CellSpec(  # reset, update, candidate
        cell_type=2, gate_count=3, is_recurrent=True, has_cell_state=False, has_separate_hidden_gates=True
    ),
}
CELL_SPECS = tuple(CELLS.values())
