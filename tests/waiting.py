import time

PATIENCE = 150  # seconds. Only a test that fails waits so long, however busy the machine


def until(condition, nap=0.005):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(nap)
