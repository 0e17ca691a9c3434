"""The MONAI Label app that ``leanseg label`` starts. Only MONAI Label's environment can import this module."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.tasks.activelearning.first import First
from monailabel.tasks.activelearning.random import Random
from monailabel.tasks.infer.bundle import BundleInferTask
from monailabel.tasks.train.bundle import BundleTrainTask

from .... import __version__
from ....data.labels.schema import normalize_name
from ....engine.devices import choose_device
from ....engine.inference.predictor import Predictor
from ...annotation import AnnotationTask
from ...files import WEIGHTS, load_plan, load_predictor
from .datastore import PROPOSAL_KEY
from .next_sample import StudySelector


class _TrainTask(BundleTrainTask):
    def config(self) -> dict[str, Any]:
        options = super().config() | {"multi_gpu": False}  # the bundles have no multi_gpu_train config
        del options["pretrained"]  # MONAI Label fails if it is false
        # The Slicer module takes the first element of every list, so none may be empty.
        return options | {"model_filename": options["model_filename"] or [Path(WEIGHTS).name]}


class _SuggestStrategy(Strategy):
    def __init__(self, app: "AnnotationApp") -> None:
        super().__init__("The ranking of 'leanseg suggest': by diversity and, with a model, by uncertainty")
        self._app = app
        self._selector: StudySelector | None = None  # the training process also creates the app, but needs no encoder

    def __call__(self, request: Mapping[str, Any], datastore: Datastore) -> dict[str, Any] | None:
        self._selector = self._selector or StudySelector(str(choose_device("auto")))
        images = {name: Path(datastore.get_image_uri(name)) for name in datastore.list_images()}
        return self._selector.select_study(images, datastore.get_labeled_images(), self._app.get_ranking_predictor())


class AnnotationApp(MONAILabelApp):
    """Serves the bundles that ``conf["models"]`` names, each with the weights that it currently has."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self._roots = {name: Path(app_dir, "model", name) for name in conf["models"].split(",")}
        self._structures = [name for root in self._roots.values() for name in AnnotationTask.load(root).structures]
        self._weight_times: dict[str, int] = {}
        self._predictor: Predictor | None = None
        super().__init__(app_dir, studies, conf, "leanseg", "Segmentation from few labels", __version__)

    def init_trainers(self) -> dict[str, BundleTrainTask]:
        return {name: _TrainTask(str(root), self.conf) for name, root in self._roots.items()}

    def init_strategies(self) -> dict[str, Strategy]:
        return {"suggest": _SuggestStrategy(self), "random": Random(), "first": First()}

    def on_init_complete(self) -> None:
        self._reload_changed_models()
        super().on_init_complete()

    def info(self) -> dict[str, Any]:
        self._reload_changed_models()
        info = super().info()
        return info | {"labels": list(dict.fromkeys([*self._structures, *info["labels"]]))}

    def infer(self, request: dict[str, Any], datastore: Datastore | None = None) -> dict[str, Any]:
        self._reload_changed_models()
        name, image_id = request.get("model"), request.get("image")
        if name not in self._roots:
            raise HTTPException(404, f"There is no model '{name}'. This server has {', '.join(self._roots)}.")
        if name not in self._infers:
            raise HTTPException(409, f"{name} has not been trained yet. Submit a label, then press Train.")
        result = super().infer(request, datastore)
        if image_id in self.datastore().get_unlabeled_images():
            self.datastore().update_image_info(image_id, {PROPOSAL_KEY: True})
        return result

    def get_ranking_predictor(self) -> Predictor | None:
        """Return the served model, or ``None`` if it has no weights or if several bundles are served."""
        self._reload_changed_models()
        if self._predictor is None and len(self._roots) == len(self._infers) == 1:
            self._predictor = load_predictor(next(iter(self._roots.values())))
        return self._predictor

    def _reload_changed_models(self) -> None:
        for name, root in self._roots.items():
            weight_time = None
            with suppress(FileNotFoundError):
                weight_time = (root / WEIGHTS).stat().st_mtime_ns
            if weight_time is None or weight_time == self._weight_times.get(name):
                continue
            task = BundleInferTask(str(root), self.conf)
            # MONAI Label lowercases the names, but Slicer matches a proposal to the offered segments by exact name.
            spellings = {normalize_name(structure): structure for structure in self._structures}
            task.labels = {
                spellings.get(normalize_name(class_name), class_name.lower()): index
                for index, class_name in enumerate(load_plan(root).classes.names)
                if index
            }
            self._infers[name], self._weight_times[name], self._predictor = task, weight_time, None
