"""The sanitizer's rules, on shadow memory that records the last accesses to each element.

Time is counted in epochs. A new one starts with each program and at each barrier, so two accesses
of one epoch are unordered on a GPU, and so are any two accesses of different programs.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fused_ntm.testing import _poison
from fused_ntm.testing.triton_tools import _triton
from fused_ntm.testing.triton_tools._triton import Access, Site
from fused_ntm.testing.triton_tools.sanitizer import Finding

MAX_WARP_SIZE = 64  # AMD's wavefront
MULTIPLE_LANES = MULTIPLE_PROGRAMS = -1


class AccessRecord:
    """The last load, store or atomic of each element of a storage. Untouched pages stay unmapped."""

    def __init__(self, size: int) -> None:
        self.program = np.zeros(size, np.int32)  # from 1; covers all accesses, not just the last
        self.epoch = np.zeros(size, np.int32)  # 0 if never accessed
        self.lane = np.zeros(size, np.int32)
        self.site = np.zeros(size, np.int32)


class TensorArgument:
    shadow: "ShadowMemory"

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.shape, self.strides = name, list(tensor.shape), list(tensor.stride())
        self.base_address, self.element_size = tensor.data_ptr(), tensor.element_size()
        self.is_float = tensor.is_floating_point()
        self.axes = [(stride, size) for size, stride in zip(self.shape, self.strides) if stride and size != 1]
        self.span = 1 + sum(stride * (size - 1) for stride, size in self.axes) if tensor.numel() else 0
        has_gaps = self.span and self.span != math.prod(size for _, size in self.axes)
        self.valid_offsets = self.list_offsets() if has_gaps else None

    def list_offsets(self) -> np.ndarray:
        offsets = np.zeros(1, np.int64)
        for stride, size in self.axes:
            offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
        return np.unique(offsets)

    def contains_offsets(self, offsets: np.ndarray) -> np.ndarray:
        if self.valid_offsets is None:
            return (offsets >= 0) & (offsets < self.span)
        return self.valid_offsets.take(np.searchsorted(self.valid_offsets, offsets), mode="clip") == offsets


class ShadowMemory:
    """A storage during one launch. All arguments that are views of it share this."""

    def __init__(self, tensor: Tensor, host_copy: Tensor, views: list[TensorArgument]) -> None:
        storage = host_copy.untyped_storage()
        self.base_address, self.element_size = storage.data_ptr(), min(view.element_size for view in views)
        size = storage.nbytes() // self.element_size
        self.addresses = None
        if storage.nbytes() > _poison.MAX_POISONED_BYTES:  # shadow only the views' elements
            self.addresses = np.unique(
                np.concatenate([x.base_address + x.list_offsets() * x.element_size for x in views])
            )
            size = len(self.addresses)
        self.loads, self.stores, self.atomics = AccessRecord(size), AccessRecord(size), AccessRecord(size)
        self.values = np.zeros(size, np.uint64)
        # Only this outlives the launch: a NaN that a kernel stored is not uninitialized memory.
        self.written = None
        if _poison.was_poisoned(tensor):
            self.written = vars(tensor.untyped_storage()).setdefault(
                "written", np.zeros(storage.nbytes(), bool)
            )

    def get_indices(self, addresses: np.ndarray) -> np.ndarray:
        if self.addresses is None:
            return (addresses - self.base_address) // self.element_size
        return np.searchsorted(self.addresses, addresses, side="right") - 1


class TensorAccess(NamedTuple):
    """The part of an access that falls inside one argument."""

    argument: TensorArgument
    positions: np.ndarray  # in the tile
    lanes: np.ndarray  # equal only for the same position in tiles of the same size
    offsets: np.ndarray  # in the argument
    indices: np.ndarray  # in the shadow

    def format_first_offset(self, mask: np.ndarray) -> str:
        return f"offset {self.offsets[mask][0]}"


class AccessChecker:
    """An observer of the interpreter that collects findings."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.findings: dict[tuple[object, ...], Finding] = {}
        self.launches: dict[str, int] = {}
        self.sites: dict[Site, int] = {}
        self.epoch_count = 0

    def handle_launch(self, kernel: str, num_warps: int, tensors: list[tuple[str, Tensor, Tensor]]) -> None:
        self.kernel, self.thread_count = kernel, num_warps * MAX_WARP_SIZE
        self.epochs: dict[tuple[int, ...], int] = {}  # the current one of each program
        self.program_numbers: dict[tuple[int, ...], int] = {}
        self.launches[kernel] = self.launches.get(kernel, 0) + 1
        self.arguments = [TensorArgument(name, host_copy) for name, _, host_copy in tensors]
        storages = [host_copy.untyped_storage().data_ptr() for _, _, host_copy in tensors]
        for storage in set(storages):
            views = [
                argument
                for argument, view_storage in zip(self.arguments, storages)
                if view_storage == storage
            ]
            shadow = ShadowMemory(*tensors[storages.index(storage)][1:], views)
            for view in views:
                view.shadow = shadow

    def handle_program_switch(self, index: tuple[int, ...]) -> None:
        self.program_id = index
        self.program_number = self.program_numbers.setdefault(index, len(self.program_numbers) + 1)
        if index not in self.epochs:
            self.handle_barrier()
        self.epoch = self.epochs[index]

    def handle_barrier(self) -> None:
        self.epoch_count += 1
        self.epoch = self.epochs[self.program_id] = self.epoch_count

    def handle_load(
        self, access: Access, read: Callable[[], np.ndarray], has_other: bool, is_volatile: bool
    ) -> None:
        is_masked = ~access.active
        segments = list(self.split_by_argument(access, "loads"))
        values = read()
        for segment in segments:
            shadow = segment.argument.shadow
            self.check_races(segment, "loads", stored=shadow.stores)
            if not is_volatile:  # a volatile load may poll what another program updates atomically
                self.check_races(segment, "loads", updated=shadow.atomics)
            is_unordered = shadow.stores.epoch[segment.indices] == self.epoch
            self.report_conflict(
                "load-after-store", segment, is_unordered, shadow.stores, "loads", "this program stored"
            )
            self.check_initialized(segment, values, "loads")
            self.record_access(shadow.atomics if is_volatile else shadow.loads, segment)
        if not has_other and any(segment.argument.is_float for segment in segments):
            _poison.poison_values(values, is_masked)

    def check_initialized(self, segment: TensorAccess, values: np.ndarray, verb: str) -> None:
        shadow = segment.argument.shadow
        if shadow.written is not None:
            is_unwritten = _poison.is_poison(values[segment.positions], segment.argument.is_float)
            is_unwritten &= ~shadow.written[segment.indices * shadow.element_size]
            if is_unwritten.any():
                self.add_finding(
                    "uninitialised",
                    segment.argument,
                    f"{verb} {segment.format_first_offset(is_unwritten)}, never written",
                )
                values[segment.positions[is_unwritten]] = 0  # avoids follow-up findings

    def check_defined(self, segment: TensorAccess, values: np.ndarray, verb: str) -> None:
        """Check the ``values`` that are stored, and mark their elements as written."""
        shadow = segment.argument.shadow
        if (
            segment.argument.is_float
            and (undefined := _poison.is_poison(values[segment.positions], True)).any()
        ):
            cause = "computed from the masked lanes of a load without `other`, or from unwritten memory"
            self.add_finding(
                "undefined", segment.argument, f"{verb} {segment.format_first_offset(undefined)}, {cause}"
            )
        if shadow.written is not None:
            shadow.written[segment.indices * shadow.element_size] = True

    def handle_store(self, access: Access, values: np.ndarray) -> None:
        for segment in self.split_by_argument(access, "stores"):
            shadow, indices = segment.argument.shadow, segment.indices
            loads, stores = shadow.loads, shadow.stores
            self.check_races(segment, "stores", stored=stores, loaded=loads, updated=shadow.atomics)

            # A lane may update the element that it loaded. But a small tile is replicated: several threads
            # load each element, only one stores it, and the others may then read the new value.
            is_replicated = self.strict and len(values) < self.thread_count
            is_other_thread = (loads.lane[indices] != segment.lanes) | is_replicated
            is_unordered = (loads.epoch[indices] == self.epoch) & is_other_thread
            self.report_conflict(
                "store-after-load", segment, is_unordered, loads, "stores", "another thread may still load"
            )

            bits = _poison.view_as_bits(values)[segment.positions]
            is_unordered = (stores.epoch[indices] == self.epoch) & (stores.lane[indices] != segment.lanes)
            is_unordered &= shadow.values[indices] != bits
            self.record_values(segment, bits, is_unordered)
            self.check_defined(segment, values, "stores")

    def record_values(self, segment: TensorAccess, bits: np.ndarray, is_unordered: np.ndarray) -> None:
        shadow = segment.argument.shadow
        self.report_conflict(
            "store-after-store", segment, is_unordered, shadow.stores, "stores", "another thread stored"
        )
        self.record_access(shadow.stores, segment)
        shadow.values[segment.indices] = bits
        if (is_overwritten := shadow.values[segment.indices] != bits).any():
            detail = (
                f"stores different values to {segment.format_first_offset(is_overwritten)} from two lanes"
            )
            self.add_finding("store-after-store", segment.argument, detail)

    def handle_atomic(
        self, access: Access, operands: np.ndarray, update: Callable[[], np.ndarray], reads_old_value: bool
    ) -> None:
        segments = list(self.split_by_argument(access, "updates"))
        old_values = update()
        for segment in segments:
            shadow = segment.argument.shadow
            self.check_races(segment, "updates", stored=shadow.stores, loaded=shadow.loads)
            if reads_old_value:
                self.check_initialized(segment, old_values, "updates")
            self.check_defined(segment, operands, "updates")
            self.record_access(shadow.atomics, segment)

    def handle_gather(self, indices: np.ndarray, size: int) -> None:
        if (is_outside := (indices < 0) | (indices >= size)).any():
            self.add_finding(
                "out-of-bounds", None, f"gathers index {indices[is_outside][0]} from an axis of {size}"
            )

    def split_by_argument(self, access: Access, verb: str) -> Iterator[TensorAccess]:
        """Report and deactivate out-of-bounds lanes, and yield the others by argument."""
        active = np.flatnonzero(access.active)
        argument_indices = access.arguments[active]
        for argument_index in (
            argument_indices[:1]
            if (argument_indices == argument_indices[:1]).all()
            else np.unique(argument_indices)
        ):
            if not 0 <= argument_index < len(self.arguments):
                continue  # a pointer cast from an integer has no known bounds
            argument, positions = self.arguments[argument_index], active[argument_indices == argument_index]
            offsets = (access.addresses[positions] - argument.base_address) // argument.element_size
            is_in_bounds = argument.contains_offsets(offsets)
            if not is_in_bounds.all():
                view = f"shape {argument.shape} and strides {argument.strides}"
                self.add_finding(
                    "out-of-bounds", argument, f"{verb} offset {offsets[~is_in_bounds][0]}, outside {view}"
                )
                access.active[positions[~is_in_bounds]] = False
                positions, offsets = positions[is_in_bounds], offsets[is_in_bounds]
            indices = argument.shadow.get_indices(access.addresses[positions])
            yield TensorAccess(argument, positions, positions + len(access.active), offsets, indices)

    def record_access(self, record: AccessRecord, segment: TensorAccess) -> None:
        indices = segment.indices
        is_shared = (record.epoch[indices] == self.epoch) & (record.lane[indices] != segment.lanes)
        record.lane[indices] = segment.lanes
        is_shared |= record.lane[indices] != segment.lanes  # two lanes of this access
        record.lane[indices[is_shared]] = MULTIPLE_LANES
        record.program[indices] = np.where(
            self.is_other_program(record, indices), MULTIPLE_PROGRAMS, self.program_number
        )
        record.epoch[indices] = self.epoch
        record.site[indices] = self.sites.setdefault(_triton.get_current_site(), len(self.sites))

    def is_other_program(self, record: AccessRecord, indices: np.ndarray) -> np.ndarray:
        programs = record.program[indices]
        return (programs != 0) & (programs != self.program_number)

    def check_races(self, segment: TensorAccess, verb: str, **records: AccessRecord) -> None:
        for other_verb, record in records.items():
            self.report_conflict(
                "race",
                segment,
                self.is_other_program(record, segment.indices),
                record,
                verb,
                f"another program {other_verb}",
            )

    def report_conflict(
        self, rule: str, segment: TensorAccess, mask: np.ndarray, record: AccessRecord, verb: str, other: str
    ) -> None:
        if mask.any():
            site = list(self.sites)[record.site[segment.indices[mask][0]]]
            detail = f"{verb} {segment.format_first_offset(mask)}, which {other}"
            self.add_finding(
                rule, segment.argument, detail + ("" if rule == "race" else ": no barrier between"), site
            )

    def add_finding(self, rule: str, argument: TensorArgument | None, detail: str, other: Site = ()) -> None:
        site, name = _triton.get_current_site(), argument.name if argument else ""
        finding = Finding(rule, self.kernel, name, f"program {self.program_id} {detail}", site, other)
        self.findings.setdefault((rule, self.kernel, name, site), finding)
