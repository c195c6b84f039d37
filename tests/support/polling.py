"""Wait for a condition in another thread or process."""

import time

TIMEOUT_S = 120
POLL_INTERVAL_S = 0.01


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_S
    while not predicate():
        assert time.monotonic() < deadline, f"The condition is still false after {TIMEOUT_S} s."
        time.sleep(POLL_INTERVAL_S)
