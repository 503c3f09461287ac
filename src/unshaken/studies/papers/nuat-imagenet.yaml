title: "NuAT paper: ImageNet-1k with ResNet-50"
rows:
  FBF: {like: imagenet-fbf}
  NuAT: {like: imagenet-nuat-wa, measure: {live: true}}
  NuAT-WA: {like: imagenet-nuat-wa}
columns:
  Clean:
  PGD-50: {attack: "pgd:steps=50,step_size=1/255"}
  GAMA-100: {attack: gama}
published:
  FBF: [56.70, 31.96, 27.44]
  NuAT: [60.02, 41.56, 34.98]
  NuAT-WA: [59.65, 41.87, 35.42]
