"""The dashboard's predictions, from the best run that its feed has."""

from dplab.control.stream import Request
from dplab.core.timeline import Timeline
from dplab.simulate.planner import uniform_caps
from dplab.simulate.simulator import Predictor
from dplab.view.board.feeds import Feed


class Forecasts:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._predictor: Predictor | None = None
        self._context: Request | None = None
        self.refusal = ""
        """Why the latest request could not be predicted."""

    def refresh(self, request: Request) -> None:
        """Between two of these, a drag costs only the simulation."""
        basis, self._context = self._feed.basis(request), request.context
        if basis and self._predictor and self._predictor.run is basis:
            return
        try:
            self._predictor = Predictor(basis) if basis else None
        except ValueError as refusal:
            self._predictor, self.refusal = None, str(refusal)

    def _for(self, request: Request) -> Predictor | None:
        if not self._predictor or self._context != request.context:
            self.refresh(request)
        return self._predictor

    def timeline(self, request: Request) -> Timeline | None:
        try:
            predictor = self._for(request)
            return predictor.timeline(predictor.like(request.settings), request.world_size) if predictor else None
        except ValueError as refusal:
            self.refusal = str(refusal)
            return None

    def curve(self, request: Request, count: int) -> dict[float, float]:
        """Step time by cap."""
        if not request.settings.can_change_buckets or not (predictor := self._for(request)):
            return {}
        try:
            settings = predictor.like(request.settings.changed(bucket_cap_mb=None))
            caps = uniform_caps(predictor, count)
            return {cap: predictor.step_ms(settings.changed(bucket_cap_mb=cap), request.world_size) for cap in caps}
        except ValueError:
            return {}
