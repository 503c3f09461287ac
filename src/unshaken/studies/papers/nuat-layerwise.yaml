title: "NuAT paper: which layers gain from averaging"
settings: {like: wrn-nuat2-wa}
rows:  # head.4 is the linear layer, and head.0 the last BatchNorm
  No layer: {measure: {averaged: []}}
  Linear: {measure: {averaged: [head.4]}}
  And group 3: {measure: {averaged: [head, group3]}}
  And group 2: {measure: {averaged: [head, group3, group2]}}
  And group 1: {measure: {averaged: [head, group3, group2, group1]}}
  All layers: {measure: {averaged: [head, group3, group2, group1, stem]}}
columns:
  Clean: {which: last}
  PGD-20: {attack: pgd, which: last}
published:
  No layer: [87.29, 52.10]
  Linear: [87.33, 52.97]
  And group 3: [84.51, 57.22]
  And group 2: [84.18, 57.62]
  And group 1: [85.48, 57.60]
  All layers: [86.32, 58.05]
notes:
  - Both sets of weights are from the last epoch.
