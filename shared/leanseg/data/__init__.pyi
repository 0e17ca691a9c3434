from .discovery.cases import Case, Cases
from .discovery.find import find_cases
from .labels.schema import LabelSchema
from .planning.plan import Plan
from .planning.planner import Planner
from .sampling.pairs import RandSlicePairsd, SlicePairs

__all__ = ["Case", "Cases", "LabelSchema", "Plan", "Planner", "RandSlicePairsd", "SlicePairs", "find_cases"]
