"""PGD-10 training as people write it without unshaken. Each trains `model` in place."""

import numpy as np
import torch
import torch.nn.functional as F

BATCH_SIZE = 128


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)


def pgd(model, x, y, eps):
    adversarial = (x + torch.empty_like(x).uniform_(-eps, eps)).clamp(0, 1)
    for _ in range(10):
        adversarial.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(adversarial), y), adversarial)
        adversarial = adversarial.detach() + eps / 4 * gradient.sign()
        adversarial = adversarial.clamp(x - eps, x + eps).clamp(0, 1)
    return adversarial


def plain_loop(model, images, labels, eps, epochs, attack=pgd, augment=lambda x: x):
    """One triangular cycle, which peaks at 0.1 after 30% of the run."""
    optimiser = sgd(model)
    orders = [torch.randperm(len(labels)).split(BATCH_SIZE) for _ in range(epochs)]
    batches = [rows for order in orders for rows in order]
    for step, rows in enumerate(batches):
        optimiser.param_groups[0]["lr"] = np.interp(step / len(batches), [0, 0.3, 1], [0, 0.1, 0])
        adversarial = attack(model.eval(), augment(images[rows]), labels[rows], eps)
        optimiser.zero_grad()
        F.cross_entropy(model.train()(adversarial), labels[rows]).backward()
        optimiser.step()
    return model.eval()


def torchattacks_loop(model, images, labels, eps, epochs):
    import torchattacks

    attack = torchattacks.PGD(model, eps=eps, alpha=eps / 4, steps=10)
    return plain_loop(model, images, labels, eps, epochs, lambda _, x, y, eps: attack(x, y))


def autocast_loop(model, images, labels, eps, epochs):
    """The plain loop as a careful person tunes it: bfloat16 passes, and channels last."""

    class Mixed(torch.nn.Sequential):
        def forward(self, x):
            with torch.autocast(x.device.type, torch.bfloat16):
                return super().forward(x.contiguous(memory_format=torch.channels_last)).float()

    return plain_loop(
        Mixed(model.to(memory_format=torch.channels_last)), images, labels, eps, epochs
    )


def art_trainer(model, images, labels, eps, epochs):
    from art.defences.trainer import AdversarialTrainerMadryPGD
    from art.estimators.classification import PyTorchClassifier

    classes = int(labels.max()) + 1
    classifier = PyTorchClassifier(
        model,
        torch.nn.CrossEntropyLoss(),
        images.shape[1:],
        classes,
        sgd(model),
        clip_values=(0, 1),
    )
    trainer = AdversarialTrainerMadryPGD(
        classifier, epochs, BATCH_SIZE, eps, eps_step=eps / 4, max_iter=10, num_random_init=1
    )
    trainer.fit(images.numpy(), F.one_hot(labels, classes).float().numpy())
    return model.eval()
