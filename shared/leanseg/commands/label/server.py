"""Start the MONAI Label server."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ...errors import InputError, logger
from .app_directory import set_up_app
from .environment import READY_FILE, get_python_executable
from .studies import get_study_patterns, warn_about_unlisted_studies

_ASGI_MODULE = "leanseg.bundle.adapters.monai_label.asgi"


def serve_bundles(
    bundles: Sequence[str],
    studies: Path,
    app: Path,
    environment: Path,
    host: str,
    port: int,
    untrained: bool = False,
    structures: str | Sequence[str] = (),
) -> None:
    """Replace the current process with a MONAI Label server. On Windows, run the server and wait until it exits.

    Args:
        bundles: bundle names, directories or zip files, or ``auto``.
        studies: the directory of images to annotate.
        app: the app directory, which holds the copies of the bundles that retraining changes.
        environment: the virtual environment that :func:`install_monai_label` created.
        host: the address to listen on.
        port: the port to listen on.
        untrained: whether new copies of the bundles start without weights.
        structures: the segment names to offer, as a sequence or separated by commas.
    """
    if not (environment / READY_FILE).exists():
        raise InputError(f"MONAI Label is not installed in {environment}. Run 'leanseg label --install' once.")
    if not studies.is_dir():
        raise InputError(f"{studies}: --studies must be a directory of images.")
    template = environment / "monailabel" / "sample-apps" / "monaibundle"
    names = set_up_app(bundles, app, template, untrained, structures, studies)
    warn_about_unlisted_studies(studies)
    options = {"models": ",".join(names), "zoo_source": "local", "sam2": "false"}
    command = [get_python_executable(environment), "-m", "monailabel.main", "start_server"]
    command += ["--host", host, "--port", str(port), "--app", str(app.absolute()), "--studies", str(studies.absolute())]
    command += [argument for name, value in options.items() for argument in ("--conf", name, value)]
    handler = "handle_loopback_request" if host in ("127.0.0.1", "localhost") else "handle_request"
    command += ["--uvicorn_app", f"{_ASGI_MODULE}:{handler}"]
    variables = {
        "MONAI_LABEL_DATASTORE_FILE_EXT": json.dumps(get_study_patterns(studies)),
        **os.environ,
        "MONAI_LABEL_TRACKING_ENABLED": "false",
    }
    if python_path := variables.get("PYTHONPATH"):  # the server has another working directory
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, python_path.split(os.pathsep)))
    logger.info(f"Serving {', '.join(names)} at http://{host}:{port}. Retrained weights are kept in {app / 'model'}.")
    sys.stdout.flush()
    # MONAI Label takes a study's ID for a path if the working directory has an entry of that name.
    (app / "logs").mkdir(exist_ok=True)
    with contextlib.chdir(app / "logs"):
        if os.name != "nt":  # on Windows, exec would return to the prompt while the server runs
            os.execve(command[0], command, variables)
        exit_status = subprocess.run(command, env=variables).returncode
    if exit_status:
        raise InputError(f"MONAI Label exited with status {exit_status}. Its messages are above.")
