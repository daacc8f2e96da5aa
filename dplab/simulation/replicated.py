"""The step of the strategies that keep a whole replica on each rank."""

import numpy as np

from dplab.config.settings import Settings
from dplab.costs import buckets
from dplab.simulation.drawing import Round
from dplab.simulation.profile import Profile
from dplab.simulation.replay import Network, copied_out_ms, replay
from dplab.timeline.memory import partition
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.metrics import Floats


class Replicated:
    def __init__(self, facts: RunMetadata, profile: Profile) -> None:
        self._facts, self._profile = facts, profile
        self._own_bytes = np.array([parameter.nbytes for parameter in facts.parameters], np.float64)
        self._sent: dict[str | None, Floats] = {}

    def _sent_bytes(self, settings: Settings) -> Floats:
        """Of each parameter's gradient."""
        if settings.gradient_dtype not in self._sent:
            sizes = [parameter.sent_bytes(settings, 1) for parameter in self._facts.parameters]
            self._sent[settings.gradient_dtype] = np.array(sizes, np.float64)
        return self._sent[settings.gradient_dtype]

    def step(self, settings: Settings, network: Network, slowdown: float) -> tuple[buckets.Layout, Round]:
        profile, spec = self._profile, settings.spec
        layout = buckets.layout(self._facts.parameters, profile.ready_order, settings)
        members = np.fromiter((index for bucket in layout for index in bucket), np.intp)
        firsts = np.cumsum([0, *map(len, layout[:-1])])
        own_bytes = np.add.reduceat(self._own_bytes[members], firsts)
        sent_bytes = np.add.reduceat(self._sent_bytes(settings)[members], firsts)

        work_ms = np.maximum.reduceat(profile.ready_ms[members], firsts) * slowdown
        if not settings.can_change_buckets:  # nothing is sent until backward has ended
            work_ms[:] = profile.backward_ms * slowdown
        # A cast costs about as much as a copy: one before the collective, one after.
        casts = bool(settings.gradient_dtype) - bool(self._facts.settings.gradient_dtype)
        work_ms = np.maximum.accumulate(work_ms) + casts * profile.copy_ms_per_byte * np.cumsum(own_bytes)
        kind = "gather" if spec.has_server else "all_reduce"
        replayed = replay(np.maximum.accumulate(work_ms), sent_bytes, network, kind)
        copies = 0 if settings.gradients_in_buckets else network.world_size if spec.has_server else 2.0**casts

        optimizer_ms, after_kind, after_bytes = profile.optimizer_ms, "scatter", own_bytes[:0]
        if spec.has_server:
            optimizer_ms, after_bytes = optimizer_ms + 2 * profile.copy_ms_per_byte * own_bytes.sum(), own_bytes
        elif spec.stage == 1:
            after_kind, after_bytes = "broadcast", self._shares(network.world_size)
            optimizer_ms *= after_bytes.max() / own_bytes.sum()
        buffers = profile.buffer_bytes if "forward_sync_buffers" in spec.own_settings else []
        return layout, Round(
            data_ms=profile.data_ms * slowdown,
            broadcasts=[(nbytes, float(network.times_ms("broadcast", nbytes))) for nbytes in buffers],
            forward_ms=profile.forward_ms * slowdown,
            quiet_backward_ms=profile.backward_ms * slowdown,
            buckets=replayed,
            nbytes=sent_bytes,
            returns_ms=copied_out_ms(replayed, own_bytes, profile.copy_ms_per_byte * copies),
            optimizer_ms=optimizer_ms,
            kind=kind,
            weights=(after_kind, after_bytes, network.times_ms(after_kind, after_bytes)),
        )

    def _shares(self, ranks: int) -> Floats:
        """The bytes that each rank steps and broadcasts; one that has no tensor sends a single element."""
        shares = np.full(ranks, 4.0)
        owned = partition(self._own_bytes.tolist(), ranks)
        shares[: len(owned)] = [self._own_bytes[own].sum() for own in owned]
        return shares
