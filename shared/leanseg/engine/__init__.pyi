from .inference.prediction import Prediction
from .inference.predictor import Predictor
from .training.optimizer import Optimizer
from .training.trainer import Budget, Trainer

__all__ = ["Budget", "Optimizer", "Prediction", "Predictor", "Trainer"]
