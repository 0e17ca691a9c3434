from .commands.check import check_dataset
from .commands.compare import compare_methods
from .commands.evaluate import evaluate_model
from .commands.export import export_onnx
from .commands.model import Model, Segmentation, load_model
from .commands.pack import pack_bundle
from .commands.predict import predict_masks
from .commands.suggest import suggest_samples
from .commands.train import train_model
from .errors import InputError

__version__: str

__all__ = [
    "InputError",
    "Model",
    "Segmentation",
    "check_dataset",
    "compare_methods",
    "evaluate_model",
    "export_onnx",
    "load_model",
    "pack_bundle",
    "predict_masks",
    "suggest_samples",
    "train_model",
]
