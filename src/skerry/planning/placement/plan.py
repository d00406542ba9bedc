"""What the planner is given and what it decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from skerry.executor import STEP_OUTPUTS
from skerry.ops import Feedforward


@dataclass(frozen=True)
class Device:
    name: str  # as torch spells it
    backend: Literal["cpu", "torch", "triton"]
    memory: int | None = None  # the bytes that a model may take, where they are known

    @property
    def is_host(self) -> bool:
        return self.name == "cpu"


@dataclass(frozen=True)
class Footprint:
    """What the process takes of RAM beside the stored weights and the cache. The defaults are a rough guess."""

    working_bytes: int = 300 << 20
    working_bytes_per_token: int = 0  # of the cache
    least_pool_bytes: int = 0
    expert_growth: float = 1.0  # from stored to packed
    step_outputs: int = STEP_OUTPUTS  # the rows of logits that `working_bytes` allows for


@dataclass(frozen=True)
class Hardware:
    host: Device
    accelerators: tuple[Device, ...] = ()  # for whatever no rule places
    named: Mapping[str, Device] = field(default_factory=dict)  # what each name in the rules stands for
    footprint: Footprint = Footprint()


@dataclass(frozen=True)
class Stage:
    """A run of the model's positions: 0 is the embedding, block i is at i + 1, and the head comes last."""

    device: Device
    positions: range


@dataclass(frozen=True)
class Split:
    """Routed experts, or an MLP, that are not all on their block's device."""

    kept: tuple[int, ...]  # the experts that are
    device: Device  # of the others
    prompt_device: Device | None = None  # to which the others are streamed, in a step of more tokens than `threshold`
    threshold: int = 0
    staged: bool = False  # whether RAM holds a copy that is ready for streaming; if not, the file is read each time

    @property
    def devices(self) -> tuple[Device, ...]:
        return (self.device, self.prompt_device) if self.prompt_device else (self.device,)


@dataclass(frozen=True)
class Choice:
    """One line of the plan, as people read it."""

    part: str
    layers: str  # such as "0-3,7"; empty for the embedding and the head
    device: str
    prompt_device: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class Share:
    """What one device holds."""

    device: Device
    weight_bytes: int  # in memory, so with `pool_bytes` in place of the experts if there is a pool
    expert_bytes: int  # of the routed experts that it computes
    working_bytes: int  # for activations and streaming
    cache_bytes_per_token: int
    state_bytes_per_sequence: int
    pool_bytes: int | None = None  # if set, experts are read from the file into a pool of at least this size
    working_bytes_per_token: int = 0

    @property
    def bytes_per_token(self) -> int:
        return self.cache_bytes_per_token + self.working_bytes_per_token

    def bytes_for(self, tokens: int, sequences: int = 1) -> int:
        held = tokens * self.bytes_per_token + sequences * self.state_bytes_per_sequence
        return self.weight_bytes + self.working_bytes + held


@dataclass(frozen=True)
class Placement:
    stages: tuple[Stage, ...]
    splits: Mapping[Feedforward, Split]
    shares: tuple[Share, ...]  # the host's is the last
    choices: tuple[Choice, ...]
    step_tokens: int
    context: int  # the one asked for, or else as much of the model's own as fits, which may be 0
    refusal: str | None  # why it does not fit, and what would
    step_outputs: int = STEP_OUTPUTS

    @property
    def positions(self) -> range:
        return range(self.stages[0].positions.start, self.stages[-1].positions.stop)

    def home(self, position: int) -> Device:
        return next(stage.device for stage in self.stages if position in stage.positions)

    @property
    def devices(self) -> list[Device]:
        """Those that compute anything. The one that holds most of the model's blocks comes first."""
        held = [stage.device for stage in self.stages for _ in stage.positions]
        others = [device for split in self.splits.values() for device in split.devices]
        return sorted(dict.fromkeys(held + others), key=lambda device: (device.is_host, -held.count(device)))

    @property
    def name(self) -> str:
        """Such as "cuda:0 + cpu"."""
        return " + ".join(device.name for device in self.devices)

    @property
    def pool_bytes(self) -> int | None:
        return next((share.pool_bytes for share in self.shares if share.device.is_host), None)
