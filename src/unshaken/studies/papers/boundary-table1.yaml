title: "Boundary paper, table 1: temporal ensembling, weight perturbation and boundary examples"
seeds: [0, 1, 2, 3, 4]
rows:
  AT: {method: at}
  AT-TE: {method: at-te}
  MLCAT-WP: {method: mlcat-wp}
  MLCAT-WP+TE: {method: mlcat-wp-te}
  AT-TE-BS: {method: at-te-bs}
  MLCAT-WP+TE-BS: {method: mlcat-wp-te-bs}
columns:
  Clean, best:
  Clean, last: {which: last}
  PGD-20, best: {attack: pgd}
  PGD-20, last: {attack: pgd, which: last}
  AutoAttack, best: {attack: standard}
  AutoAttack, last: {attack: standard, which: last}
notes:
  - The published AutoAttack figures stand beside those of the standard suite. For the package itself, add --suite autoattack.
tables:
  CIFAR-10:
    settings: {like: boundary-cifar10}
    published:
      AT: [82.03 ± 0.42, 84.37 ± 0.30, 52.64 ± 0.13, 45.06 ± 0.70, 48.04 ± 0.15, 42.64 ± 0.62]
      AT-TE: [82.11 ± 0.14, 82.73 ± 0.22, 55.69 ± 0.11, 54.15 ± 0.42, 49.99 ± 0.16, 48.95 ± 0.37]
      MLCAT-WP: [82.05 ± 0.31, 81.78 ± 0.26, 58.16 ± 0.13, 57.46 ± 0.45, 50.43 ± 0.07, 49.96 ± 0.31]
      MLCAT-WP+TE: [81.06 ± 0.49, 80.74 ± 0.24, 58.48 ± 0.08, 57.71 ± 0.22, 50.67 ± 0.10, 50.46 ± 0.20]
      AT-TE-BS: [83.99 ± 0.14, 84.46 ± 0.36, 55.26 ± 0.07, 53.58 ± 0.74, 50.17 ± 0.09, 48.80 ± 0.70]
      MLCAT-WP+TE-BS: [83.71 ± 0.51, 83.75 ± 0.41, 59.20 ± 0.21, 58.53 ± 0.52, 50.38 ± 0.07, 50.30 ± 0.26]
  CIFAR-100:
    settings: {like: boundary-cifar100}
    published:
      AT: [55.49 ± 0.60, 56.93 ± 0.15, 29.50 ± 0.22, 22.11 ± 0.25, 25.05 ± 0.44, 19.97 ± 0.19]
      AT-TE: [56.43 ± 0.25, 56.94 ± 0.44, 32.07 ± 0.06, 30.67 ± 0.18, 26.19 ± 0.18, 25.10 ± 0.09]
      MLCAT-WP: [57.65 ± 0.41, 57.96 ± 0.30, 32.73 ± 0.11, 31.68 ± 0.61, 27.14 ± 0.14, 26.48 ± 0.41]
      MLCAT-WP+TE: [56.60 ± 0.56, 57.44 ± 0.33, 33.02 ± 0.16, 32.02 ± 0.56, 27.08 ± 0.16, 26.58 ± 0.54]
      AT-TE-BS: [58.78 ± 0.23, 58.82 ± 0.29, 31.59 ± 0.09, 30.40 ± 0.16, 25.99 ± 0.18, 24.98 ± 0.23]
      MLCAT-WP+TE-BS: [62.50 ± 0.28, 62.45 ± 0.42, 31.95 ± 0.06, 30.72 ± 0.65, 26.57 ± 0.14, 25.74 ± 0.48]
  SVHN:
    settings: {like: boundary-svhn}
    published:
      AT: [89.08 ± 0.47, 89.91 ± 0.30, 53.21 ± 0.32, 44.70 ± 0.60, 45.59 ± 0.61, 39.97 ± 0.63]
      AT-TE: [89.17 ± 0.58, 89.83 ± 0.34, 53.21 ± 0.18, 44.24 ± 0.71, 45.81 ± 0.43, 39.65 ± 0.81]
      MLCAT-WP: [91.45 ± 0.26, 91.91 ± 0.21, 60.25 ± 0.28, 56.98 ± 0.62, 51.60 ± 0.37, 49.20 ± 0.30]
      MLCAT-WP+TE: [91.53 ± 0.46, 91.67 ± 0.30, 60.33 ± 0.30, 57.71 ± 0.84, 51.57 ± 0.31, 49.89 ± 0.54]
      AT-TE-BS: [91.58 ± 0.32, 90.43 ± 0.46, 50.94 ± 0.16, 44.43 ± 0.66, 45.37 ± 0.29, 39.43 ± 0.70]
      MLCAT-WP+TE-BS: [92.43 ± 0.46, 92.53 ± 0.35, 60.07 ± 0.31, 57.61 ± 0.94, 51.27 ± 0.49, 49.42 ± 0.54]
