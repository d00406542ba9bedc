"""What the recurrent kernels share: the step's chunks, and where each keeps its state."""

from skerry.backends.cpu.vector import Pointer, Record, Value, address, f32, i64, integer


class Run(Record):
    """All of one sequence's tokens in the step."""

    first = integer()  # row in the step
    count = integer()
    position = integer()  # of the first; at 0 the slot still holds another sequence's state
    state_slot = integer()
    firm = integer()  # the leading tokens, which change the state; the rest are a draft, and leave it alone


class Recurrent(Record):
    runs = address()
    run_count = address(i64)
    states = address()  # this operation's, in slot 0
    slot_bytes = integer()

    def part_and_run(self, item: Value) -> tuple[Value, Run]:
        """Parts vary slowest, so that each thread's share has some of the long runs and some of the short."""
        count = self.run_count[0]
        return item // count, Run(self.runs)[item % count]

    def state(self, run: Run) -> Pointer:
        return (self.states + run.state_slot * self.slot_bytes).cast(f32)
