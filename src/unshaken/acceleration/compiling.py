"""Use torch.compile with a persistent cache, and fall back to eager mode if it fails."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from unshaken.runtime.cache import cache_folder
from unshaken.runtime.network import Forward

BACKEND = "inductor"
CACHE = "TORCHINDUCTOR_CACHE_DIR"


def compiled(forward: Forward) -> Forward:
    # With PyTorch's own dropout, a compiled pass can be compared with a plain one.
    return torch.compile(forward, backend=BACKEND, dynamic=False, options={"fallback_random": True})


@contextmanager
def context(on_trial: bool) -> Iterator[None]:
    """Configure the compiler. This wraps every call, since any of them may compile a new pass.

    During the trial run a failure is raised, to be reported. Later, that pass just runs eagerly.
    """
    before = os.environ.get(CACHE)
    # PyTorch's own choice is in the temporary folder, which a restart empties.
    if before is None or before.startswith(str(Path(tempfile.gettempdir(), "torchinductor_"))):
        os.environ[CACHE] = str(cache_folder().absolute() / "compiled")  # compilers run elsewhere
    try:
        # Each kind of pass of each model counts against the limit, for the whole process.
        with torch._dynamo.config.patch(recompile_limit=256, suppress_errors=not on_trial):
            yield
    finally:
        os.environ.pop(CACHE, None)
        os.environ.update({} if before is None else {CACHE: before})
