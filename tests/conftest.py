import os
import signal

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MPLBACKEND", "Agg")


def pytest_runtest_setup():
    # A shell starts background jobs with Ctrl-C ignored, and the tests of interrupts would hang.
    signal.signal(signal.SIGINT, signal.default_int_handler)
