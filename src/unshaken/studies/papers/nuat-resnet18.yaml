title: "NuAT paper: CIFAR-10 with ResNet-18"
settings: {like: nuat-resnet18}
rows:
  Normal: {method: clean}
  FGSM-AT: {method: fgsm, measure: {which: last}}
  R-FGSM-AT: {method: r-fgsm}
  FBF: {method: fbf}
  GAT: {method: gat}
  GAT-WA: {method: gat-wa}
  PGD-AT: {method: at}
  TRADES: {method: trades}
  AWP: {method: at-awp}
  NuAT: {method: nuat}
  NuAT-WA: {method: nuat-wa}
  NuAT2-WA: {method: nuat2-wa}
  NuAT-H: {method: nuat-hybrid}
columns:
  Clean:
  PGD-20: {attack: pgd}
  GAMA-100: {attack: gama}
  AutoAttack: {attack: standard}
published:
  Normal: [92.30, 0, 0, 0]
  FGSM-AT: [92.89, 0, 0, 0]
  R-FGSM-AT: [89.24, 35.02, 33.87, 33.16]
  FBF: [82.83, 46.41, 43.85, 43.12]
  GAT: [80.49, 53.13, 47.76, 47.30]
  GAT-WA: [79.47, 54.40, 49.00, 48.28]
  PGD-AT: [81.12, 53.08, 49.08, 48.75]
  TRADES: [81.47, 52.73, 49.22, 49.06]
  AWP: [81.99, 55.60, 51.65, 51.45]
  NuAT: [81.01, 53.30, 49.46, 49.24]
  NuAT-WA: [82.21, 54.14, 50.97, 50.75]
  NuAT2-WA: [81.70, null, 50.61, null]
  NuAT-H: [81.97, null, 50.77, null]
notes:
  - The published AutoAttack figures stand beside those of the standard suite. For the package itself, add --suite autoattack.
  - The paper used AutoAttack's first version here. FGSM-AT is shown at its last epoch, after any collapse.
