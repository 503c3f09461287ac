title: "NuAT paper: ImageNet-100"
settings: {like: imagenet100-nuat-wa}
rows:
  NuAT, ResNet-18: {measure: {live: true}}
  NuAT-WA, ResNet-18:
  NuAT, ResNet-34: {model: imagenet-resnet34, measure: {live: true}}
  NuAT-WA, ResNet-34: {model: imagenet-resnet34}
  NuAT2, ResNet-34: {model: imagenet-resnet34, method: nuat2}
  NuAT2-WA, ResNet-34: {model: imagenet-resnet34, method: nuat2-wa}
columns:
  Clean:
  PGD-20: {attack: "pgd:step_size=1/255"}
  GAMA-100: {attack: gama}
published:
  NuAT, ResNet-18: [69.00, 38.48, 32.38]
  NuAT-WA, ResNet-18: [68.40, 39.56, 33.22]
  NuAT, ResNet-34: [73.16, 41.54, 36.24]
  NuAT-WA, ResNet-34: [73.22, 42.62, 37.28]
  NuAT2, ResNet-34: [71.64, 43.42, 37.90]
  NuAT2-WA, ResNet-34: [71.04, 44.32, 38.92]
