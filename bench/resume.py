"""A pytest plugin for runs that are cut short: `-p bench.resume --passed FILE` runs what has not passed yet."""

from pathlib import Path

import pytest

from bench.provenance import fingerprint


def pytest_addoption(parser):
    parser.addoption("--passed", type=Path, required=True, help="the list of tests that have passed")
    parser.addoption(
        "--stage", default="test", help="runs of different stages share the list but not its lines"
    )


def pytest_configure(config):
    config.pluginmanager.register(_Progress(config))


class _Progress:
    def __init__(self, config):
        self.path, self.worker = config.option.passed, hasattr(config, "workerinput")
        # A pass counts only for the source that earned it.
        self.prefix = f"{config.option.stage} {fingerprint('fastenc', 'kernels', 'csrc', 'tests')} "
        self.done = set(self.path.read_text().splitlines()) if self.path.exists() else set()
        self.sound, self.resumed = {}, any(line.startswith(self.prefix) for line in self.done)

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(
            items=[item for item in items if self.prefix + item.nodeid in self.done]
        )
        items[:] = [item for item in items if self.prefix + item.nodeid not in self.done]

    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(
                f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True
            )  # The summary may never come.
        self.sound[report.nodeid] = self.sound.get(report.nodeid, True) and report.passed
        if report.when == "teardown" and self.sound[report.nodeid] and not self.worker:
            with self.path.open("a") as file:
                file.write(self.prefix + report.nodeid + "\n")

    def pytest_sessionfinish(self, session):
        if self.resumed and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
