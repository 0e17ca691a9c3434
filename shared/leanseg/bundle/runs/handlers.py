"""Connect the handlers and the patch transforms of a config to a training run."""

from collections.abc import Callable
from typing import Any

from ignite.metrics import Metric
from monai.engines import Evaluator
from monai.handlers import LrScheduleHandler, TensorBoardImageHandler
from monai.transforms import Compose

from ...engine import Optimizer, Trainer
from ...errors import InputError
from ..config.entries import get_entry, split_id
from ..config.parsing import Config

VALIDATION_METRIC = "val_mean_dice"


class DeferredEvents:
    """Stands for ``@train#trainer`` before the trainer exists, and is later attached to it like a handler."""

    def __init__(self) -> None:
        self._registrations: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def add_event_handler(self, *args: Any, **kwargs: Any) -> None:
        """Take the arguments of ignite's ``Engine.add_event_handler``."""
        self._registrations.append((args, kwargs))

    def attach(self, trainer: Trainer) -> None:
        """Register the deferred event handlers on ``trainer``."""
        for args, kwargs in self._registrations:
            trainer.add_event_handler(*args, **kwargs)


class ValidationEvaluator(Evaluator):
    """An engine that runs one iteration per validation, and reports the score as the metric ``val_mean_dice``."""

    def __init__(self, trainer: Trainer, compute_score: Callable[[], float]) -> None:
        super().__init__(trainer.device, [None], epoch_length=1, decollate=False)
        self.logger.setLevel(trainer.logger.level)
        self.state.key_metric_name = VALIDATION_METRIC
        self._compute_score = compute_score

    def validate(self) -> float:
        """Run the engine once, and return the score."""
        self.run(self.state.epoch + 1)
        return self.state.metrics[VALIDATION_METRIC]

    def _iteration(self, engine: Any, batchdata: Any) -> list[dict[str, float]]:
        score = self.state.metrics[VALIDATION_METRIC] = self._compute_score()
        if score > self.state.best_metric:
            self.state.best_metric, self.state.best_metric_epoch = score, self.state.epoch
        return [{VALIDATION_METRIC: score}]


def build_patch_transform(config: Config) -> Compose | None:
    """Return the entry ``train#transforms``, which is one dictionary transform or a list of them."""
    return Compose(config.build("train#transforms")) if get_entry(config.entries, ["train", "transforms"]) else None


def attach_handlers(config: Config, trainer: Trainer, evaluator: ValidationEvaluator | None) -> None:
    """Attach ``train#handlers`` to ``trainer``, and ``validate#handlers`` to ``evaluator``.

    In their arguments, ``@network``, ``@optimizer`` and ``@train#trainer`` are the objects of this run.
    """
    objects = {"network": trainer.network, "optimizer": trainer.optimizer, "train#trainer": trainer}
    for entry_id, engine in (("train#handlers", trainer), ("validate#handlers", evaluator)):
        if not get_entry(config.entries, split_id(entry_id)):
            continue
        if engine is None:
            raise InputError(
                f"Setting {entry_id}: this run has no validation cases. Give --validation_fraction, or remove it."
            )
        handlers = config.build(entry_id, objects)
        for handler in handlers if isinstance(handlers, list) else [handlers]:
            if reason := _explain_unsupported_handler(handler, trainer):
                raise InputError(f"Setting {entry_id}: {type(handler).__name__} is not supported: {reason}.")
            handler.attach(engine)


def _explain_unsupported_handler(handler: Any, trainer: Trainer) -> str | None:
    if not hasattr(handler, "attach"):
        return "a handler needs the method attach(engine)"
    if isinstance(handler, Metric | TensorBoardImageHandler):
        return "the engines output scalars only, not images or predictions. Use 'leanseg evaluate' for other metrics"
    if isinstance(handler, LrScheduleHandler):
        if isinstance(trainer.optimizer_config, Optimizer):
            return "leanseg.engine.Optimizer has its own schedule. Use a torch.optim optimizer"
        if trainer.method.stage(0)[0] != trainer.method.stage(1)[0]:
            return "this method creates a new optimizer for its second stage"
    return None
