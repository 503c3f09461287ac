title: The NuAT paper's claims, on a small network that a CPU trains in minutes
settings: {data: cifar10, model: small-cnn, limit: 10000, val: 500, epochs: 15, augment: none}
seeds: [0, 1, 2]
rows:
  FBF: {method: fbf}
  GAT: {method: gat}
  NuAT: {method: nuat}
  NuAT-WA: {method: nuat-wa}
  NuAT2-WA: {method: nuat2-wa}
  A3:
    method: nuat
    parts:
      attack: {weight: {kind: ramp, points: {0: 0, 0.9: 4.5}}}
      loss: [{kind: cross-entropy}]
columns:
  Clean:
  Robust: {attack: standard, limit: 2000}
notes:
  - "Reduced scale: small-cnn, 10,000 training images, 15 epochs and no augmentation. Robust accuracy is on 2,000 test images."
