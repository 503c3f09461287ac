"""A verdict is in true float32, whatever PyTorch's switches say, and leaves them as they were."""

import subprocess
import sys

SCRIPT = """
import os, torch
from torch import backends as b
from unshaken.runtime.precision import full_precision

KINDS = b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.matmul

def older(read):
    try:
        return read()
    except RuntimeError:
        return "unreadable"

def state():
    reads = lambda: b.cudnn.allow_tf32, torch.get_float32_matmul_precision
    return [*map(older, reads), *(kind.fp32_precision for kind in KINDS)]

for setting in [
    "pass",
    "b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "b.fp32_precision = 'tf32'; torch.set_float32_matmul_precision('high')",
    "b.cudnn.conv.fp32_precision = 'ieee'; b.cuda.matmul.fp32_precision = 'tf32'",
]:
    if not os.fork():  # the switches cannot be reset
        exec(setting)
        before = state()
        with full_precision():
            inside = state()
        assert not {"tf32", "bf16", True, "high", "medium"} & set(inside), (setting, inside)
        assert inside.count("unreadable") <= before.count("unreadable"), (setting, inside)
        assert state() == before, (setting, before, state())
        os._exit(0)
    assert os.wait()[1] == 0
"""


def test_every_way_of_asking_for_less_is_overridden_and_put_back():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
