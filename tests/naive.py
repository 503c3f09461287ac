"""Each published method, written straight from its equations. It imports nothing of unshaken.

Constants are the papers' own, with epochs stretched from the paper's length to the run's.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

BOUNDARY_PAPER = [
    *("at", "at-te", "at-te-bs", "at-te-cs", "at-te-xe-c", "mlcat-wp", "mlcat-wp-te"),
    *("mlcat-wp-te-bs", "mlcat-wp-te-cs", "mlcat-wp-xe-c", "mlcat-wp-xe-bs"),
]
NUAT_PAPER = ["nuat", "nuat-wa", "nuat2", "nuat2-wa", "nuat-hybrid"]
BASELINES = [
    *("clean", "fgsm", "r-fgsm", "fbf", "n-fgsm", "gat", "gat-wa"),
    *("trades", "trades-wa", "mart", "at-awp", "trades-awp", "rslad"),
]
METHODS = BOUNDARY_PAPER + NUAT_PAPER + BASELINES
ce = F.cross_entropy


def nuclear(p, q):
    return sum(torch.linalg.matrix_norm(part, "nuc") for part in (p - q).split(64)) / len(p)


def squared(p, q):
    return ((p.softmax(1) - q.softmax(1)) ** 2).sum(1).mean()


def kl(adversarial, clean):
    p = clean.softmax(1)
    return (p * (p.log() - adversarial.softmax(1).log())).sum(1)


def length(images):
    return images.flatten(1).norm(dim=1).view(-1, 1, 1, 1)


def layer_weights(model):
    return [m.weight for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]


class Naive:
    """For ten classes. After a step, `adversarial` and `boundary` hold its examples."""

    def __init__(self, name, model, eps, norm, epochs, batches, images, teacher=None):
        self.teacher = teacher
        self.name, self.model, self.eps, self.norm = name, model, eps, norm
        self.epochs, self.batches, self.total, self.t = epochs, batches, epochs * batches, 0
        decay = {"mart": 3.5e-3, "rslad": 2e-4}.get(name, 5e-4)
        self.sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=decay)
        self.averages = {}
        if name.endswith(("-wa", "hybrid")):
            self.averages[0.9998] = copy.deepcopy(model).eval()
        if name == "nuat2-wa":
            self.averages[0.99] = copy.deepcopy(model).eval()
        self.tables = [torch.zeros(images, 10, dtype=next(model.parameters()).dtype) for _ in "zz"]
        self.clean_losses = [[] for _ in range(epochs)]
        self.two_step_batches = 0
        self.adversarial = self.boundary = None

    def step(self, x, y, index):
        self.e, self.i = divmod(self.t, self.batches)
        self.sgd.param_groups[0]["lr"], self.sgd.param_groups[0]["momentum"] = self.schedule()
        self.shift = None
        if self.name in BOUNDARY_PAPER or self.name == "at-awp":
            loss = self.boundary_paper(x, y, index)
        elif self.name.startswith(("nuat", "gat")):
            loss = self.guided(x, y)
        elif self.name.startswith(("trades", "mart")):
            loss = self.trades_or_mart(x, y)
        elif self.name == "rslad":
            loss = self.rslad(x)
        else:
            loss = self.single_step(x, y)
        self.sgd.zero_grad()
        loss.backward()
        self.sgd.step()
        with torch.no_grad():
            for weight, v in zip(layer_weights(self.model), self.shift or [], strict=False):
                weight -= v
            for tau, average in self.averages.items():
                tau = max(0, min(tau, 1 - 8 / self.total))
                live = self.model.state_dict()
                for key, value in average.state_dict().items():
                    mixed = tau * value + (1 - tau) * live[key]
                    value.copy_(mixed if value.is_floating_point() else live[key])
        self.t += 1
        return loss.item()

    def paper_epoch(self, paper_epochs):
        return self.t * paper_epochs / self.total

    def schedule(self):
        def drops(lr, paper_epochs, *epochs):
            return lr / 10 ** sum(self.paper_epoch(paper_epochs) >= e for e in epochs), 0.9

        def cyc(peak, up, down, e):
            height = e / up if e < up else 1 - (e - up) / down
            return peak * height, 0.9 - 0.1 * height

        if self.name in ("nuat", "nuat2"):
            lr, momentum = cyc(0.1, 40, 50, min(self.paper_epoch(100), 80))
            return drops(lr, 100, 86, 91)[0], momentum
        if self.name in NUAT_PAPER:
            return cyc(0.1, 25, 75, self.paper_epoch(100))
        if self.name in ("fbf", "n-fgsm"):
            return cyc(0.2, 15, 15, self.paper_epoch(30))
        if self.name in ("trades", "trades-wa"):
            return drops(0.1, 110, 100, 105)
        if self.name == "rslad":
            return drops(0.1, 300, 215, 260, 285)
        if self.name == "mart":
            return drops(0.01, 120, 74, 89, 99)
        if self.name in BOUNDARY_PAPER or self.name.endswith("awp"):
            return drops(0.1, 200, 100, 150)
        return drops(0.1, 100, 71, 86)

    # The threat model

    def clip(self, u, x):
        if self.norm == "linf":
            return torch.min(torch.max(u, x - self.eps), x + self.eps).clamp(0, 1)
        return (x + (u - x) * (self.eps / length(u - x)).clamp(max=1)).clamp(0, 1)

    def uniform(self, x, radius):
        if self.norm == "linf":
            return torch.empty_like(x).uniform_(-radius, radius)
        depth = torch.rand(len(x), 1, 1, 1, dtype=x.dtype) ** (1 / x[0].numel())
        direction = torch.randn_like(x)
        return direction / length(direction) * depth * radius

    def bern(self, x, alpha):
        signs = 2 * torch.empty_like(x).bernoulli_(0.5) - 1
        return alpha * (signs if self.norm == "linf" else signs / length(signs))

    def ascend(self, model, loss, u, size):
        """One unclipped step, and the logits at its start."""
        u = u.detach().requires_grad_()
        logits = model(u)
        (g,) = torch.autograd.grad(loss(logits), u)
        return u.detach() + size * (g.sign() if self.norm == "linf" else g / length(g)), logits

    # The methods

    def single_step(self, x, y):
        def loss(logits):
            return ce(logits, y)

        model, eps = self.model.eval(), self.eps
        if self.name == "clean":
            return ce(model.train()(x), y)
        if self.name == "fgsm":
            u = self.clip(self.ascend(model, loss, x, eps)[0], x)
        elif self.name == "r-fgsm":
            u = self.clip(x + self.bern(x, eps / 2), x)
            u = self.clip(self.ascend(model, loss, u, eps / 2)[0], x)
        elif self.name == "fbf":
            u = self.clip(x + self.uniform(x, eps), x)
            u = self.clip(self.ascend(model.train(), loss, u, 1.25 * eps)[0], x)
        else:
            u = (x + self.uniform(x, 2 * eps)).clamp(0, 1)
            u = self.ascend(model.train(), loss, u, eps)[0].clamp(0, 1)
        self.adversarial = u
        return ce(model.train()(u), y)

    def boundary_paper(self, x, y, index):
        name, model = self.name, self.model.eval()
        n = (self.e + 1) * 200 / self.epochs
        ensembling = "-te" in name and n >= 90
        w = (30 if "wp" in name else 300) * math.exp(-5 * (1 - min(1, (n - 90) / 60)) ** 2)

        def remember(table, u):
            if not ensembling:
                return None
            table[index] = 0.9 * table[index] + 0.1 * model(u).softmax(1).detach()
            return table[index] / table[index].sum(1, keepdim=True)

        def total(logits, target):
            penalty = 0 if target is None else w * ((logits.softmax(1) - target) ** 2).mean()
            return ce(logits, y) + penalty

        z = remember(self.tables[0], x)
        u = self.clip(x + self.uniform(x, self.eps), x)
        boundary, found = x.clone(), torch.zeros(len(x), dtype=torch.bool)
        for _ in range(10):
            following, logits = self.ascend(model, lambda f: total(f, z), u, self.eps / 4)
            if name.endswith("bs"):
                new = (logits.argmax(1) != y) & ~found
                boundary[new], found = u[new], found | new
            u = self.clip(following, x)
        self.adversarial, helper, helper_z = u, None, None
        if name.endswith("bs"):
            boundary[~found] = u[~found]
            self.boundary, helper, helper_z = boundary, boundary, remember(self.tables[1], boundary)
        elif name.endswith(("cs", "xe-c")):
            helper, helper_z = x, z if name.endswith("cs") else None

        def small_losses(proxy):
            each = ce(proxy(u), y, reduction="none")
            return (each * (each < 1.5)).mean()

        if name == "at-awp":
            self.perturb(lambda proxy: ce(proxy(u), y), 0.01, rounds=1, per_tensor=True)
        elif "wp" in name:
            self.perturb(small_losses, 0.01, rounds=10, per_tensor=False)
        loss = total(model.train()(u), z)
        return loss if helper is None else loss + total(model(helper), helper_z)

    def perturb(self, loss, gamma, rounds, per_tensor):
        def norms(tensors):
            whole = torch.cat([t.flatten() for t in tensors]).norm()
            return [t.norm() if per_tensor else whole for t in tensors]

        theta = [weight.detach() for weight in layer_weights(self.model)]
        v = sums = [torch.zeros_like(weight) for weight in theta]
        for _ in range(rounds):
            proxy = copy.deepcopy(self.model).train()
            for weight, shift in zip(layer_weights(proxy), v, strict=True):
                weight.data += shift
            gradients = torch.autograd.grad(loss(proxy), layer_weights(proxy))
            sums = [a + b for a, b in zip(sums, gradients, strict=True)]
            parts = zip(sums, norms(theta), norms(sums), strict=True)
            v = [gamma * size * g / (g_size + 1e-20) for g, size, g_size in parts]
        for weight, shift in zip(theta, v, strict=True):
            weight += shift
        self.shift = v

    def guided(self, x, y):
        name, model, e = self.name, self.model, self.e * 100 / self.epochs
        distance = squared if name.startswith("gat") else nuclear
        if name.startswith("gat"):
            lam = 40 if e >= 86 else 10
        else:
            lam = 4.5 * min(e, 90) / 90 if name in ("nuat", "nuat2") else 4 * e / 100

        def step(net, u, reference=None):
            def loss(f):
                return ce(f, y) + (0 if reference is None else lam * distance(f, reference))

            return self.clip(self.ascend(net.eval(), loss, u, self.eps)[0], x)

        two_steps = name.startswith("nuat2")
        if not two_steps:
            r = model.train()(x).detach()
        if name == "nuat-hybrid":
            self.clean_losses[self.e] += ce(r, y, reduction="none").tolist()
            if self.e > 0 and self.paper_epoch(100) >= 25:
                before = self.clean_losses[self.e - 1]
                t = 0.7 + 0.3 * (self.paper_epoch(100) - 25) / 75
                two_steps = ce(r, y).item() / (sum(before) / len(before)) < t
                self.two_step_batches += two_steps
        u = self.clip(x + self.bern(x, self.eps / 2), x)
        if two_steps:
            first = self.averages[0.99] if name == "nuat2-wa" and self.e > 0 else model
            u = step(model, step(first, u, first.eval()(x).detach()))
        else:
            u = step(model, u, r if self.i % 2 else None)
        self.adversarial = u
        adversarial, clean = model.train()(u), model(x)
        return ce(clean, y) + lam * distance(adversarial, clean)

    def rslad(self, x):
        model, taught = self.model.eval(), self.teacher.eval()(x).detach()
        u = x + 0.001 * torch.randn_like(x)
        for _ in range(10):
            u = self.clip(self.ascend(model, lambda f: kl(f, taught).sum(), u, self.eps / 4)[0], x)
        self.adversarial = u
        adversarial, clean = (kl(model.train()(images), taught).mean() / 10 for images in (u, x))
        return 5 / 6 * adversarial + 1 / 6 * clean

    def trades_or_mart(self, x, y):
        model, mart = self.model.eval(), self.name == "mart"
        reference = None if mart else model(x).detach()
        u = x + 0.001 * torch.randn_like(x)
        for _ in range(10):
            loss = (lambda f: ce(f, y)) if mart else (lambda f: kl(f, reference).mean())
            u = self.clip(self.ascend(model, loss, u, self.eps / 4)[0], x)
        self.adversarial = u

        def training_loss(net):
            adversarial, clean = net.train()(u), net(x)
            if not mart:
                return ce(clean, y) + 6 * kl(adversarial, clean).mean()
            true = F.one_hot(y, 10)
            rival = (adversarial.softmax(1) * (1 - true)).max(1).values
            doubt = 1 - (clean.softmax(1) * true).sum(1)
            boosted = ce(adversarial, y) - (1 - rival).log().mean()
            return boosted + 5 * (kl(adversarial, clean) * doubt).mean()

        if self.name == "trades-awp" and (self.e + 1) * 200 / self.epochs >= 10:
            self.perturb(training_loss, 0.005, rounds=1, per_tensor=True)
        return training_loss(model)


def blurred(model, width):
    """A copy whose ReLUs pass back their mean slope over +-`width` mean sizes of their input."""

    def with_mean_slope(_, inputs, output):
        a = inputs[0].detach()
        h = width * a.abs().flatten(1).mean(1).view(-1, *[1] * (a.ndim - 1))
        return output.detach() + (inputs[0] - a) * (F.relu(a + h) - F.relu(a - h)) / (2 * h)

    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.ReLU):
            layer.register_forward_hook(with_mean_slope)
    return model


def newton_schulz(matrix):
    """Three rounds of Muon's polynomial, applied to the singular values themselves."""
    left, s, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return left * s @ right


class NaiveFast(Naive):
    """`fast`, without the guard, which needs validation. `audits` lists what each one decided."""

    ATTACKS = ((1, 1.75), (2, 0.75), (3, 0.55), (5, 0.4), (10, 0.25))  # steps, and their size

    def __init__(self, model, eps, norm, epochs, batches, every=32):
        super().__init__("fast", model, 1.1 * eps, norm, epochs, batches, 0)
        self.every, self.level, self.lasting, self.sound, self.audits = every, 0, 0, None, []
        self.forget_moments()

    def forget_moments(self):
        self.m = {p: torch.zeros_like(p) for p in self.model.parameters()}
        self.v = {p: torch.zeros_like(p) for p in self.model.parameters()}
        self.updates = 0

    def step(self, x, y, index=None):
        steps, size = self.ATTACKS[self.level]
        u = self.adversarial = self.pgd([self.model.eval()] * steps, x, y, size)
        audited = self.t % self.every == 0 and self.level < 4
        shortfall = self.shortfall(x[:48], y[:48], u[:48]) if audited else None
        target = 0.7 * F.one_hot(y, 10).to(x.dtype) + 0.3 / 10
        loss = -(target * self.model.train()(u).log_softmax(1)).sum(1).mean()
        self.model.zero_grad()
        loss.backward()
        done = self.t / self.total
        self.update(lr=0.01 * min(done / 0.1, (1 - done) / 0.9))
        if audited:
            self.classify(shortfall)
        self.t += 1
        return loss.item()

    def pgd(self, models, x, y, size):
        u = self.clip(x + self.uniform(x, self.eps), x)
        for model in models:
            u = self.clip(self.ascend(model, lambda f: ce(f, y), u, size * self.eps)[0], x)
        return u

    @torch.no_grad()
    def update(self, lr):
        self.updates += 1
        hidden = set(layer_weights(self.model)[:-1])
        for p in self.model.parameters():
            m = self.m[p] = 0.9 * self.m[p] + 0.1 * p.grad
            if p in hidden:
                nesterov = (0.9 * m + 0.1 * p.grad).flatten(1)
                direction = 0.2 * math.sqrt(max(nesterov.shape)) * newton_schulz(nesterov)
                p -= lr * (direction.view_as(p) + 0.1 * p)
            else:
                v = self.v[p] = 0.99 * self.v[p] + 0.01 * p.grad**2
                m, v = m / (1 - 0.9**self.updates), v / (1 - 0.99**self.updates)
                p -= lr * m / (v.sqrt() + 1e-8)

    def shortfall(self, x, y, u):
        per_pixel = min(0.3, self.eps if self.norm == "linf" else self.eps / x[0].numel() ** 0.5)
        fading = [blurred(self.model, 8 * per_pixel * (1 - k / 6) ** 2) for k in range(6)]
        strong = self.pgd(fading, x, y, 2.5 / 6)
        clean, cheap, full = (ce(self.model(images), y).item() for images in (x, u, strong))
        return (full - cheap) / max(full - clean, 0.1)

    def classify(self, shortfall):
        self.lasting = (self.lasting + shortfall) / 2
        if shortfall > 0.5 and self.sound:
            decision = "roll back"
            self.model.load_state_dict(self.sound)
            self.forget_moments()
        else:
            decision = "escalate" if self.lasting > 0.28 else "go on"
            if shortfall < 0.375 or not self.sound:
                self.sound = copy.deepcopy(self.model.state_dict())
        if decision != "go on":
            self.level, self.lasting = self.level + 1, 0
        self.audits.append(decision)
