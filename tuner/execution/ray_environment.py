"""The environment variables and logging setup under which this program calls Ray."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it crashes on a SIGTERM during start-up
    "RAY_SCHEDULER_EVENTS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # studies resume from the run store
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the dispatcher limits the pending trials
}


@contextmanager
def override_ray_environment(**variables: str) -> Iterator[None]:
    """Set `ENVIRONMENT` and `variables` in the block, and send Ray's records to the job's log."""
    original_environment = dict(os.environ)
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # they would override our arguments
        os.environ.pop(name, None)
    os.environ.update(ENVIRONMENT | variables)
    try:
        with warnings.catch_warnings(action="ignore"):
            import ray  # it reads the variables and adds its stderr handler at import

            ray_logger = logging.getLogger(ray.__name__)
            ray_logger.handlers, ray_logger.propagate = [logging.NullHandler()], True
            yield
    finally:
        os.environ.clear()
        os.environ.update(original_environment)
