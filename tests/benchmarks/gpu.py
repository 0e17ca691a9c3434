"""Training steps and prediction on a GPU: time, utilization, kernel launches, synchronizations and memory."""

import time
from functools import partial

import torch
from ignite.engine import Events
from torch.profiler import ProfilerActivity, profile

from leanseg.bundle import load_predictor
from leanseg.data import find_cases
from leanseg.engine.training.stats import TrainingStatsHandler
from tests.benchmarks.accuracy import TASKS
from tests.benchmarks.measure import time_functions
from tests.benchmarks.steps import build_trainer, get_dataset

WARMUP_STEPS, TIMED_STEPS, PROFILED_STEPS = 400, 400, 50


def profile_step(trainer, log_directory, warmup_steps=WARMUP_STEPS, timed_steps=TIMED_STEPS):
    """Steps are timed without the profiler, which slows the host, and kernels are timed with it."""
    profiler, times, first_step = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]), [], trainer.step
    marks = (warmup_steps, warmup_steps + timed_steps, warmup_steps + timed_steps + PROFILED_STEPS)

    def on_step_end():
        if (count := trainer.step - first_step) in marks:
            torch.cuda.synchronize()
            times.append(time.perf_counter())
            if count == marks[1]:
                profiler.start()
            elif count == marks[2]:
                profiler.stop()
                trainer.terminate()

    stats_handler = TrainingStatsHandler(log_directory)
    stats_handler.attach(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, on_step_end)
    torch.cuda.reset_peak_memory_stats()
    start_time = time.perf_counter()
    trainer.run()
    stats_handler.close()
    step_ms, events = 1e3 * (times[1] - times[0]) / timed_steps, profiler.events()
    kernels = [event for event in events if event.device_type.name == "CUDA" and not event.is_user_annotation]
    kernel_ms = sum(event.device_time for event in kernels) / 1e3 / PROFILED_STEPS

    calls = [event.name for event in events if event.name.startswith("cu")]

    def count_calls(*words):
        return f"{sum(any(word in name for word in words) for name in calls) / PROFILED_STEPS:.1f}"

    return {
        "step": f"{step_ms:.2f} ms",
        "GPU busy": f"{min(kernel_ms / step_ms, 1):.0%}",
        "launches": count_calls("Launch", "Memcpy", "Memset"),
        "synchronizations": count_calls("Synchronize"),
        "start-up": f"{times[0] - start_time - warmup_steps * step_ms / 1e3:.1f} s",
        "peak memory": f"{torch.cuda.max_memory_reserved() / 1e9:.1f} GB",
    }


def profile_steps(options):
    for task in options.task_names:
        torch.cuda.empty_cache()
        yield {"task": f"`{task}`"} | profile_step(build_trainer(task, options), options.out / "tensorboard")


def time_prediction(options):
    """The shipped model on the task's first test case, which is already in memory."""
    for task in options.task_names:
        predictor, inputs = load_predictor(TASKS[task], "cuda"), find_cases(get_dataset(task, options)).test[0].read()
        predictor(*inputs)
        seconds = time_functions(partial(predictor, *inputs), min_seconds=0.5)[0]
        yield {"task": f"`{task}`", "prediction": f"{1e3 * seconds:.0f} ms"}
