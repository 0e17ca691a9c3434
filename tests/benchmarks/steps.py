"""Training steps: beside stock MONAI, beside their own bare networks, and beside the papers' literal forms."""

import copy
import time
from functools import partial

import numpy as np
import torch
from ignite.engine import Events

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config
from leanseg.data.phantoms import write_phantoms
from leanseg.engine import Budget, Trainer
from leanseg.engine.devices import choose_device
from leanseg.engine.training.stats import TrainingStatsHandler
from leanseg.losses import compute_relation_loss
from leanseg.memory import reuse_freed_memory
from tests import reference_implementations as reference
from tests.benchmarks import stock
from tests.benchmarks.accuracy import TASKS
from tests.benchmarks.measure import format_ratio_row, time_functions
from tests.helpers import PHANTOMS, build_method

LATE_PROGRESS = 0.75  # a fraction of the run at which every part of a method is enabled


def get_dataset(task, options):
    if options.tasks:
        return options.tasks / f"{task}.json"
    kind = PHANTOMS[TASKS[task]]
    directory = options.out / kind
    if not directory.exists():
        write_phantoms(directory, kind, unlabeled_count=2)
        write_phantoms(directory / "source", kind, test_count=0, seed=1)
    return directory


def build_trainer(task, options, paper=False, amp=True, **settings):
    name, device = TASKS[task], choose_device(options.device)
    settings = {"planner#patch": Config.read(find_bundle(name)).entries["planner"]["patch"]} | settings
    method, config = build_method(name, get_dataset(task, options), paper, device, **settings)
    reuse_freed_memory()
    trainer = Trainer(method.train(), config.build("optimizer"), Budget(10**6), device, amp=amp and not options.float32)
    trainer.step, trainer.progress = round(LATE_PROGRESS * 10**6), LATE_PROGRESS
    return trainer


def time_engine_steps(trainer, options, between=None):
    """The mean time of the engine's own steps, logging included, and of ``between``, which runs after each."""
    warmup_steps, steps = (40, 400) if trainer.device.type == "cuda" else (8, 60)
    stats_handler, timestamps = TrainingStatsHandler(options.out / "tensorboard"), []
    stats_handler.attach(trainer)

    def record_time():
        timestamps.append([time.perf_counter()])
        if between:
            timestamps[-1].append(between())
        timestamps[-1].append(time.perf_counter())
        if len(timestamps) > warmup_steps + steps:
            trainer.terminate()

    trainer.add_event_handler(Events.ITERATION_COMPLETED, record_time)
    trainer.run()
    stats_handler.close()
    timestamps = np.array(timestamps[warmup_steps:])
    return np.mean(timestamps[1:, 0] - timestamps[:-1, -1]), timestamps[1:, 1].mean() if between else None


def compare_with_stock(options):
    for task in options.task_names:
        trainer = build_trainer(task, options, variant="baseline")
        images = len(trainer.sample_batch(np.random.RandomState(0))["image"])
        leanseg_value = time_engine_steps(trainer, options)[0]
        peer_value = stock.time_step(trainer.method, images, 100 if trainer.device.type == "cuda" else 20)
        yield format_ratio_row(
            f"`{task}`, one image of `baseline`", 1e3 * leanseg_value / images, 1e3 * peer_value / images, "ms"
        )


def measure_overhead(options):
    """A GPU runs asynchronously, so there the bare steps are timed separately and not interleaved."""
    for task in options.task_names:
        trainer = build_trainer(task, options)
        batches = [trainer.sample_batch(np.random.RandomState(seed)) for seed in range(10)]

        def time_bare_step(trainer=trainer, batches=batches):
            started = time.perf_counter()
            trainer.optimize_batch(batches[trainer.step % 10])
            return time.perf_counter() - started

        whole, bare_seconds = time_engine_steps(
            trainer, options, time_bare_step if trainer.device.type == "cpu" else None
        )
        bare_seconds = bare_seconds or time_functions(lambda step=time_bare_step: [step() for _ in range(50)])[0] / 50
        row = {"task": f"`{task}`", "whole step": f"{1e3 * whole:.1f} ms", "bare": f"{1e3 * bare_seconds:.1f} ms"}
        yield row | {
            "ratio": f"{whole / bare_seconds:.2f}",
            "its own losses": format_loss_fractions(task, trainer, batches[0], whole),
        }


def format_loss_fractions(task, trainer, batch, step):
    """The fraction of a step that the segment-level loss, the object-level loss or the relation module takes."""
    method, network = trainer.method, trainer.method.network
    with torch.no_grad(), torch.autocast(trainer.device.type, trainer.precision, trainer.precision != torch.float32):
        if task == "retina":
            targets = batch["label"], batch["ranges"], None, batch["field"]
            parts = {"segment": (lambda x: method.segment_loss(x, *targets), network.predict_heads(batch["image"])[0])}
        elif task == "glands":
            parts = {
                "objects": (lambda x: method.object_loss(x, batch["instances"]), network(batch["image"])),
                "relation": (compute_relation_loss, network.encode(batch["image"][: 2 * method.pairs])[-1]),
            }
        else:
            return ""
    times = time_functions(
        *(lambda f=f, x=x: f(x.detach().requires_grad_()).backward() for f, x in parts.values()), min_seconds=0.3
    )
    return ", ".join(f"{name} {seconds / step:.1%}" for name, seconds in zip(parts, times, strict=True))


def measure_saved_megabytes(loss):
    """Return the size of the tensors that the forward pass saves for the backward pass."""
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        loss()
    return sum(storages.values()) / 1e6


def compare_with_reference(options):
    pairs = {"planner#patch": 128, "pairs#teeth": 2}
    forms = {
        "liver": ("CFCN, 8 slices of 128², 32 pairs", pairs, reference.compute_pairwise_loss),
        "abdomen": ("C²FCN, the same", pairs, reference.compute_pairwise_loss),
        "hippocampus": ("3DConvCaps, 2 x 32³", {"batch_size": 2}, reference.compute_convcaps_loss),
        "coronary": (
            "CS-CADA, 24 of 128²",
            {"planner#patch": 128},
            lambda m, b: reference.compute_cscada_loss(m, b, LATE_PROGRESS),
        ),
    }
    for task, (description, settings, form) in forms.items():
        trainer = build_trainer(task, options, paper=True, amp=False, **settings)
        method, batch = trainer.method, trainer.sample_batch(np.random.RandomState(0))
        if "pairs" in batch:
            rows = torch.arange(8) % len(batch["image"])
            batch = {name: batch[name][rows] for name in ("image", "label")}
            batch["pairs"] = torch.tensor([(a, (a + shift) % 8) for shift in range(1, 5) for a in range(8)])
            batch["pairs"] = batch["pairs"].to(trainer.device)
        # The papers' code has PyTorch's default layout. The last column gives the ratio when it uses channels last.
        contiguous_method = copy.deepcopy(method).to(memory_format=torch.contiguous_format)
        candidates = [
            (method, lambda m=method, b=batch: sum(m(b, LATE_PROGRESS).values())),
            (
                contiguous_method,
                partial(form, contiguous_method, {name: value.contiguous() for name, value in batch.items()}),
            ),
            (method, partial(form, method, batch)),
        ]

        def run_step(optimizer, loss):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

        leanseg_value, peer_value, tuned = time_functions(
            *(partial(run_step, trainer.optimizer_config.build(m), f) for m, f in candidates), min_seconds=8
        )
        yield format_ratio_row(description, leanseg_value, peer_value) | {
            "ratio, channels last": f"{tuned / leanseg_value:.1f}x"
        }
        if task == "hippocampus":
            leanseg_value, peer_value, tuned = (measure_saved_megabytes(loss) for _, loss in candidates)
            row = format_ratio_row("3DConvCaps, memory kept for the backward pass", leanseg_value, peer_value, "MB")
            yield row | {"ratio, channels last": f"{tuned / leanseg_value:.1f}x"}
