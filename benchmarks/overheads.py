"""Where the time of `unshaken train` goes, on the sample and on the full data sets."""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from common import BUDGETS, arguments, table, timed

from unshaken import jobs
from unshaken.methods.parts import watchdog
from unshaken.progress import Display
from unshaken.training import api, loop, validation

PHASES = {
    "Loading and checks": (api, "make_plan"),
    "Audits": (watchdog, "audit"),
    "Validation": (validation.Validator, "_score"),
    "Checkpoints": (loop.Loop, "_save"),
    "Verdict": (jobs, "evaluate"),
    "Report": (jobs, "report"),
}
spent = Counter()


def clocked(phase, function):
    def wrapper(*args, **kwargs):
        result, seconds = timed(function, *args, **kwargs)
        spent[phase] += seconds
        return result

    return wrapper


def main():
    args = arguments(__doc__, sets=["sample"])
    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, clocked(phase, getattr(owner, name)))
    for line in "--help", "list":
        command = [sys.executable, "-m", "unshaken", line]
        print(f"unshaken {line}: {timed(subprocess.run, command, capture_output=True)[1]:.2f} s")
    row = table("Data", "Clean", "Robust", "Seconds in all", *PHASES)
    for name in args.sets:
        spent.clear()
        data = (
            {"data": str(args.data / f"{name}.npz"), "eps": BUDGETS[name]}
            if name in BUDGETS
            else {}
        )
        with tempfile.TemporaryDirectory() as folder:
            flags = data | {"out": Path(folder, "run")}
            result, seconds = timed(jobs.train_and_evaluate, None, flags, Display(False))
        scores = (f"{share:.1%}" for share in (result.clean_accuracy, result.robust_accuracy))
        row(name, *scores, f"{seconds:.0f}", *(f"{spent[phase]:.1f}" for phase in PHASES))


if __name__ == "__main__":
    main()
