format: 1
model: <python object>
activation: null
weights: null
data: <python object>
val: 20
test: null
augment: none
eps: 0.05
norm: linf
method: nuat2-wa
epochs: 4
minutes: null
batch_size: 32
lr: 0.1
select_on: val
seed: 0
device: cpu
precision: float32
suite: standard
parts:
  attack: {distance: nuclear, weight: null, noise: 0.5, kind: two-step, first_on: own-average, decay: 0.99}
  loss:
  - {kind: cross-entropy, view: clean, weight: 1.0, smoothing: 0.0}
  - kind: consistency
    distance: nuclear
    weight:
      points:
      - [0.0, 0.0]
      - [1.0, 4.0]
      moves: per-epoch
      kind: ramp
    view: adversarial
  overshoot: 1.0
  watchdog: null
  perturbation: null
  averaging: {decay: 0.9998}
  optimiser: {kind: sgd, momentum: 0.9, weight_decay: 0.0005, decay_batch_norm: true}
  schedule:
    kind: cyclic
    peak: 0.25
    end: 1.0
    freeze: 1.0
    drops: []
    momentum_dip: 0.1
  selection: {attack: i-fgsm, steps: 7, by: robust, leeway: 0.0, stop_on_drop: null}
  light_augmentation: false
