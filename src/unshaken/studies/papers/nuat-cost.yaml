title: "NuAT paper: the cost of training WRN-34-10"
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
  Seconds per epoch: {metric: seconds_per_epoch}
  Epochs: {metric: epoch}
  Hours: {metric: hours}
  AutoAttack: {attack: standard}
published:
  FBF: [190, 30, 1.58, 43.10]
  GAT: [328, 85, 7.74, 50.12]
  GAT-WA: [330, 85, 7.79, 51.50]
  PGD-AT: [1064, 200, 59.11, 52.19]
  TRADES: [1470, 110, 44.92, 53.80]
  AWP: [1469, 200, 81.61, 56.17]
  NuAT: [352, 55, 5.38, 50.81]
  NuAT-WA: [353, 50, 4.90, 53.36]
  NuAT2: [499, 55, 7.62, 51.27]
  NuAT2-WA: [500, 80, 11.11, 54.76]
  NuAT-H25: [365, 25, 2.53, 51.14]
  NuAT-H50: [368, 50, 5.10, 51.58]
  NuAT-H60: [368, 60, 6.12, 53.81]
  NuAT-H80: [465, 80, 10.33, 54.85]
notes:
  - The published times are from other hardware, so compare their ratios. Ours include validation.
  - The published AutoAttack figures stand beside those of the standard suite. For the package itself, add --suite autoattack.
