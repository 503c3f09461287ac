"""Run folders: their settings, their files, and the models in them."""

from unshaken.runs.config import Config, read_config
from unshaken.runs.folder import Facts, RunFolder, is_run
from unshaken.runs.loading import load

__all__ = ["Config", "Facts", "RunFolder", "is_run", "load", "read_config"]
