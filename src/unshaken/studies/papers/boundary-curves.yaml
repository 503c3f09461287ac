title: "Boundary paper, figures: test accuracy over the epochs"
rows:
  AT: {method: at}
  AT-TE: {method: at-te}
  MLCAT-WP: {method: mlcat-wp}
  MLCAT-WP+TE: {method: mlcat-wp-te}
  AT-TE-BS: {method: at-te-bs}
  MLCAT-WP+TE-BS: {method: mlcat-wp-te-bs}
  AT-TE-CS: {method: at-te-cs}
  MLCAT-WP+TE-CS: {method: mlcat-wp-te-cs}
  MLCAT-WP+XE-BS: {method: mlcat-wp-xe-bs}
  AT-TE+XE-C: {method: at-te-xe-c}
  MLCAT-WP+XE-C: {method: mlcat-wp-xe-c}
columns:
  Clean, last: {which: last}
  PGD-20, last: {attack: pgd, which: last}
figures:
  - title: The two remedies (solid is clean, dashed is PGD-20)
    metrics: &accuracy [val_clean_accuracy, val_robust_accuracy]
    rows: [AT, AT-TE, MLCAT-WP, MLCAT-WP+TE]
  - title: With cross-entropy on clean images
    metrics: *accuracy
    rows: [AT-TE, AT-TE+XE-C, MLCAT-WP, MLCAT-WP+XE-C]
  - title: With boundary examples
    metrics: *accuracy
    rows: [AT, AT-TE, AT-TE-BS, MLCAT-WP, MLCAT-WP+TE-BS]
  - title: Boundary against clean helper examples
    metrics: *accuracy
    rows: [AT-TE-BS, AT-TE-CS, MLCAT-WP+TE-BS, MLCAT-WP+TE-CS, MLCAT-WP+XE-BS]
tables:
  CIFAR-10: {settings: {like: boundary-cifar10}}
  CIFAR-100: {settings: {like: boundary-cifar100}}
  SVHN: {settings: {like: boundary-svhn}}
