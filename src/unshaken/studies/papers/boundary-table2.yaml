title: "Boundary paper, table 2: boundary against clean helper examples"
seeds: [0, 1, 2, 3, 4]
rows:
  AT-TE-BS: {method: at-te-bs}
  AT-TE-CS: {method: at-te-cs}
  MLCAT-WP+TE-BS: {method: mlcat-wp-te-bs}
  MLCAT-WP+TE-CS: {method: mlcat-wp-te-cs}
  MLCAT-WP+XE-BS: {method: mlcat-wp-xe-bs}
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
      AT-TE-BS: [83.99 ± 0.14, 84.46 ± 0.36, 55.26 ± 0.07, 53.58 ± 0.74, 50.17 ± 0.09, 48.80 ± 0.70]
      AT-TE-CS: [85.62 ± 0.23, 85.76 ± 0.18, 54.83 ± 0.23, 53.21 ± 0.91, 50.09 ± 0.21, 48.81 ± 0.61]
      MLCAT-WP+TE-BS: [83.71 ± 0.51, 83.75 ± 0.41, 59.20 ± 0.21, 58.53 ± 0.52, 50.38 ± 0.07, 50.30 ± 0.26]
      MLCAT-WP+TE-CS: [86.17 ± 0.37, 88.47 ± 0.67, 55.37 ± 0.28, 51.68 ± 1.18, 48.13 ± 0.40, 46.84 ± 0.23]
      MLCAT-WP+XE-BS: [84.81 ± 0.30, 84.91 ± 0.33, 58.76 ± 0.16, 57.80 ± 0.61, 50.09 ± 0.09, 49.75 ± 0.32]
  CIFAR-100:
    settings: {like: boundary-cifar100}
    published:
      AT-TE-BS: [58.78 ± 0.23, 58.82 ± 0.29, 31.59 ± 0.09, 30.40 ± 0.16, 25.99 ± 0.18, 24.98 ± 0.23]
      AT-TE-CS: [60.71 ± 0.37, 60.52 ± 0.41, 31.08 ± 0.22, 29.72 ± 0.19, 25.72 ± 0.23, 24.77 ± 0.15]
      MLCAT-WP+TE-BS: [62.50 ± 0.28, 62.45 ± 0.42, 31.95 ± 0.06, 30.72 ± 0.65, 26.57 ± 0.14, 25.74 ± 0.48]
      MLCAT-WP+TE-CS: [66.38 ± 0.82, 67.25 ± 0.38, 28.87 ± 0.25, 26.96 ± 0.53, 24.00 ± 0.26, 22.59 ± 0.62]
      MLCAT-WP+XE-BS: [62.67 ± 0.30, 63.10 ± 0.37, 31.19 ± 0.15, 29.95 ± 0.51, 26.29 ± 0.14, 25.46 ± 0.49]
  SVHN:
    settings: {like: boundary-svhn}
    published:
      AT-TE-BS: [91.58 ± 0.32, 90.43 ± 0.46, 50.94 ± 0.16, 44.43 ± 0.66, 45.37 ± 0.29, 39.43 ± 0.70]
      AT-TE-CS: [91.75 ± 0.69, 90.24 ± 0.43, 48.72 ± 0.45, 43.02 ± 0.79, 42.42 ± 0.27, 38.22 ± 0.68]
      MLCAT-WP+TE-BS: [92.43 ± 0.46, 92.53 ± 0.35, 60.07 ± 0.31, 57.61 ± 0.94, 51.27 ± 0.49, 49.42 ± 0.54]
      MLCAT-WP+TE-CS: [93.18 ± 0.69, 93.57 ± 0.41, 56.22 ± 1.17, 52.05 ± 1.78, 48.71 ± 1.02, 45.19 ± 1.01]
      MLCAT-WP+XE-BS: [92.47 ± 0.44, 93.40 ± 0.82, 59.78 ± 0.04, 55.21 ± 1.20, 51.29 ± 0.24, 46.73 ± 1.81]
