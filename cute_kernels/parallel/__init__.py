"""Dispatch and combine across the ranks of a process group."""

from .expert_parallel import ExpertParallel
from .transport import RankDispatched

__all__ = ["ExpertParallel", "RankDispatched"]
