"""Round-robin scheduling of interpreted programs that wait for each other."""

import threading
from collections import deque
from collections.abc import Callable, Sequence


class RoundRobinScheduler:
    """Runs one program at a time. Each runs until its next volatile load, which maximizes the skew."""

    def __init__(self) -> None:
        self._queue: deque[threading.Semaphore] = deque()

    @property
    def is_running(self) -> bool:
        return bool(self._queue)

    def yield_turn(self) -> None:
        """Called by the running program. Returns once every other program has had a turn."""
        semaphore = self._queue[0]
        self._queue.rotate(-1)
        self._queue[0].release()
        semaphore.acquire()

    def run_programs(self, programs: Sequence[Callable[[], None]]) -> None:
        """Run all programs to completion, then raise the first exception, if any."""
        errors: list[Exception] = []

        def run_program(semaphore: threading.Semaphore, program: Callable[[], None]) -> None:
            semaphore.acquire()
            try:
                program()
            except Exception as error:
                errors.append(error)
            self._queue.popleft()
            if self._queue:
                self._queue[0].release()

        self._queue.extend(threading.Semaphore(0) for _ in programs)
        threads = [
            threading.Thread(target=run_program, args=pair, daemon=True)
            for pair in zip(self._queue, programs)
        ]
        for thread in threads:
            thread.start()
        self._queue[0].release()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
