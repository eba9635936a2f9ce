import time


def until(condition, timeout=60.0, what=None):
    """Returns the first true value of `condition()`. An AssertionError counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if value := condition():
                return value
            problem = f"last value: {value!r}"
        except AssertionError as error:
            problem = str(error)
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting for {what or condition}; {problem}")
        time.sleep(0.05)
