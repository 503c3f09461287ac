"""A model gets the same verdict in whichever form it ships."""

import json
import shlex
from functools import partial
from html import unescape
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from onnxruntime import quantization
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import transforms
from toys import Around, codes, patterns, same_weights, save_folder, tiny_cnn

import unshaken
from unshaken import InputError
from unshaken.data import Resize
from unshaken.models import ModelSpec, onnx_operators

pytestmark = pytest.mark.filterwarnings("ignore")
EPS = 0.1


def as_onnx(model, example, file="m.onnx", dynamic=True, **options):
    axes = {"dynamic_axes": {"x": {0: "n"}}} if dynamic else {}
    torch.onnx.export(model, (example,), file, input_names=["x"], dynamo=False, **axes, **options)
    return file


def as_program(model, example, **options):
    torch.export.save(torch.export.export(model, (example,), **options), "m.pt2")
    return "m.pt2"


def as_script(scripted):
    scripted.save("m.pt")
    return "m.pt"


def with_features(model, pack):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = model[:-1], model[-1]

        def forward(self, x):
            features = self.body(x)
            return pack(self.head(features), nn.functional.normalize(features[:, :4]))

    return Both().eval()


FORMS = {
    "onnx": lambda model, x: as_onnx(model, x),
    "our onnx": lambda model, x: unshaken.export(model, "m.onnx", image_size=8),
    "onnx of one image": lambda model, x: as_onnx(model, x[:1], dynamic=False),
    "onnx of bytes, channels last, with softmax": lambda model, x: as_onnx(
        Around(model, lambda x: x.permute(0, 3, 1, 2) / 255, lambda z: (30 * z).softmax(1)),
        (x * 255).byte().permute(0, 2, 3, 1),
    ),
    "onnx with features": lambda model, x: as_onnx(with_features(model, lambda z, f: (f, z)), x),
    "traced": lambda model, x: as_script(torch.jit.trace(model, x)),
    "frozen": lambda model, x: as_script(torch.jit.freeze(torch.jit.script(model))),
    "fixed batch": lambda model, x: as_program(model, x[:7]),
    "largest batch": lambda model, x: as_program(
        model, x[:4], dynamic_shapes=({0: torch.export.Dim("n", min=3, max=50)},)
    ),
    "exported module": lambda model, x: torch.export.load(as_program(model, x[:7])).module(),
    "inside another": lambda model, x: nn.Sequential(torch.export.export(model, (x[:7],)).module()),
    "logits first": lambda model, _: with_features(model, lambda z, f: (z, f)),
    "logits last": lambda model, _: with_features(model, lambda z, f: [f, None, z]),
    "dict": lambda model, _: with_features(model, lambda z, f: {"embedding": f, "out": z}),
    "auxiliary": lambda model, _: with_features(model, lambda z, f: {"aux": -z, "out": z}),
    "program": lambda model, x: torch.export.export(model, (x[:7],)),
    "onnx that squeezes": lambda model, x: as_onnx(
        Around(model, after=torch.squeeze), x[:1], dynamic=False
    ),
    "onnx with its top classes": lambda model, x: as_onnx(
        Around(model, after=lambda z: (*z.topk(3), z)), x
    ),
    "function": lambda model, _: lambda x: model(x),
    "function of arrays": lambda model, _: (
        lambda x: model(torch.from_numpy(np.asarray(x))).detach().numpy()
    ),
}


@pytest.fixture(scope="module")
def expected(victim):
    return unshaken.evaluate(victim[0], victim[1:], eps=26 / 255, first=48)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gets_the_modules_verdict(form, victim, expected):
    model, images, labels = victim
    shipped = FORMS[form](model, images)
    result = unshaken.evaluate(shipped, (images, labels), eps=26 / 255, first=48, trust=True)
    assert torch.equal(result.predictions, expected.predictions)
    assert torch.equal(result.robust, expected.robust) and 0 < result.robust.sum() < 40
    assert "no-gradient" not in codes(result)


def test_a_function_leaves_its_module_as_it_was():
    model, data = tiny_cnn().train(), patterns(20)
    result = unshaken.evaluate(partial(nn.Module.__call__, model), data, eps=0.01, suite="quick")
    assert model.training and same_weights(model, tiny_cnn())
    assert torch.equal(result.predictions, model.eval()(data[0]).argmax(1))
    with pytest.raises(InputError, match="nothing to train"):
        unshaken.train(lambda x: model(x), data, eps=0.01)


def test_a_function_can_be_named(command, npz):
    Path("own.py").write_text("def scores(images):\n    return images.flatten(1)[:, :10]\n")
    code, out, _ = command("eval own.py:scores --data toy.npz --eps 0 --json")
    images = torch.from_numpy(np.load(npz)["x_test"])
    assert (
        code == 0 and json.loads(out)["predictions"] == images.flatten(1)[:, :10].argmax(1).tolist()
    )


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.colour, self.kind = tiny_cnn(3), tiny_cnn(10)

    def forward(self, x):
        return self.colour(x), self.kind(x)


def test_outputs_that_could_each_be_the_logits_need_a_choice():
    model, data = TwoHeads().eval(), patterns(60)
    with pytest.raises(InputError, match="0 with 3 columns, 1 with 10 columns"):
        unshaken.evaluate(model, data, eps=0.01)
    result = unshaken.evaluate(model, data, eps=0.0, output=1)
    assert torch.equal(result.predictions, model(data[0])[1].argmax(1))
    run = unshaken.train(model, data, eps=0.01, epochs=2, output=1, out="run")
    assert_close(unshaken.load("run", model=model)(data[0]), run.model(data[0]))


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda model: torch.jit.script(model).save("m.pt"), "TorchScript model, can run code"),
        (lambda model: torch.save(model.state_dict(), "m.pt"), "checkpoint. It holds no network"),
        (lambda model: Path("m.pt").write_bytes(b"\0\0\0\0TFL3"), "TensorFlow Lite"),
    ],
)
def test_a_model_file_is_refused_by_its_kind(save, message):
    save(tiny_cnn())
    with pytest.raises(InputError, match=message):
        unshaken.evaluate("m.pt", patterns(4), eps=EPS)


NETWORKS = {
    "resnet": lambda: timm.create_model("test_resnet"),
    "efficientnet": lambda: timm.create_model("test_efficientnet_gn"),
    "convnext": lambda: timm.create_model("test_convnext"),
    "vit": lambda: timm.create_model("test_vit", img_size=32),
    "shufflenet": torchvision.models.shufflenet_v2_x0_5,
    "squeezenet": torchvision.models.squeezenet1_1,
    "padded": lambda: nn.Sequential(
        *(nn.ReflectionPad2d(1), nn.Conv2d(3, 4, 4, padding="same"), nn.PReLU(4)),
        *(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.Hardswish(), nn.ReLU6()),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Flatten(), nn.Linear(4 * 34**2, 5)),
    ),
}


@pytest.mark.parametrize("opset", [12, 20])
@pytest.mark.parametrize("name", NETWORKS)
def test_an_onnx_graph_has_its_networks_gradient(name, opset):
    network, images = NETWORKS[name]().eval(), torch.rand(3, 3, 32, 32, requires_grad=True)
    file = as_onnx(network, images[:2].detach(), opset_version=max(opset, 14 * (name == "vit")))
    model = ModelSpec(file).as_saved((3, 32, 32))
    ours, theirs = (torch.autograd.grad(m(images).square().sum(), images) for m in (model, network))
    assert (ours[0] - theirs[0]).norm() < 2e-3 * theirs[0].norm()


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.batches = iter([{"x": images.numpy()}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("how", ["dynamic", "QDQ", "QOperator"])
def test_a_quantised_onnx_file_is_attacked_by_gradient_and_judged_by_its_runtime(
    how, victim, expected
):
    model, images, labels = victim
    as_onnx(model, images)
    unsigned = {"weight_type": quantization.QuantType.QUInt8}
    if how == "dynamic":
        quantization.quantize_dynamic("m.onnx", "q.onnx", **unsigned)
    else:
        form = {"quant_format": quantization.QuantFormat[how], "per_channel": True}
        form["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static("m.onnx", "q.onnx", Calibration(images), **form, **unsigned)
    result = unshaken.evaluate("q.onnx", (images, labels), eps=26 / 255, first=48)
    session = onnxruntime.InferenceSession("q.onnx")
    answers = [session.run(None, {"x": x[None].numpy()})[0].argmax() for x in result.adversarial]
    assert answers == result.adversarial_predictions.tolist()
    assert "no-gradient" not in codes(result) and result.robust.sum() <= expected.robust.sum() + 1


@pytest.mark.parametrize(("relu", "cause"), [(None, "translation: Relu"), (torch.neg, "are off")])
def test_a_graph_that_cannot_be_translated_is_still_judged(relu, cause, victim, monkeypatch):
    model, images, labels = victim
    monkeypatch.setitem(onnx_operators.OPERATORS, "Relu", relu)
    if relu is None:
        del onnx_operators.OPERATORS["Relu"]
    result = unshaken.evaluate(as_onnx(model, images), (images, labels), eps=0.0)
    assert torch.equal(result.predictions, model(images).argmax(1))
    assert any(each.code == "no-gradient" and cause in each for each in result.findings)


@pytest.fixture
def photos():
    """Noise in several sizes, one of which is the model's own."""
    sizes = [(41, 57), (63, 38), (16, 16), (25, 40), (300, 211)]
    for number, size in enumerate(sizes):
        Path("photos", str(number % 2)).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{number % 2}/{number}.jpg")
    return sorted(Path("photos").glob("*/*"))


def audited(model=None, **options):
    model = model or tiny_cnn(2, (3, 16, 16)).eval()
    return unshaken.evaluate(model, "photos", eps=0.0, **options).adversarial


BICUBIC = transforms.InterpolationMode.BICUBIC


@pytest.mark.parametrize(
    ("stated", "steps"),
    [
        ({"resize": 19, "crop": 16}, [transforms.Resize(19), transforms.CenterCrop(16)]),
        ({"resize": "16x16", "interpolation": "bicubic"}, [transforms.Resize((16, 16), BICUBIC)]),
        (
            {"resize": (20, 23), "crop": 16},
            [transforms.Resize((20, 23)), transforms.CenterCrop(16)],
        ),
        ({"crop": 16}, [transforms.CenterCrop(16)]),
    ],
)
def test_a_stated_pipeline_is_followed_to_the_pixel(stated, steps, photos):
    theirs = transforms.Compose([*steps, transforms.ToTensor()])
    assert torch.equal(audited(**stated), torch.stack([theirs(Image.open(f)) for f in photos]))


def test_opencvs_resize_samples_without_blurring(photos):
    def bilinear(pixels, axis):
        at = ((np.arange(16) + 0.5) * pixels.shape[axis] / 16 - 0.5).clip(0)
        return np.apply_along_axis(lambda v: np.interp(at, np.arange(len(v)), v), axis, pixels)

    theirs = [bilinear(bilinear(np.asarray(Image.open(f)), 0), 1) for f in photos]
    ours = audited(resize="16x16", resize_library="opencv").permute(0, 2, 3, 1) * 255
    assert np.abs(ours.numpy() - theirs).max() < 0.51


def test_a_run_and_its_export_keep_a_stated_pipeline(photos):
    stated = {"resize": 19, "crop": 16, "interpolation": "bicubic"}
    unshaken.train("small-cnn", "photos", val=2, eps=0.01, epochs=1, out="run", **stated)
    assert torch.equal(audited(unshaken.export("run", "m.onnx")), audited(**stated))


@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"kept": 0.875, "library": "pillow", "interpolation": "bicubic"},
        {"kept": 0.9, "library": "torch", "size_rounding": "nearest", "corner_rounding": "down"},
        {"stretch": True, "shares": (0.8, 0.7), "library": "pillow", "skips_right_size": False},
        {"channels": 1},
    ],
)
def test_the_manuals_serving_code_gives_the_audited_pixels(steps, photos):
    resize = Resize(**{"size": 16, "channels": 3} | steps)
    model = tiny_cnn(2, (resize.channels, 16, 16)).eval()
    unshaken.export(unshaken.models.Preprocessing(resize=resize).attach(model), "model.onnx")
    page = (Path(__file__).parent.parent / "docs/serving.md").read_text("utf-8")
    exec(page.split("```python")[1].split("```")[0], scope := {})
    served = np.stack([scope["pixels_of"](file) for file in photos])
    assert np.array_equal(served, audited("model.onnx").numpy())
    assert [*map(scope["classify"], photos)] == [p.name for p in unshaken.predict(model, photos)]


def test_a_reports_command_repeats_its_verdict(victim, command):
    model, images, labels = victim
    save_folder("it's data", images[:40], labels[:40])
    Path("net.py").write_text("from toys import tiny_cnn as build")
    torch.save(model.state_dict(), "w.pt")
    options = {"weights": "w.pt", "mean": 0.01, "std": 1, "resize": 9, "crop": 8, "seed": 3}
    suite = ["quick", unshaken.attacks.Gama(steps=3, drops=(0.1, 0.5))]
    first = unshaken.evaluate(
        "net.py:build", "it's data", eps=["4/255", 0.1], suite=suite, limit=30, out="a", **options
    )
    page = unescape(unshaken.report("a").read_text("utf-8"))
    line = next(line for line in page.split("<pre>") if line.startswith("unshaken eval"))
    code, out, _ = command([*shlex.split(line.split("</pre>")[0])[1:], "--json"])
    again = json.loads(out)
    assert code == 0 and again["margin"] == first.margin.tolist()
    assert again["arguments"] == first.to_dict()["arguments"]
    broken = Path(first.data["files"][first.gallery["index"][0]])
    for text in first.date, first.model["weights"]["sha256"], f"{broken.parent.name}/{broken.name}":
        assert text in page
