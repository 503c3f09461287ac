"""Reading a folder of JPEG files: time and memory as it grows, beside torchvision's ImageFolder.

One epoch of `unshaken train` runs in a process of its own. "Waiting" is the share of that epoch
spent outside the training steps. The peer only loads, with one worker for each thread.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import arguments, load, table, timed
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

import unshaken
from unshaken.training import api, loop

SIDE, PEER_IMAGES = 64, 10_000


def write_folder(folder, count, data):
    """CIFAR-10's pictures, enlarged to mixed sizes. Beyond the first 10,000, they are links."""
    images, labels = load(data, "cifar10", "test")
    for number in range(count):
        path = folder / str(int(labels[number % len(labels)])) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= len(labels):
            path.hardlink_to(path.with_stem(str(number % len(labels))))
        else:
            picture = Image.fromarray((images[number] * 255).byte().permute(1, 2, 0).numpy())
            picture.resize((160 + number % 40, 120 + number % 30)).save(path)


def one_epoch(folder):
    spent = {}

    def clock(owner, name):
        function = getattr(owner, name)

        def wrapper(*args, **kwargs):
            result, seconds = timed(function, *args, **kwargs)
            spent[name] = spent.get(name, 0) + seconds
            return result

        setattr(owner, name, wrapper)

    for place in (api, "make_plan"), (loop.Loop, "_train_epoch"), (unshaken.Trainer, "step"):
        clock(*place)
    unshaken.train(None, folder, eps="4/255", epochs=1, image_size=SIDE, progress=False)
    print(json.dumps(spent | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))


def peer_rate(folder, threads):
    steps = v2.Compose([v2.Resize(SIDE), v2.CenterCrop(SIDE), v2.PILToTensor()])
    data = torch.utils.data.Subset(datasets.ImageFolder(folder, steps), range(PEER_IMAGES))
    start = time.perf_counter()
    count = sum(len(y) for _, y in torch.utils.data.DataLoader(data, 128, num_workers=threads))
    return count / (time.perf_counter() - start)


def main():
    args = arguments(__doc__, counts=[10_000, 100_000], child="")
    if args.child:
        return one_epoch(args.child)
    row = table(
        "Images", "Reading, s", "Against the peer", "Epoch, s", "Waiting", "Peak memory, MB"
    )
    for count in args.counts:
        with tempfile.TemporaryDirectory() as folder:
            write_folder(Path(folder), count, args.data)
            line = [sys.executable, __file__, "--threads", str(args.threads), "--child", folder]
            ours = json.loads(subprocess.check_output(line).splitlines()[-1])
            ratio = count / ours["make_plan"] / peer_rate(folder, args.threads)
        epoch = ours["_train_epoch"]
        cells = f"{ours['make_plan']:.1f}", f"{ratio:.2f}", f"{epoch:.0f}"
        row(f"{count:,}", *cells, f"{1 - ours['step'] / epoch:.1%}", f"{ours['peak']:.0f}")
    return None


if __name__ == "__main__":
    main()
