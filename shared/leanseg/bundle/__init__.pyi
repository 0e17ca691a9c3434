from .adapters.inference import Evaluate, Infer, load_inference_entry
from .adapters.runner import Train
from .adapters.serving import LoadScand, PlanInferer, load_network
from .files import load_predictor

__all__ = [
    "Evaluate",
    "Infer",
    "LoadScand",
    "PlanInferer",
    "Train",
    "load_inference_entry",
    "load_network",
    "load_predictor",
]
