"""The wall time of each interface, on generated inputs that no recipe was tuned to."""

import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import nibabel as nib
import numpy as np
from PIL import Image

from leanseg.bundle.catalog import find_bundle
from leanseg.commands.label.environment import get_default_environment
from leanseg.data.phantoms import make_abdomen_phantom, make_vessel_phantom
from leanseg.transforms.resample import resize_nearest
from tests.benchmarks.measure import format_ratio_row, measure_command, time_functions
from tests.helpers import get_monai_arguments, run_python, save_2d_image
from tests.release.test_monai_label import encode_form, start_server


def write_ct(directory, number, shape, slice_mm):
    rng = np.random.default_rng(number)
    image, label = (resize_nearest(array, shape) for array in make_abdomen_phantom(rng))
    image += rng.integers(-20, 20, shape, np.int16)
    affine = np.diag([-360 / shape[2], -360 / shape[1], slice_mm, 1])
    for name, array in (("images", image), ("labels", (label == 1).view(np.uint8))):
        (directory / name).mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(array.T, affine), directory / name / f"{number}.nii.gz")
    (directory / "dataset.json").write_text('{"labels": {"1": "liver"}, "modality": "CT"}')


def write_photograph(directory):
    image, label = (np.squeeze(array) for array in make_vessel_phantom(np.random.default_rng(0)))
    for name, array in (("images/0.jpg", image), ("labels/0.png", 255 * (label > 0).astype(np.uint8))):
        framed = Image.new("RGB" if array.ndim == 3 else "L", (3504, 2336))
        framed.paste(Image.fromarray(array).resize((2336, 2336), 3 if "jpg" in name else 0), (584, 0))
        save_2d_image(directory / name, framed)
    (directory / "dataset.json").write_text('{"labels": {"255": "vessel"}}')


def time_startup(options):
    commands = [("-m", "leanseg", "--help"), ("-m", "leanseg", "list"), ("-c", "import monai")]
    *leanseg_value, peer_value = time_functions(
        *(lambda command=command: run_python(*command) for command in commands), min_seconds=8
    )
    for command, seconds in zip(commands, leanseg_value, strict=False):
        yield format_ratio_row(f"`leanseg {command[-1]}`, beside `import monai`", seconds, peer_value)


def time_commands(options):
    out, liver, retina = options.out / "latency", options.model("liver"), options.model("retina")
    for count in (9, 90):
        for number in range(count):
            write_ct(out / f"{count}", number, (56, 256, 256), 3)
    for slices in (80, 400, 800):
        write_ct(out / f"ct{slices}", 0, (slices, 512, 512), 240 / slices)
    write_photograph(out / "photo")
    (out / "packed.zip").unlink(missing_ok=True)

    def get_command(*words):
        return "-m", "leanseg", *words, *("--device", options.device) * (words[0] in ("train", "predict", "evaluate"))

    def get_training_command(count, *extra_arguments):
        return get_command(
            "train", "cfcn_liver_ct", out / count, out / "run", "--max_steps", 1, "--overwrite", *extra_arguments
        )

    inference = find_bundle(liver) / "configs/inference.yaml"
    table = {
        "`check`, 9 CTs of 256 x 256 x 56": get_command("check", out / "9", "--sheet", out / "sheet.png"),
        "`check`, 90 of them": get_command("check", out / "90", "--sheet", out / "sheet.png"),
        "`train` for one step, 9 CTs": get_training_command("9"),
        "`train` for one step, 90 CTs": get_training_command("90", "--validation_fraction", 0),
        "The same, validating on 18 and scoring them": get_training_command("90"),
        "`predict`, one of those CTs": get_command("predict", liver, out / "9/images/0.nii.gz", out / "masks"),
        "The same through `monai.bundle run`": get_monai_arguments(
            "inference", inference, input=out / "9/images/0.nii.gz", output_dir=out / "masks", device=options.device
        ),
        "`predict`, a directory of 90": get_command("predict", liver, out / "90/images", out / "masks"),
        **{
            f"`predict`, a CT of 512 x 512 x {n}": get_command("predict", liver, out / f"ct{n}/images", out / "masks")
            for n in (80, 400, 800)
        },
        "`evaluate`, the CT of 400 slices": get_command("evaluate", liver, out / "ct400", out / "scores"),
        "`predict`, a photograph of 3504 x 2336": get_command("predict", retina, out / "photo/images", out / "masks"),
        "`evaluate`, that photograph": get_command("evaluate", retina, out / "photo", out / "scores"),
        "`pack`": get_command("pack", liver, out / "packed.zip"),
    }
    with ProcessPoolExecutor(1, get_context("forkserver")) as executor:  # a child inherits its parent's peak memory
        for description, arguments in table.items():
            shutil.rmtree(out / "masks", ignore_errors=True)
            shutil.rmtree(out / "scores", ignore_errors=True)
            seconds, peak, _ = executor.submit(measure_command, *arguments).result()
            yield {"what": description, "seconds": f"{seconds:.1f}", "peak GB": f"{peak:.1f}"}

    if get_default_environment().exists():
        (out / "studies").mkdir(exist_ok=True)
        for name, source in (("small", "9"), ("large", "ct400")):
            (out / f"studies/{name}.nii.gz").write_bytes((out / source / "images/0.nii.gz").read_bytes())
        with start_server(out, [liver]) as client:
            for description, name in (("the first request", "small"), ("the next", "small"), ("400 slices", "large")):
                started = time.monotonic()
                client.send_request(f"/infer/{find_bundle(liver).name}?image={name}&output=image", **encode_form({}))
                yield {
                    "what": f"MONAI Label, {description}",
                    "seconds": f"{time.monotonic() - started:.1f}",
                    "peak GB": "",
                }
