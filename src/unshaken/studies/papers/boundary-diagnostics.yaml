title: "Boundary paper, figures: true-class probability and ranges of the loss"
rows:
  AT: {method: at}
  AT-TE: {method: at-te}
  MLCAT-WP: {method: mlcat-wp}
  MLCAT-WP+TE: {method: mlcat-wp-te}
  AT-TE-BS: {method: at-te-bs}
  MLCAT-WP+TE-BS: {method: mlcat-wp-te-bs}
columns:
  True-class probability, last: {metric: true_class_probability}
  Share with loss below 0.5, last: {metric: loss_0.0_share}
figures:
  - {title: Mean true-class probability, metrics: [true_class_probability]}
  - {title: Share of examples with loss below 0.5, metrics: [loss_0.0_share]}
  - {title: True-class probability where the loss is below 0.5, metrics: [loss_0.0_probability]}
  - {title: Shares by range of the loss, loss_ranges: share, rows: &three [AT, AT-TE, MLCAT-WP]}
  - {title: True-class probability by range of the loss, loss_ranges: probability, rows: *three}
tables:
  CIFAR-10: {settings: {like: boundary-cifar10}}
  CIFAR-100: {settings: {like: boundary-cifar100}}
  SVHN: {settings: {like: boundary-svhn}}
