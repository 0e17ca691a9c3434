"""Time commands and functions."""

import os
import statistics
import subprocess
import sys
import time


def measure_command(*arguments):
    """Run Python with these arguments. Return the seconds, the peak resident gigabytes and the output."""
    start_time = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    return time.monotonic() - start_time, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, output


def time_functions(*functions, min_seconds=2.0, max_rounds=200):
    """Return the median time of each function. Calls are interleaved, so that system load affects all equally."""
    import torch

    def time_call(function):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start_time

    rounds = max(1, min(max_rounds, round(min_seconds / sum(map(time_call, functions)))))
    samples = [[time_call(function) for function in functions] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def format_ratio_row(description, leanseg_value, peer_value, unit="s"):
    """Return a table row whose ratio is the peer's cost over leanseg's."""
    return {
        "what": description,
        "leanseg": f"{leanseg_value:.3g} {unit}",
        "peer": f"{peer_value:.3g} {unit}",
        "ratio": f"{peer_value / leanseg_value:.1f}x",
    }
