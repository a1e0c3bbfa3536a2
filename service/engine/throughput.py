"""Estimates the workers' throughput from the intervals between recent job completions."""

from collections import deque

# In intervals. The long window spans several GPU batches, and the short one responds quickly to a slowdown.
_LONG_WINDOW_SIZE, _SHORT_WINDOW_SIZE = 256, 24
_MIN_COMPLETION_COUNT = 16
# A stall or restart has ended by the time that its interval is recorded, so it does not predict later intervals.
_TRIMMED_INTERVAL_COUNT = 2
_COMPLETIONS_PER_UPDATE = 8


def _compute_trimmed_mean(intervals: list[float]) -> float:
    trimmed_intervals = sorted(intervals)[:-_TRIMMED_INTERVAL_COUNT]
    return sum(trimmed_intervals) / len(trimmed_intervals)


class ThroughputEstimator:
    """Takes the larger of two trimmed means of the completion intervals, over a long and a short window."""

    def __init__(self) -> None:
        self._completion_intervals: deque[float] = deque(maxlen=_LONG_WINDOW_SIZE)
        self._completion_count, self._interval_started_at = 0, 0.0
        self.seconds_per_image = 0.0
        """For all workers together. Zero until `_MIN_COMPLETION_COUNT` jobs have completed."""

    def restart_interval(self, now: float) -> None:
        """Start the next interval at `now`, in seconds, to exclude the idle time before it."""
        self._interval_started_at = now

    def record_completion(self, now: float) -> None:
        """Record that a job completed at `now`, in seconds."""
        self._completion_intervals.append(now - self._interval_started_at)
        self._completion_count, self._interval_started_at = self._completion_count + 1, now
        if self._completion_count >= _MIN_COMPLETION_COUNT and self._completion_count % _COMPLETIONS_PER_UPDATE == 0:
            intervals = list(self._completion_intervals)
            self.seconds_per_image = max(
                _compute_trimmed_mean(intervals), _compute_trimmed_mean(intervals[-_SHORT_WINDOW_SIZE:])
            )
