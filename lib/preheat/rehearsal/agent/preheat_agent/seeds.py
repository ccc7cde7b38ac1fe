"""Gives the two passes whose gradients are compared the same random numbers, for a job that seeds nothing itself.

The other passes stay unseeded, so a job whose shapes are drawn at random still meets new ones in its proof.
"""

import zlib
from types import ModuleType

from preheat_agent import imports, settings


def install() -> None:
    seed = zlib.crc32(settings.RANK_FOLDER.encode(errors="replace"))  # differs between ranks, and between runs

    def seed_torch(torch: ModuleType) -> None:
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)  # takes effect when the job first uses CUDA

    imports.after("torch", seed_torch)
    for name in ("random", "numpy.random"):
        imports.after(name, lambda module: module.seed(seed))
