"""Limits the time that a request waits for the workers.

If the queue time exceeds the callers' timeouts, the workers compute responses that no caller receives.
"""

from deformserve.service.engine.scheduler import Scheduler
from deformserve.service.schemas.errors import OverloadedError
from deformserve.service.settings import Settings

# Fewer concurrent requests are not an overload, even for a slow model: they are rejected only if they would time out.
_MIN_OVERLOAD_REQUEST_COUNT = 64
# So that noise in the throughput estimate does not reject a request that was accepted just under the limit.
_QUEUE_TIMEOUT_FACTOR = 1.1


def check_queue_time(scheduler: Scheduler, settings: Settings) -> float | None:
    """Raise `OverloadedError` if the estimated queue time of a new request exceeds the limit.

    Scheduling is round-robin, so a new request waits for one image of every pending request.

    Returns:
        The queue time in seconds past which the scheduler should still reject the request, or None for no limit.
        It is needed because the estimate is zero for new workers, and stale when they slow down.
    """
    max_seconds, limit_name = settings.request_timeout / 2, "request_timeout / 2"
    is_congested = scheduler.pending_request_count >= _MIN_OVERLOAD_REQUEST_COUNT
    if is_congested and settings.queue_seconds < max_seconds:
        max_seconds, limit_name = settings.queue_seconds, "queue_seconds"
    if (estimated_seconds := scheduler.pending_request_count * scheduler.throughput.seconds_per_image) > max_seconds:
        raise OverloadedError(
            "overloaded",
            f"queue limit exceeded: the estimated wait is {estimated_seconds:.1f} s, {limit_name} is {max_seconds:g}",
        )
    return _QUEUE_TIMEOUT_FACTOR * max_seconds if is_congested else None
