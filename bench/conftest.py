"""Gives each benchmark a comparison, and prints the table of them all."""

import pytest

from bench.ratios import ROWS, Comparison
from ringbatch.cli.benchmark.report import machine


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=5, help="how often each way is run")


@pytest.fixture
def compare(benchmark, request):
    return Comparison(benchmark, request.config.getoption("rounds"))


def pytest_terminal_summary(terminalreporter):
    if ROWS:
        for line in (str(machine()), "| Case | ringbatch | Against | Ratio (range) | Goal |", "|---" * 5 + "|", *ROWS):
            terminalreporter.write_line(line)
