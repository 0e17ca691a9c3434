"""Install MONAI Label in its own virtual environment."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

from ...errors import InputError, logger

# MONAI Label's declared requirements cannot be installed: they name a package without a wheel and pin NumPy 1.
_NO_DEPS_REQUIREMENTS = ("monailabel==0.8.5", "pydicom-seg==0.4.1")
_REQUIREMENTS = """
    bcrypt cachetools dicomweb-client<0.60 einops expiring_dict expiringdict fastapi girder-client google-auth httpx
    itk jsonschema passlib psutil pydantic-settings pydicom==2.4.4 pyjwt pynetdicom<3 pynrrd python-dotenv
    python-multipart requests requests-toolbelt schedule scikit-learn shapely timeloop uvicorn watchdog
""".split()  # noqa: SIM905
# MONAI Label imports two names from torchvision that its bundle app never calls. PyPI's torchvision needs the CUDA
# libraries of PyTorch, so it cannot be imported beside a CPU build.
_TORCHVISION_UTILS = "make_grid = save_image = None\n"
READY_FILE = "leanseg-ready"


def get_default_environment() -> Path:
    """Return the default directory of MONAI Label's virtual environment."""
    parent = Path(sys.prefix) if sys.prefix != sys.base_prefix else Path.home() / ".leanseg"
    return parent / "monailabel-env"


def install_monai_label(environment: Path) -> None:
    """Install MONAI Label in a virtual environment that inherits the current one's packages, PyTorch included.

    Args:
        environment: a new or empty directory, or an earlier installation.
    """
    if environment.exists() and any(environment.iterdir()) and not (environment / "pyvenv.cfg").is_file():
        raise InputError(f"{environment}: is not empty. Choose another directory for --env.")
    venv.create(environment, with_pip=True, symlinks=os.name != "nt")
    python = get_python_executable(environment)
    command = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    site_packages = Path(subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip())
    parent_paths = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    (site_packages / "leanseg-parent.pth").write_text(
        "".join(f"import site; site.addsitedir({path!a})\n" for path in parent_paths)
    )
    for arguments in (_REQUIREMENTS, ("--no-deps", *_NO_DEPS_REQUIREMENTS)):
        if subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *arguments]).returncode:
            raise InputError(f"pip could not install MONAI Label into {environment}. Its messages are above.")
    if subprocess.run([python, "-c", "import torchvision.utils"], capture_output=True).returncode:
        (site_packages / "torchvision").mkdir(exist_ok=True)
        (site_packages / "torchvision" / "__init__.py").touch()
        (site_packages / "torchvision" / "utils.py").write_text(_TORCHVISION_UTILS)
    (environment / READY_FILE).touch()
    logger.info(f"Installed MONAI Label in {environment}.")


def get_python_executable(environment: Path) -> str:
    """Return the absolute path of the interpreter in the virtual environment ``environment``."""
    return str(environment.absolute() / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
