title: "NuAT paper: gradient-masking curves"
tables:
  CIFAR-10:
    settings: {like: nuat-resnet18}
    rows:
      NuAT: {method: nuat}
      NuAT-WA: {method: nuat-wa}
    columns:
      Accuracy at eps 0.5: {masking: 7, limit: 1000}
    published:
      NuAT: [0]
      NuAT-WA: [0]
  ImageNet-100:
    settings: {like: imagenet100-nuat-wa}
    rows:
      NuAT: {measure: {live: true}}
      NuAT-WA:
    columns:
      Accuracy at eps 0.5: {masking: 7, limit: 1000}
    published:
      NuAT: [0]
      NuAT-WA: [0]
  MNIST:
    settings: {like: mnist-nuat-wa}
    rows:
      NuAT: {measure: {live: true}}
      NuAT-WA:
    columns:
      Accuracy at eps 0.5: {masking: 40, limit: 1000}
    published:
      NuAT: [0]
      NuAT-WA: [0]
