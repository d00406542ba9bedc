"""How a team of threads works through a list of stages without returning to Python.

The leader announces a stage, which is a kernel and a count of independent items. Each thread owns a contiguous share
of the items, so that its reads stream, and then takes what is left of the others' shares. A stage ends when its items
are done, not when every thread has arrived, so a thread that is asleep or descheduled holds nobody up.

Items are counted through all the stages that a team ever runs, in 64 bits, so no counter is reset or runs out.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from skerry.backends.cpu.vector import (
    LINE_BYTES,
    Kernel,
    Pointer,
    Record,
    Type,
    Value,
    address,
    clip,
    i32,
    i64,
    integer,
    maximum,
    minimum,
    u8,
    where,
)

WORKSPACE_BYTES = 16 << 20  # for what is too large for a stack; only what is touched costs memory
LINE_WORDS = 16  # two cache lines, since neighbours are fetched in pairs
_TIME_UTC = 1
_BYTES_PER_SPIN = 512  # about what memory delivers to one core in that time
_MOST_BYTES_AHEAD = 256 << 10  # fits the second-level cache
_MOST_TAKEN = 32  # items at once. Taking waits for every earlier store, and meanwhile no reads are started.
_SPINS_BEFORE_YIELD = 128
_YIELDS_BEFORE_SLEEP = 2000  # a few milliseconds: long enough to bridge two steps


class Workspace:
    """A thread's own memory, which a stage's kernel gets after its record and its item. Nothing in it lasts."""

    def __init__(self, k: Kernel) -> None:
        self._start, self._used = k.pointer(), 0

    def take(self, element: Type, count: int) -> Pointer:
        space = (self._start + self._used).cast(element)
        self._used += -(-element.size * count // 64) * 64
        assert self._used <= WORKSPACE_BYTES, "the executor's size limits should have refused this"
        return space


class Tally(Record):
    """A stage's running totals, for profiles."""

    serial_nanoseconds = integer()  # with one item
    shared_nanoseconds = integer()
    barriers = integer()


class Stage(Record):
    kernel = integer()
    arguments = integer()
    count = address(i64)  # read when the stage starts, so that the step or an earlier stage can set it
    items_per_count = integer()
    tally = address()  # null unless it is being timed
    locate = integer()  # for a product, a kernel that gives where an item's weights start, and writes how long they are
    ahead = address()  # the next product, if its weights are known by the time that this stage starts; or null


class Board(Record):
    """What the threads share. Only the leader writes these slots."""

    target = integer()  # what `done` will be when the stage is over; writing it announces the stage
    base = integer()  # what `done` was when the stage began
    kernel = integer()
    arguments = integer()
    ahead = address()
    leading = integer()
    dismissed = integer()
    threads = integer()
    yield_function = integer()
    clock_function = integer()
    done = address(i64)
    workspaces = address()  # WORKSPACE_BYTES for each thread
    cursors = address(i64)  # a line for each thread: a stage's `base` plus the items taken from its share


class _Lookahead:
    """The start of a thread's share of the next product, which it fetches while it has to wait anyway."""

    def __init__(self, k: Kernel) -> None:
        self._k, self._next, self._stop = k, k.variable(i64), k.variable(i64)

    def aim(self, board: Board, thread: Value) -> None:
        """Only while the thread holds an item, since the records may be freed once the list is done."""
        k, stage, size = self._k, Stage(board.ahead), self._k.scratch(i64, 1)
        with k.when(stage.pointer.address.differs(0)):
            first, stop = _share(stage.count[0] * stage.items_per_count, thread, board.threads)
            with k.when(first < stop):
                self._next.value = k.call(stage.locate, stage.arguments, first, size)
                self._stop.value = self._next.value + minimum(size[0] * (stop - first), _MOST_BYTES_AHEAD)

    def fetch_some(self) -> None:
        with self._k.when(self._next.value < self._stop.value):
            for line in range(0, _BYTES_PER_SPIN, LINE_BYTES):
                Pointer.at(self._next.value + line, u8).prefetch(2)
            self._next.value += _BYTES_PER_SPIN


def lead(k: Kernel) -> None:
    """A stage of one item can halt the list by giving other than 0. Then this gives how many stages have run."""
    board, stages, count = Board(k.pointer()), Stage(k.pointer()), k.integer()
    board.slot("leading").release(k.constant(i64, 1))
    lookahead = _Lookahead(k)
    with k.loop(count) as index:
        stage = stages[index]
        items = stage.count[0] * stage.items_per_count
        alone = (items <= 1) | board.threads.equals(1)
        with _timed(k, board, stage, items):
            with k.when(alone), k.loop(items) as item:
                halts = k.call(stage.kernel, stage.arguments, item, board.workspaces).differs(0)
                with k.when(halts & items.equals(1)):
                    board.slot("leading").release(k.constant(i64, 0))
                    k.give(index + 1)
            with k.when(~alone):
                base = board.target
                target = base + items
                board.write(kernel=stage.kernel, arguments=stage.arguments, ahead=stage.ahead.address)
                board.slot("base").release(base)
                board.slot("target").release(target)
                _work(k, board, k.constant(i64, 0), target, lookahead)
                with _waiting(k, board, lookahead):
                    k.leave_if(board.done.acquire().equals(target))
    board.slot("leading").release(k.constant(i64, 0))


@contextmanager
def _timed(k: Kernel, board: Board, stage: Stage, items: Value) -> Iterator[None]:
    tally, moment, started = Tally(stage.tally), k.scratch(i64, 2), k.variable(i64)

    def now() -> Value:
        k.call(board.clock_function, moment, _TIME_UTC)
        return moment[0] * 10**9 + (moment + 1).cast(i32)[0].to(i64)  # a C long, which has 32 bits on Windows

    timed = tally.pointer.address.differs(0) & (items > 0)
    with k.when(timed):
        started.value = now()
    yield
    with k.when(timed):
        elapsed, shared = now() - started.value, items > 1
        tally.write(
            serial_nanoseconds=tally.serial_nanoseconds + where(shared, 0, elapsed),
            shared_nanoseconds=tally.shared_nanoseconds + where(shared, elapsed, 0),
            barriers=tally.barriers + where(shared, k.constant(i64, 1), 0),
        )


def follow(k: Kernel) -> None:
    """Returns once there has been nothing to do for a while, so that the thread can sleep, or when dismissed."""
    board, thread = Board(k.pointer()), k.integer()
    seen, lookahead = k.variable(i64), _Lookahead(k)
    with k.repeat():
        with _waiting(k, board, lookahead) as spins:
            k.leave_if(board.slot("target").acquire().differs(seen.value))
            idle = (spins > _SPINS_BEFORE_YIELD * _YIELDS_BEFORE_SLEEP) & board.slot("leading").acquire().equals(0)
            with k.when(idle | board.slot("dismissed").acquire().differs(0)):
                k.give()
        seen.value = board.slot("target").acquire()
        _work(k, board, thread, seen.value, lookahead)


@contextmanager
def _waiting(k: Kernel, board: Board, lookahead: _Lookahead) -> Iterator[Value]:
    with k.loop(1, 1 << 62) as spins:
        yield spins
        lookahead.fetch_some()
        k.isa.relax(k)
        with k.when((spins % _SPINS_BEFORE_YIELD).equals(0)):
            k.call(board.yield_function)


def _work(k: Kernel, board: Board, thread: Value, target: Value, lookahead: _Lookahead) -> None:
    """A thread that comes late may read a later stage's `base`, which leaves it no items."""
    threads, base = board.threads, board.slot("base").acquire()
    with k.loop(thread, thread + threads) as turn:
        owner = where(turn < threads, turn, turn - threads)
        finished = _take_share(k, board, thread, owner, base, _share(target - base, owner, threads))
        with k.when(finished > 0):
            with k.when(owner.equals(thread)):
                lookahead.aim(board, thread)
            board.done.fetch_add(finished)
        k.leave_if(board.done.acquire() >= target)


def _share(items: Value, thread: Value, threads: Value) -> tuple[Value, Value]:
    return items * thread // threads, items * (thread + 1) // threads


def _take_share(k: Kernel, board: Board, thread: Value, owner: Value, base: Value, share: tuple[Value, Value]) -> Value:
    """An older stage's cursor counts as untouched, and a newer one's as used up, so nobody has to reset them."""
    cursor, (first, stop), finished = board.cursors + owner * LINE_WORDS, share, k.variable(i64)
    with k.repeat():
        found = cursor.acquire()
        current = maximum(found, base)
        item = first + (current - base)
        k.leave_if(item >= stop)
        taken = clip((stop - item) >> 2, 1, _MOST_TAKEN)
        with k.when(cursor.compare_and_swap(found, current + taken).equals(found)):
            # The stage cannot end, nor the board change, until these items are done.
            kernel, arguments, workspace = board.kernel, board.arguments, board.workspaces + thread * WORKSPACE_BYTES
            with k.loop(item, item + taken) as each:
                k.call(kernel, arguments, each, workspace)
            finished.value += taken
    return finished.value
