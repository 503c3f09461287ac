"""Read and write run folders, and open the models in them or anywhere else."""

from unshaken.runs.config_file import read_config
from unshaken.runs.folder import RunFolder, RunInfo, is_run
from unshaken.runs.loaded_model import LoadedModel
from unshaken.runs.loading import load

__all__ = ["LoadedModel", "RunFolder", "RunInfo", "is_run", "load", "read_config"]
