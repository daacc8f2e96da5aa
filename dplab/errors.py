"""What a failed rank raises in the controller."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dplab.timeline.timeline import Timeline

BAD_CONNECTION = (
    "On GPUs, peer-to-peer over PCIe is the usual cause: start with NCCL_P2P_DISABLE=1 in the environment, or turn off "
    "the IOMMU and ACS. In a container, also give /dev/shm a few GB (--shm-size)."
)


class WorkerError(RuntimeError):
    """A rank raised, died or hung. `timeline` holds the steps that every rank had finished, if any."""

    def __init__(self, message: str, rank: int = 0) -> None:
        super().__init__(message)
        self.rank = rank
        self.timeline: Timeline | None = None


class Hang(WorkerError):
    """The ranks made no progress. Without a culprit, all are stuck in the same place."""

    def __init__(self, message: str, rank: int = 0, verdict: str = "", has_culprit: bool = False) -> None:
        super().__init__(message, rank)
        self.verdict, self.has_culprit = verdict, has_culprit


class WorkloadError(WorkerError, ValueError):
    """A wrong argument that only a rank could discover, such as a loss that is no scalar."""


class Refusal(ValueError):
    """Raised on a rank to reach the user as a WorkloadError, with its message and no traceback."""


class Abandoned(Exception):
    """The ranks were asked to stop and did not in time."""
