title: "NuAT paper: ablations of the attack, the loss and the schedule"
tables:
  Attack and loss, ResNet-18:
    settings: {like: nuat-resnet18, method: nuat}
    rows:
      NuAT:
      A1, attack on cross-entropy alone: {parts: {attack: {weight: 0}}}
      A2, no alternation: {parts: {attack: {alternate: false}}}
      A3, training on the attack's cross-entropy:
        parts:
          attack: {weight: {kind: ramp, points: {0: 0, 0.9: 4.5}}}
          loss: [{kind: cross-entropy}]
    columns:
      Clean:
      PGD-100: {attack: "pgd:steps=100"}
      GAMA-100: {attack: gama}
    published:
      NuAT: [81.01, 52.93, 49.46]
      A1, attack on cross-entropy alone: [83.75, 49.58, 47.21]
      A2, no alternation: [82.46, 51.90, 48.37]
      A3, training on the attack's cross-entropy: [90.67, 31.72, 31.25]
  Learning rate, ResNet-18:
    settings: {like: nuat-resnet18}
    rows:
      Cyclic: {method: nuat-wa}
      Cyclic, then steps: {method: nuat, parts: {averaging: {}}}
    columns:
      Clean, live: {live: true}
      GAMA-100, live: {attack: gama, live: true}
      Clean, averaged:
      GAMA-100, averaged: {attack: gama}
    published:
      Cyclic: [83.24, 48.70, 82.21, 50.97]
      Cyclic, then steps: [81.01, 49.46, 79.95, 50.63]
  The averaged attacker, WRN-34-10:
    settings: {like: wrn-nuat2-wa}
    rows:
      NuAT2-WA:
      Both steps on the live weights: {parts: {attack: {first_on: live}}}
      55 epochs: {epochs: 55}
    columns:
      Clean:
      FGSM: {attack: fgsm}
      GAMA-100: {attack: gama}
    published:
      NuAT2-WA: [86.32, 63.48, 55.08]
      Both steps on the live weights: [83.48, 63.18, 54.50]
      55 epochs: [85.62, 62.97, 54.61]
