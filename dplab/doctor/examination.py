"""The doctor's stages, as one rank goes through them. Each adds to a report, which is the same on all ranks."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import msgspec
import torch
import torch.distributed as dist

from dplab.costs.link import Link
from dplab.doctor import speeds, topology, verdicts
from dplab.doctor.instrument import SelfCheck
from dplab.doctor.report import Check, Report
from dplab.doctor.speeds import from_all
from dplab.runtime.controller.placement import cores
from dplab.runtime.worker.calibration import calibrate
from dplab.runtime.worker.rank_context import RankContext
from dplab.tracing.instruments import hardware_of_this_job

# With the checks that each gives.
STAGES = {
    "devices": ("matmul", "memory", "shared_memory"),
    "pairs": ("pairs",),
    "all_reduce": ("all_reduce", "transport"),
    "weights": ("weights",),
    "spans": ("spans",),
    "cost": ("tracing_cost",),
    "prediction": ("prediction",),
}


def unchecked(stage: str, reason: str) -> Iterator[Check]:
    return (Check(name, "not checked", reason) for name in STAGES[stage])


class Examination:
    def __init__(self, context: RankContext, expected: Link | None) -> None:
        self._context, self._expected, self._backend = context, expected, context.backend
        self._device = device = context.device
        uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        self._places = from_all(topology.own_place(uuid))
        self._devices = from_all((self._places[dist.get_rank()].host, uuid))
        self._hardware = msgspec.structs.replace(
            from_all(hardware_of_this_job(device, self._backend))[0],
            hosts=tuple(own.host for own in self._places),
            shared_gpu=device.type == "cuda" and len(set(self._devices)) < len(self._devices),
        )
        hosts = len(set(self._hardware.hosts))
        self.report = Report(self._hardware.describe() + f", {hosts} hosts" * (hosts > 1))

    def run(self, stage: str) -> Report:
        if self._hardware.world_size == 1 and stage in ("pairs", "all_reduce", "prediction"):
            self.report.checks += unchecked(stage, "One rank does not communicate.")
        elif stage in ("cost", "prediction") and not self.report.is_healthy:
            self.report.checks += unchecked(stage, "Times on a faulty machine say nothing about dplab.")
        else:
            self.report.checks += (getattr(self, f"_{stage}_stage", None) or getattr(self._self_check, stage))()
        return self.report

    def _devices_stage(self) -> list[Check]:
        own = dist.get_rank()
        turn, turns = self._devices[:own].count(self._devices[own]), max(Counter(self._devices).values())
        self._speeds = from_all(speeds.device_speeds(self._context, turn, turns))
        self.report.ranks = [
            {"rank": rank, "host": place.host, "tflops": found.tflops, "memory_gbs": found.memory_gbs}
            for rank, (place, found) in enumerate(zip(self._places, self._speeds, strict=True))
        ]
        return [
            verdicts.device_speed("matmul", [each.tflops for each in self._speeds], self._hardware),
            verdicts.device_speed("memory", [each.memory_gbs for each in self._speeds], self._hardware),
            verdicts.shared_memory(self._places, self._hardware),
        ]

    def _connection(self, pair: tuple[int, int]) -> topology.Connection:
        """The link that the user expects is the one between hosts, if there are several."""
        one, other = (self._places[rank] for rank in pair)
        found = topology.connection(one, other, self._backend)
        is_outermost = one.host != other.host or len(set(self._hardware.hosts)) == 1
        return found._replace(gbps=self._expected.gbps) if self._expected and is_outermost else found

    def _pairs_stage(self) -> list[Check]:
        gbps = speeds.pair_gbps(self._context, topology.turns(self._places))
        connections = self._connections = {pair: self._connection(pair) for pair in gbps}
        self.report.pairs = [
            {"ranks": pair, "over": own.name, "gbps": gbps[pair], "expected_gbps": own.gbps or None}
            for pair, own in sorted(connections.items())
        ]
        return [verdicts.pair_bandwidth(gbps, connections)]

    def _all_reduce_stage(self) -> list[Check]:
        link = self.report.link = calibrate(self._context).link(self._hardware)
        slowest = topology.slowest_for_all(self._places, self._connections.values())
        if self._backend == "gloo":  # whose ranks send on their host's cores, and sum on them
            crowding = max(from_all(self._hardware.hosts.count(self._places[dist.get_rank()].host) / cores()))
            slowest = slowest._replace(gbps=slowest.gbps / max(crowding, 1))
        used = set[str]().union(*from_all(topology.nccl_transports()))
        return [
            verdicts.all_reduce_bandwidth(link, slowest, self._expected),
            verdicts.transport(used, list(self._connections.values()), self._backend),
        ]

    @cached_property
    def _self_check(self) -> SelfCheck:
        tflops = min(own.fp32_tflops for own in self._speeds)
        return SelfCheck(self._context, self._hardware, self.report.link, tflops)
