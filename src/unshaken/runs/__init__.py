"""Run folders: their settings, their files, and the models in them."""

from unshaken.runs.config import Config, read_config
from unshaken.runs.folder import RunFolder, RunInfo, is_run
from unshaken.runs.loading import load

__all__ = ["Config", "RunFolder", "RunInfo", "is_run", "load", "read_config"]
