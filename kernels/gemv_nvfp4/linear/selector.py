from .config import *
def heuristic(problem, device): return KernelConfig()
def candidates(problem, device): return [KernelConfig()]
