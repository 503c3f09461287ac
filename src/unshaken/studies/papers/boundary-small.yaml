title: The boundary paper's claims, on a small network that a CPU trains in minutes
settings: {data: cifar10, model: small-cnn, val: 400, augment: none}
seeds: [0, 1, 2]
columns:
  Clean, best:
  Clean, last: {which: last}
  Robust, best: {attack: standard, limit: 2000}
  Robust, last: {attack: standard, limit: 2000, which: last}
tables:
  Few images:
    settings: {limit: 1536, epochs: 30}
    rows:
      No attack: {method: clean}
      AT: {method: at}
      AT-TE: {method: at-te}
      AT-TE-BS: {method: at-te-bs}
      AT-TE-BS, last right iterate: {method: at-te-bs, parts: {boundary: last-right}}
      AT-TE-BS, nearest iterate: {method: at-te-bs, parts: {boundary: nearest}}
      AT-TE-CS: {method: at-te-cs}
      MLCAT-WP: {method: mlcat-wp}
      MLCAT-WP+TE-BS: {method: mlcat-wp-te-bs}
      MLCAT-WP+TE-CS: {method: mlcat-wp-te-cs}
    figures:
      - title: Validation accuracy (solid is clean, dashed is PGD-20)
        metrics: [val_clean_accuracy, val_robust_accuracy]
        rows: [AT, AT-TE, AT-TE-BS, MLCAT-WP, MLCAT-WP+TE-BS]
      - {title: Mean true-class probability, metrics: [true_class_probability], rows: [AT, AT-TE, MLCAT-WP]}
    notes:
      - "Reduced scale: small-cnn, 1,536 training images, 30 epochs and no augmentation. Robust accuracy is on 2,000 test images."
  More images:
    settings: {limit: 12000, epochs: 6}
    rows:
      AT-TE: {method: at-te}
      AT-TE-BS: {method: at-te-bs}
      AT-TE-CS: {method: at-te-cs}
    columns:
      Clean, last: {which: last}
      Robust, last: {attack: standard, limit: 2000, which: last}
    notes:
      - "Reduced scale: small-cnn, 12,000 training images, 6 epochs and no augmentation. Robust accuracy is on 2,000 test images."
