"""The ``leanseg`` command: an adapter from the command line to the functions in ``commands``.

Each command has its own imports, so that ``--help`` and ``list`` do not import PyTorch.
"""

import inspect
import io
import logging
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import fire
from fire.decorators import SetParseFn

from . import __version__
from .bundle.catalog import describe_bundles
from .errors import InputError, exit_on_error, logger, make_unknown_name_error
from .memory import reuse_freed_memory

_BOOLEAN_FLAGS = ("resume", "overwrite", "amp", "cuda_graphs", "self_training", "install", "untrained", "rtstruct")


def list_bundles() -> None:
    """List the bundles, and the data that each suits."""
    print(describe_bundles())


def demo(out: str = "leanseg-demo", *, max_minutes: str = "1") -> None:
    """Train and score on generated phantoms, then segment the vessels of a real retina. Needs no data and no network.

    Args:
        out: a new directory for the phantoms, the bundle, the masks and an overlay image.
        max_minutes: how long to train.
    """
    from .commands.demo import run_demo

    run_demo(out, max_minutes=max_minutes)


def check(data: str, *, bundle: str = "", sheet: str = "", empty_slices: str = "", structures: str = "") -> None:
    """List every error in a data set, plot its labels, and show its training plan.

    Args:
        data: a directory or a datalist.
        bundle: the bundle whose plan is shown. By default, or with auto, one that suits the data.
        sheet: the path of the contact sheet. By default NAME_check.png in the current directory.
        empty_slices: 'ignore' if slices without an outline were not labeled, or 'background' if they are empty.
        structures: the names of the structures to use, separated by commas. By default, all.
    """
    from .commands.check import check_dataset

    check_dataset(data, bundle=bundle or None, sheet=sheet or None, empty_slices=empty_slices, structures=structures)


def suggest(
    bundle: str,
    data: str,
    out: str,
    *,
    count: str = "20",
    structures: str = "",
    device: str = "auto",
    seed: str = "0",
    max_cases: str = "500",
) -> None:
    """Choose the slices or 2D images to label next, and write suggestions.csv and drafts to correct.

    Args:
        bundle: auto if there is no model yet; or a name from 'leanseg list', or a trained bundle's directory or zip.
        data: a directory of scans, a dataset directory, a datalist, or the output of the previous round.
        out: a new directory for this round. After the drafts are corrected, it is the data to train on.
        count: the number of slices or 2D images.
        structures: the names of the structures to label, separated by commas.
        device: auto, cpu, cuda or cuda:N.
        seed: selects the sample of a large archive.
        max_cases: the maximum number of unlabeled cases to read.
    """
    for name, text in {"count": count, "seed": seed, "max_cases": max_cases}.items():
        if not text.isdecimal():
            raise InputError(f"--{name} must be a whole number, not '{text}'.")
    from .commands.suggest import suggest_samples

    suggest_samples(
        bundle,
        data,
        out,
        structures=structures,
        device=device,
        count=int(count),
        seed=int(seed),
        max_cases=int(max_cases),
    )


def train(bundle: str, data: str, run: str, *, overlay: str = "", **settings: Any) -> None:
    """Train a bundle's method on your data, and write a new bundle.

    Any entry of the bundle's train.yaml is a setting: --max_minutes 5, --max_steps 2000, --seed 1, --device cpu,
    --variant baseline, --init_from BUNDLE, --resume, --overwrite, or a nested one such as --planner.patch 96.

    Args:
        bundle: auto, a name from 'leanseg list', or a bundle's directory or zip.
        data: a directory or a datalist.
        run: a new directory for the trained bundle.
        overlay: 'paper' for the paper's own network and settings, or a YAML file of overrides.
    """
    from .bundle.config.parsing import parse_overrides
    from .commands.train import train_model

    train_model(bundle, data, run, overlay=overlay, **parse_overrides(settings))


def predict(bundle: str, input: str, out: str, *, device: str = "auto", rtstruct: bool = False) -> None:
    """Segment scans, and write masks, volumes.csv and report.html.

    Args:
        bundle: a name from 'leanseg list', or a trained bundle's directory or zip.
        input: a file, a DICOM series, a directory of either, or a datalist, whose test cases are taken.
        out: the directory for the results.
        device: auto, cpu, cuda or cuda:N.
        rtstruct: also write a DICOM RT Structure Set for each DICOM series.
    """
    from .commands.predict import predict_masks

    predict_masks(bundle, input, out, device=device, rtstruct=rtstruct)


def evaluate(
    bundle: str, data: str, out: str, *, device: str = "auto", empty_slices: str = "", structures: str = ""
) -> None:
    """Score a trained bundle on labeled cases, per case and in summary.

    Args:
        bundle: a name from 'leanseg list', or a trained bundle's directory or zip.
        data: a directory or a datalist. Its test cases are scored, or all labeled ones if it has none.
        out: the directory for the tables.
        device: auto, cpu, cuda or cuda:N.
        empty_slices: 'ignore' if slices without an outline were not labeled, or 'background' if they are empty.
        structures: the names of the structures to use, separated by commas. By default, all.
    """
    from .commands.evaluate import evaluate_model

    evaluate_model(bundle, data, out, device=device, empty_slices=empty_slices, structures=structures)


def compare(
    bundle: str,
    data: str,
    out: str,
    *,
    against: str = "baseline",
    folds: str = "5",
    seeds: str = "1",
    labels: str = "",
    overlay: str = "",
    **settings: Any,
) -> None:
    """Compare a method with baselines on your data. Repeat the command to continue after an interruption.

    The settings of 'leanseg train' apply to every run. Without --max_steps or --max_minutes, each has 1000 steps.

    Args:
        bundle: a name from 'leanseg list', or a bundle's directory or zip.
        data: a directory or a datalist.
        out: a new directory for the runs, the tables and the plot.
        against: variants or other bundles, separated by commas.
        folds: how many folds by patient; 'loo' leaves out one patient at a time; 'test' scores the test cases.
        seeds: how often to repeat each run, with another seed.
        labels: numbers of labeled patients to train with, such as 1,2,4. By default, all.
        overlay: as for 'leanseg train'.
    """
    from .bundle.config.parsing import parse_overrides
    from .commands.compare import compare_methods

    overrides = parse_overrides(settings)
    compare_methods(
        bundle, data, out, against=against, folds=folds, seeds=seeds, labels=labels, overlay=overlay, **overrides
    )


def pack(bundle: str, file: str, *, terms: str = "", scores: str = "") -> None:
    """Write a trained bundle as one standalone zip, with nothing about any patient in it.

    Args:
        bundle: a name from 'leanseg list', or a trained bundle's directory.
        file: the new zip.
        terms: what the training data was and its terms of use, for the model card.
        scores: a directory that 'leanseg evaluate' wrote, whose summary goes into the model card.
    """
    from .commands.pack import pack_bundle

    pack_bundle(bundle, file, terms=terms, scores=scores or None)


def export(bundle: str, file: str) -> None:
    """Write the network as ONNX with dynamic image size, and its pre- and post-processing beside it as JSON.

    Args:
        bundle: a name from 'leanseg list', or a trained bundle's directory or zip.
        file: the new .onnx file.
    """
    from .commands.export import export_onnx

    export_onnx(bundle, file)


def label(
    *bundles: str,
    studies: str = "",
    structures: str = "",
    app: str = "leanseg-label",
    host: str = "127.0.0.1",
    port: str = "8000",
    untrained: bool = False,
    install: bool = False,
    env: str = "",
) -> None:
    """Start a MONAI Label server on bundles. Run 'leanseg label --install' once before.

    Args:
        bundles: names, directories or zips; or auto, which chooses a method and starts without weights.
        studies: the directory of scans to annotate.
        structures: the names to outline, such as liver,spleen. Weights for other structures are left out.
        app: the directory for the server's own copies of the bundles, which retraining changes.
        host: the address to listen on. The server has no login.
        port: the port to listen on.
        untrained: leave out the bundles' weights, to annotate other structures than theirs.
        install: install MONAI Label, in an environment of its own.
        env: where that environment is. By default, inside the current one.
    """
    from .commands.label.environment import get_default_environment, install_monai_label
    from .commands.label.server import serve_bundles

    environment = _expand_path(env) if env else get_default_environment()
    if install:
        install_monai_label(environment)
        if not bundles:
            return
    if not (studies and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"--port {port} is not a port number." if studies else "Give --studies, a directory of scans.")
    serve_bundles(
        bundles, _expand_path(studies), _expand_path(app), environment, host, int(port), untrained, structures
    )


COMMANDS: dict[str, Any] = {
    "list": list_bundles,
    "demo": demo,
    "check": check,
    "suggest": suggest,
    "train": train,
    "predict": predict,
    "evaluate": evaluate,
    "compare": compare,
    "pack": pack,
    "export": export,
    "label": label,
}


def main(arguments: list[str] | None = None) -> None:
    """Run the command in ``arguments`` (default: ``sys.argv``). A user error exits with a one-line message."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments == ["--version"]:
        print(f"leanseg {__version__}")
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot encode must not end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    logger.handlers[:] = [logging.StreamHandler(sys.stdout)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    with exit_on_error():
        if not arguments or arguments[0] == "help" or {"-h", "--help"} & set(arguments):
            fire.Fire(COMMANDS, [*(name for name in arguments[:2] if name in COMMANDS), "--", "--help"], "leanseg")
        elif arguments[0] not in COMMANDS:
            raise make_unknown_name_error("command", arguments[0], COMMANDS)
        else:
            reuse_freed_memory()
            fire.Fire({arguments[0]: _defer_command(COMMANDS[arguments[0]])}, _bind_boolean_flags(arguments), "leanseg")


def _bind_boolean_flags(arguments: list[str]) -> list[str]:
    """Append ``=true`` to each boolean flag without a value, or Fire would take the next path as its value."""
    flags = {f"--{spelling}" for name in _BOOLEAN_FLAGS for spelling in (name, name.replace("_", "-"))}
    return [
        f"{argument}=true" if argument in flags and next_argument.lower() not in ("true", "false") else argument
        for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=True)
    ]


def _expand_path(text: str) -> Path:
    return Path(text).expanduser()


def _defer_command(command: Callable[..., None]) -> Callable[..., Callable[..., None]]:
    """Wrap ``command`` so that it receives strings, and runs only if Fire has consumed every argument.

    Fire calls a function before it reports unconsumed arguments. It passes them on to a function that is returned.
    """
    parameters = inspect.signature(command).parameters
    required_names = [
        name
        for name, parameter in parameters.items()
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
    ]

    @SetParseFn(str)
    @wraps(command)
    def bind_arguments(*arguments: str, **flags: str) -> Callable[..., None]:
        @SetParseFn(str)
        def run_command(*extra_arguments: str, **unknown_flags: str) -> None:
            for name in unknown_flags:
                raise make_unknown_name_error("setting", name, parameters)
            if extra_arguments:
                raise InputError(
                    f"'{extra_arguments[0]}': too many positional arguments. Put quotes around a path that has spaces."
                )
            for name, value in zip(required_names, arguments, strict=False):
                if value is None:
                    raise InputError(f"missing a required argument: '{name}'. See 'leanseg COMMAND --help'.")
            command(*arguments, **{name: _convert_flag(parameters.get(name), text) for name, text in flags.items()})

        return run_command

    bind_arguments.__signature__ = inspect.Signature(
        [
            parameter.replace(default=None) if name in required_names else parameter
            for name, parameter in parameters.items()
        ]
    )
    return bind_arguments


def _convert_flag(parameter: inspect.Parameter | None, text: str) -> str | bool:
    """Convert the value of a boolean flag. Fire passes ``"True"`` for any flag without a value."""
    if parameter and parameter.annotation is bool:
        if text.lower() not in ("true", "false"):
            raise InputError(f"--{parameter.name} must be true or false, not '{text}'.")
        return text.lower() == "true"
    if parameter and text == "True":
        raise InputError(f"--{parameter.name} needs a value.")
    return text
