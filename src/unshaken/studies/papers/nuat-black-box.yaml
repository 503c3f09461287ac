title: "NuAT paper: transfer and gradient-free attacks"
notes:
  - The source models are trained without an attack, in a way of our choosing. PGD-7 takes steps of 2.5 eps / 7.
tables:
  CIFAR-10:
    settings: {like: nuat-resnet18}
    rows:
      NuAT: {method: nuat}
      NuAT-WA: {method: nuat-wa}
    columns:
      Clean:
      FGSM from VGG11:
        attack: "transfer:via=fgsm"
        source: {method: clean, model: vgg11}
      FGSM from ResNet-18:
        attack: "transfer:via=fgsm"
        source: {method: clean, model: resnet18-nuat}
      PGD-7 from VGG11:
        attack: transfer
        source: {method: clean, model: vgg11}
      PGD-7 from ResNet-18:
        attack: transfer
        source: {method: clean, model: resnet18-nuat}
      Square: {attack: square}
      SPSA: {attack: spsa}
    published:
      NuAT: [81.01, 77.41, 79.64, 78.26, 79.52, 55.41, 60.1]
      NuAT-WA: [82.21, 78.92, 80.18, 79.66, 80.70, 56.54, null]
  ImageNet-100:
    settings: {like: imagenet100-nuat-wa}
    rows:
      NuAT: {measure: {live: true}}
      NuAT-WA:
    columns:
      Clean:
      FGSM from AlexNet:
        attack: "transfer:via=fgsm"
        source: {method: clean, model: alexnet, lr: 0.01}
      FGSM from ResNet-18:
        attack: "transfer:via=fgsm"
        source: {method: clean, model: imagenet-resnet18}
      PGD-7 from AlexNet:
        attack: transfer
        source: {method: clean, model: alexnet, lr: 0.01}
      PGD-7 from ResNet-18:
        attack: transfer
        source: {method: clean, model: imagenet-resnet18}
      Square: {attack: square}
    published:
      NuAT: [69.00, 67.34, 67.30, 68.08, 68.22, 42.56]
      NuAT-WA: [68.40, 66.04, 66.30, 67.12, 67.00, 42.14]
  MNIST:
    settings: {like: mnist-nuat-wa}
    rows:
      NuAT: {measure: {live: true}}
      NuAT-WA:
    columns:
      Clean:
      FGSM from BB-MNIST:
        attack: "transfer:via=fgsm"
        source: {method: clean, model: bb-mnist, lr: 0.01, epochs: 20}
      FGSM from M-LeNet:
        attack: "transfer:via=fgsm"
        source: {method: clean, model: m-lenet, lr: 0.01, epochs: 20}
      PGD-7 from BB-MNIST:
        attack: transfer
        source: {method: clean, model: bb-mnist, lr: 0.01, epochs: 20}
      PGD-7 from M-LeNet:
        attack: transfer
        source: {method: clean, model: m-lenet, lr: 0.01, epochs: 20}
      Square: {attack: square}
    published:
      NuAT: [99.37, 96.50, 96.41, 96.97, 97.11, 93.22]
      NuAT-WA: [99.36, 96.49, 96.41, 96.89, 97.07, 93.30]
