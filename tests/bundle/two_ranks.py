"""A script for torchrun that trains every method and saves each rank's final state."""

import logging
import sys
from pathlib import Path

import torch

from leanseg.engine.training import distributed
from tests.helpers import METHODS, PHANTOMS, train_briefly

data, output = map(Path, sys.argv[1:])
logging.basicConfig(stream=sys.stdout)
logging.getLogger("leanseg").setLevel(logging.INFO)
with distributed.init_process_group(torch.device("cpu")):
    for name in METHODS:
        trainer = train_briefly(name, data / PHANTOMS[name], output / name, max_steps=4)
        result = {"state": trainer.method.state_dict(), "loss": trainer.state.output[0]["loss"], "step": trainer.step}
        torch.save(result, output / f"{name}.{distributed.get_rank()}.pt")
