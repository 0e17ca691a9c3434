"""One module per paper, which defines the batches that it samples and the named losses of a batch."""

from .base import Method
from .capsules import Capsules
from .cscada import CSCADA
from .joint_loss import JointLoss
from .pairwise import Pairwise
from .prs2 import PRS2
from .supervised import Supervised

# A config can also name a method by its module, as leanseg.methods.<module>.<Class>, without an entry here.
__all__ = ["CSCADA", "PRS2", "Capsules", "JointLoss", "Method", "Pairwise", "Supervised"]
