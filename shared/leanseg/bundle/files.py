"""The paths of a bundle's files, and the functions that load its plan and weights."""

from pathlib import Path

from torch import nn

from ..data.planning.plan import Plan
from ..engine.devices import choose_device
from ..engine.inference.predictor import Predictor
from ..engine.weights import load_state_dict_strictly, load_tensors
from ..errors import InputError
from ..networks import build_network
from .archive import METADATA as METADATA
from .catalog import find_bundle

WEIGHTS = "models/model.pt"
RELEASED = "models/released.pt"
PLAN = "models/plan.json"
CARD = "docs/README.md"
RECORDS = "training"
"""The directory for every file that contains a patient identifier or a path: the split, the checkpoint and the logs."""
LEARNING_CURVE = f"{RECORDS}/learning_curve.png"

PlanAndNetwork = tuple[Plan, nn.Module]


def create_network(plan: Plan) -> nn.Module:
    """Return the network of ``plan`` with random weights."""
    if plan.network is None:
        raise InputError("The plan names no network.")
    return build_network(plan.network.model_dump(), plan.spatial_dims, plan.in_channels, len(plan.classes))


def load_plan(root: Path) -> Plan:
    """Return the plan of the trained bundle in the directory ``root``."""
    if not ((root / WEIGHTS).is_file() and (root / PLAN).is_file()):
        missing_file = PLAN if (root / WEIGHTS).is_file() else WEIGHTS
        raise InputError(
            f"{root}: this bundle has no trained weights ({missing_file} is missing). Train it, then use the bundle "
            "that training writes to its output directory."
        )
    return Plan.load(root / PLAN)


def load_plan_and_network(bundle: str | Path) -> PlanAndNetwork:
    """Return a bundle's plan and its trained network in evaluation mode. No config or code of the bundle is read.

    Args:
        bundle: a shipped bundle's name, a directory, a zip, or a ``.pt`` file in a bundle's ``models`` directory.
    """
    weights_path = Path(bundle).expanduser()
    if weights_path.suffix == ".pt" and weights_path.is_file():
        plan_path = weights_path.with_suffix(".json")
        plan = Plan.load(plan_path) if plan_path.is_file() else load_plan(weights_path.absolute().parents[1])
    else:
        root = find_bundle(bundle)
        plan, weights_path = load_plan(root), root / WEIGHTS
    network = create_network(plan)
    load_state_dict_strictly(network, load_tensors(weights_path), weights_path)
    return plan, network.eval()


def load_predictor(bundle: str | Path, device: str = "auto") -> Predictor:
    """Return a predictor, which takes a scan from ``leanseg.io.read_image``.

    Args:
        bundle: as for :func:`load_plan_and_network`.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
    """
    return Predictor(*load_plan_and_network(bundle), choose_device(device))
