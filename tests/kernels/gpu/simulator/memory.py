"""Global and shared memory that record which warps accessed each element since the last barrier."""

import numpy as np

MAX_WARP_COUNT = 32  # each has a bit in an element's masks


class SimulatorError(Exception):
    """An invalid access or a data race."""


class Memory:
    def __init__(self, name, base_address, elements):
        self.name, self.base_address, self.elements = name, base_address, elements
        self.load_masks, self.store_masks = np.zeros((2, len(elements)), np.uint32)
        self.accesses = []

    def contains_address(self, address):
        return 0 <= address - self.base_address < self.elements.nbytes

    def synchronize_threads(self):
        for masks, index in self.accesses:
            masks[index] = 0
        self.accesses.clear()

    def load(self, addresses, size, threads):
        """Returns ``size`` bytes for each of the ``threads``."""
        index, warp_bits = self._get_element_indices(addresses, size, threads)
        store_masks = self.store_masks[index]
        if store_masks.any() and ((store_masks != 0) & (store_masks & warp_bits == 0)).any():
            raise SimulatorError(
                f"race: loads from {self.name} what another warp stored, with no barrier between"
            )
        self._record_access(self.load_masks, index, warp_bits)
        return self.elements[index]

    def store(self, addresses, values, threads):
        """Storing an unchanged value is not a race: warps that hold copies of a tile may all store it."""
        # One lane per warp writes each element, since the lanes' copies of a sum can differ in the last bit.
        writers = np.unique(addresses * MAX_WARP_COUNT + threads // 32, return_index=True)[1]
        addresses, values, threads = (
            addresses[writers],
            values[writers].view(self.elements.dtype),
            threads[writers],
        )
        index, warp_bits = self._get_element_indices(addresses, values[0].nbytes, threads)
        is_shared = (self.load_masks[index] | self.store_masks[index]) & ~warp_bits != 0
        changed = self.elements[index] != values
        self.elements[index] = values
        if (is_shared & changed).any() or (self.elements[index] != values).any():
            raise SimulatorError(
                f"race: stores to {self.name} what another warp uses, with no barrier between"
            )
        self._record_access(self.store_masks, index, warp_bits)

    def get_atomic_indices(self, addresses, threads):
        """For relaxed and atomic accesses of one element each, which cannot race."""
        return self._get_element_indices(addresses, self.elements.itemsize, threads)[0][:, 0]

    def _get_element_indices(self, addresses, size, threads):
        """Returns each thread's element indices, and its warp's bit."""
        offsets = addresses - self.base_address
        if offsets.min() < 0 or offsets.max() + size > self.elements.nbytes:
            raise SimulatorError(f"out of bounds in {self.name}")
        if (addresses & size - 1).any():
            raise SimulatorError(f"misaligned access of {size} bytes in {self.name}")
        index = offsets[:, None] // self.elements.itemsize + np.arange(size // self.elements.itemsize)
        return index, (1 << threads[:, None] // 32).astype(np.uint32)

    def _record_access(self, masks, index, warp_bits):
        np.bitwise_or.at(masks, index, warp_bits)
        self.accesses.append((masks, index))
