"""Collect a commit's benchmarks once, and time one whenever compare.py asks for it.

It prints their names, and then answers each name that it reads. Every line is JSON.
"""

import json
import os
import sys

import pytest


class Server:
    def __init__(self):
        self.requests, self.replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # What pytest and the benchmarks print is no reply.
        self.result = {}

    def reply(self, value):
        print(json.dumps(value), file=self.replies, flush=True)

    def pytest_runtestloop(self, session):
        if session.testsfailed:  # A file could not be imported, which pytest goes on to report.
            return None
        items = {item.nodeid: item for item in session.items}
        self.reply(list(items))
        for line in self.requests:
            # A fork leaves nothing behind for the next timing, and imports nothing again.
            if not (child := os.fork()):
                try:
                    item = items[json.loads(line)]
                    item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                    self.reply(self.result)
                    os._exit(0)
                finally:
                    os._exit(1)
            if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                self.reply({"error": f"Its process ended with code {code}."})
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        yield
        if stats := getattr(item.funcargs.get("benchmark"), "stats", None):
            self.result["seconds"] = stats.stats.median

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.result["error"] = report.longreprtext


if __name__ == "__main__":
    sys.exit(pytest.main(sys.argv[1:], plugins=[Server()]))
