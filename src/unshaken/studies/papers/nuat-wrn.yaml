title: "NuAT paper: CIFAR-10 with WRN-34-10"
rows:
  FBF: {like: wrn, method: fbf}
  GAT: {like: wrn-gat}
  GAT-WA: {like: wrn-gat, method: gat-wa}
  PGD-AT: {like: wrn, method: at}
  TRADES: {like: wrn, method: trades}
  AWP: {like: wrn, method: trades-awp}
  NuAT: {like: wrn-nuat}
  NuAT-WA: {like: wrn-nuat-wa}
  NuAT2: {like: wrn-nuat2}
  NuAT2-WA: {like: wrn-nuat2-wa}
  NuAT-H25: {like: wrn-hybrid-25}
  NuAT-H50: {like: wrn-hybrid-50, measure: {live: true}}
  NuAT-H60: {like: wrn-hybrid-60}
  NuAT-H80: {like: wrn-hybrid-80}
columns:
  Clean:
  PGD-100: {attack: "pgd:steps=100"}
  GAMA-100: {attack: gama}
  AutoAttack: {attack: standard}
published:
  FBF: [82.05, 45.57, 43.13, 43.10]
  GAT: [85.17, 55.12, 50.76, 50.12]
  GAT-WA: [84.61, 57.28, 52.19, 51.50]
  PGD-AT: [86.07, 55.74, 52.70, 52.19]
  TRADES: [85.48, 56.35, 53.88, 53.80]
  AWP: [85.36, 59.13, 56.35, 56.17]
  NuAT: [85.30, 53.82, 51.34, 50.81]
  NuAT-WA: [85.29, 56.21, 53.73, 53.36]
  NuAT2: [84.76, 54.50, 51.99, 51.27]
  NuAT2-WA: [86.32, 57.74, 55.08, 54.76]
  NuAT-H25: [81.98, 54.82, 51.41, 51.14]
  NuAT-H50: [84.58, 54.89, 51.93, 51.58]
  NuAT-H60: [84.93, 57.51, 54.28, 53.81]
  NuAT-H80: [85.40, 58.25, 55.35, 54.96]
notes:
  - The published AutoAttack figures stand beside those of the standard suite. For the package itself, add --suite autoattack.
  - NuAT-H50 is the live weights. The other NuAT-H rows are the averaged ones.
