title: "NuAT paper: stability over reruns"
settings: {like: nuat-resnet18}
tables:
  NuAT's variants:
    seeds: [0, 1, 2, 3, 4]
    rows:
      NuAT: {method: nuat}
      NuAT-H: {method: nuat-hybrid}
      NuAT2-WA: {method: nuat2-wa}
    columns:
      Clean:
      GAMA-100: {attack: gama}
    published:
      NuAT: [81.57 ± 0.40, 49.30 ± 0.29]
      NuAT-H: [81.97 ± 0.11, 50.77 ± 0.18]
      NuAT2-WA: [81.70 ± 0.13, 50.61 ± 0.13]
    notes:
      - The paper does not give its number of reruns.
  Collapses:
    seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    rows:
      R-FGSM-AT: {method: r-fgsm}
    columns:
      GAMA-100, last: {attack: gama, which: last}
      Runs that end below 1%: {attack: gama, which: last, below: 0.01}
    published:
      R-FGSM-AT: [null, 50]
