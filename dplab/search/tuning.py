"""The tuner's answer."""

import html
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from dplab.config.settings import Settings
from dplab.timeline.significance import CONFIDENCE, Gain
from dplab.timeline.timeline import Timeline
from dplab.units import format_ms, format_number

if TYPE_CHECKING:
    import pandas as pd

WORTH_MORE_ROUNDS = 0.04  # a gain that is not yet certain


class Arm(NamedTuple):
    settings: Settings
    buckets: int
    predicted_ms: float
    measured_ms: float
    gain: Gain  # over torch's default


@dataclass(frozen=True, repr=False)
class Tuning:
    arms: tuple[Arm, ...]  # torch's default first
    best: Arm
    floor_ms: float
    """The predicted step with no communication."""
    good_caps_mb: tuple[float, float]
    """The uniform caps that are predicted to be within 1% of the best one."""
    advice: str
    timeline: Timeline
    """Measured steps under the best settings."""

    @property
    def kwargs(self) -> dict[str, Any]:
        """For `DistributedDataParallel(model, **kwargs)`, or `lab.run(workload, **kwargs)`."""
        return self.best.settings.ddp_kwargs()

    @property
    def is_tie(self) -> bool:
        return self.best is self.arms[0]

    @property
    def gain(self) -> Gain:
        return self.best.gain

    @property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        columns = ["settings", "buckets", "predicted_ms", "measured_ms", "gain", "gain_low", "gain_high"]
        return pd.DataFrame([(a.settings.describe(), *a[1:4], *a.gain) for a in self.arms], columns=columns)

    @property
    def call(self) -> str:
        """The line for the user's own script."""
        arguments = "".join(f", {name}={value!r}" for name, value in self.kwargs.items())
        return f"DistributedDataParallel(model{arguments})"

    def sentences(self) -> list[str]:
        default, best = self.arms[0], self.best
        if self.is_tie and max(arm.gain.share for arm in self.arms) >= WORTH_MORE_ROUNDS:
            verdict = "Too noisy to tell: a gain shows, but not beyond doubt. Keep torch's default, and tune again "
            verdict += "with more rounds= or on a quieter machine."
        elif self.is_tie:
            verdict = f"A tie: nothing was measurably faster than torch's default ({format_ms(default.measured_ms)}), "
            verdict += "so keep it."
        else:
            verdict = f"Use {self.call}: {format_ms(best.measured_ms)} a step against "
            verdict += f"{format_ms(default.measured_ms)}, a gain of {best.gain} at {CONFIDENCE:.0%} confidence."
        low, high = map(format_number, self.good_caps_mb)
        caps = (
            f"uniform caps from {low} to {high} MiB are equally good" if low != high else f"the best cap is {low} MiB"
        )
        predicted = f"Predicted: {caps}, and with no communication the step would take {format_ms(self.floor_ms)}."
        return [verdict, predicted, *filter(None, [self.advice]), f"Steps were {self.timeline.source}."]

    def _printed_table(self) -> "pd.DataFrame":
        table = self.table.drop(columns=["gain_low", "gain_high"]).round(1)
        return table.assign(gain=["", *(str(arm.gain) for arm in self.arms[1:])])

    def __repr__(self) -> str:
        return "\n".join([*self.sentences(), self._printed_table().to_string(index=False)])

    def _repr_html_(self) -> str:
        text = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in self.sentences())
        return text + self._printed_table().to_html(index=False)
