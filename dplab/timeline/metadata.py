"""What a Timeline knows besides its spans."""

import math
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from dplab.config.settings import Settings
from dplab.costs.link import Link
from dplab.timeline.lookups import Lookups
from dplab.timeline.memory import Memory, MemoryOverTime
from dplab.units import ITEM_BYTES, plural


class Parameter(msgspec.Struct, frozen=True, array_like=True):
    """A weight. `aliases` are the other names of a tied weight."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    aliases: tuple[str, ...] = ()
    sparse: bool = False
    block: int = -1  # the one that FSDP gathers it with; -1 is the root
    table: Literal["", "tied", "untied"] = ""  # if it is an embedding that can be split

    def padded_bytes(self, shards: int, dtype: str | None = None) -> int:
        """FSDP cuts along the first dimension, padded to a multiple of the ranks. `dtype` is one to cast it to."""
        rows = max(self.shape[0], 1) if self.shape else 1
        nbytes = math.prod(self.shape) * ITEM_BYTES[dtype] if dtype and "float" in self.dtype else self.nbytes
        return nbytes // rows * -(-rows // shards) * shards

    def sent_bytes(self, settings: Settings, ranks: int) -> int:
        """The size of its gradient in a collective."""
        dtype = settings.gradient_dtype or settings.reduce_dtype or settings.param_dtype
        shards = settings.shards(ranks) if settings.spec.sharder == "fsdp" else 1
        return self.padded_bytes(shards, dtype) if dtype or shards > 1 else self.nbytes

    @property
    def title(self) -> str:
        return f"{self.name} (tied to {', '.join(self.aliases)})" if self.aliases else self.name


class Hardware(msgspec.Struct, frozen=True):
    world_size: int
    device: str
    backend: str
    device_name: str = "CPU"
    torch_version: str = ""
    shared_gpu: bool = False
    device_bytes: int = 0  # the memory that a rank can have; 0 if unknown
    hosts: tuple[str, ...] = ()  # for each rank that the tables hold, if known

    def describe(self) -> str:
        sharing = "sharing" if self.shared_gpu else "on"
        return f"{plural(self.world_size, 'rank')} {sharing} {self.device_name}" + (
            self.backend and f", {self.backend}"
        )


class Observed(msgspec.Struct, frozen=True, kw_only=True):
    """What was seen of a job that dplab did not set up. The defaults stand for unknown."""

    framework: str = ""  # Trainer, Lightning, Accelerate or DeepSpeed
    # DDP, FSDP1, FSDP2, HSDP, DeepSpeed, "DeepSpeed ZeRO-2", or "no wrapper"; several are joined by " + ".
    wrapper: str = ""
    models: int = 0  # that have a wrapper
    optimizers: tuple[str, ...] = ()  # their classes
    fused: bool = False  # one of them is
    comm_hook: str = ""
    compiled: bool = False
    loader_workers: int | None = None
    persistent_workers: bool = False
    unsynchronised: tuple[str, ...] = ()  # parameters that are trained, and that DDP does not know
    events: tuple[str, ...] = ()  # the kinds that would have been seen
    error: str = ""  # that ended the job
    before_ms: float = 0.0  # from the start of the process until the recording's, under `dplab record`


class ModelMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """The model, and the buckets that its gradients fill."""

    workload: str
    # In the order of definition; `buckets` holds indices into it, in launch order.
    parameters: tuple[Parameter, ...] = ()
    frozen_bytes: int = 0
    frozen: tuple[Parameter, ...] = ()  # format 1 has only their bytes
    buckets: tuple[tuple[int, ...], ...] = ()
    # For each parameter, the share of backward that has passed when its gradient is ready.
    gradient_shares: tuple[float, ...] = ()
    knows_each_gradient: bool = True  # a trace may give only the buckets' sizes
    has_unused_parameters: bool = False
    lookups: tuple[Lookups, ...] = ()  # of each table, if they were seen
    # Under split_embeddings the last bucket holds rows of the tables, a tied one's second part. Its typical size:
    row_bytes: int | None = None
    memory: tuple[Memory, ...] = ()  # by rank
    moments: int = 2  # tensors that the optimizer keeps for each weight

    @property
    def trained_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters)

    def gradient_times(self, bucket_ready_ms: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each gradient's ms since backward began. Sampled steps give their places, and every step its buckets'."""
        shares = np.array(self.gradient_shares)
        full = np.maximum.accumulate([max(map(self.gradient_shares.__getitem__, bucket)) for bucket in self.buckets])
        full[-1] = full[-1] if self.row_bytes is None else 1.0
        distinct = np.append(np.diff(full) > 0, True)
        return np.interp(shares, np.append(0.0, full[distinct]), np.append(0.0, bucket_ready_ms[distinct]))


class RunMetadata(ModelMetadata, frozen=True, kw_only=True):
    """Adds how the model was run and measured. The fields' names are the run file's format."""

    hardware: Hardware
    settings: Settings
    origin: str = "measured"
    observed: Observed = Observed()
    has_loss: bool = False  # the steps hold the loss, so a NaN there is the loss's own
    kernel_overlap: dict[int, float] = {}  # of a trace, by rank, as HolisticTraceAnalysis defines it
    calibration: Link | None = None  # the real link, if the lab had been calibrated
    hidden_waits: tuple[str, ...] = ()  # phases, besides backward, whose length means nothing in an untraced step
    untraced_step_ms: tuple[float, ...] = ()  # of the same batches once more, with the tracer off
    clock_error_ms: float = 0.0
    # Of a prediction: its memory, the time that its FLOPs would take at the nominal rate, and its step's likely error.
    memory_over_time: MemoryOverTime | None = None
    ms_at_peak: float = 0.0
    uncertainty: float | None = None
    notes: tuple[str, ...] = ()  # about the model and the machine, so a prediction inherits them
    caveats: tuple[str, ...] = ()  # about how these very steps were measured
    assumptions: tuple[str, ...] = ()  # of this very prediction

    @property
    def all_notes(self) -> tuple[str, ...]:
        return *self.notes, *self.caveats, *self.assumptions

    @property
    def is_recording(self) -> bool:
        return self.origin == "measured" and bool(self.observed.events)

    @property
    def how_timed(self) -> str:
        link = self.origin != "predicted" and self.settings.link
        return f"{self.origin} on an emulated link ({link})" if link else self.origin

    @property
    def source(self) -> str:
        """Where the numbers come from. Every chart and table shows it."""
        link, hardware = self.settings.link, self.hardware.describe()
        if self.origin == "predicted":
            return f"predicted: {hardware}" + (f", over {link}" if link and self.hardware.world_size > 1 else "")
        return f"{self.how_timed}: {hardware}"

    def ready_order(self) -> list[int]:
        """The parameters in the order in which their gradients arrive."""
        order = list(dict.fromkeys(index for bucket in self.buckets[::-1] for index in bucket[::-1]))[::-1]
        exact = self.settings.rebuilds_buckets and len({parameter.dtype for parameter in self.parameters}) == 1
        shares = self.shares_if_unsplit()
        return order if exact or not shares else sorted(order, key=shares.__getitem__)

    @property
    def split_tables(self) -> tuple[int, ...]:
        return self.buckets[-1] if self.row_bytes is not None and self.buckets else ()

    def shares_if_unsplit(self) -> list[float]:
        tables = set(self.split_tables)
        return [1.0 if index in tables else share for index, share in enumerate(self.gradient_shares)]

    def sent_bytes(self, parameter: Parameter) -> int:
        return parameter.sent_bytes(self.settings, self.hardware.world_size)

    def members(self, first: int, last: int) -> list[Parameter]:
        """What those buckets carry. Split tables' rows are one tensor."""
        whole = len(self.buckets) - bool(self.split_tables)
        found = [self.parameters[index] for bucket in self.buckets[first : min(last + 1, whole)] for index in bucket]
        if self.split_tables and last >= whole:
            tables, nbytes = [self.parameters[index] for index in self.split_tables], self.row_bytes or 0
            shape = (nbytes * math.prod(tables[0].shape) // tables[0].nbytes,)
            found.append(Parameter(f"rows of {', '.join(own.name for own in tables)}", shape, tables[0].dtype, nbytes))
        return found

    def bucket_bytes(self) -> list[int]:
        sizes = [sum(self.sent_bytes(self.parameters[index]) for index in bucket) for bucket in self.buckets]
        return [*sizes[:-1], self.row_bytes or 0] if self.split_tables else sizes
