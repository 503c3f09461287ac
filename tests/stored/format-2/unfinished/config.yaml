format: 2
model: <python object>
activation: null
weights: null
mean: null
std: null
data: <python object>
image_size: null
limit: null
val: 20
test: null
augment: none
eps: 0.05
norm: linf
method: at-te-bs
epochs: 4
minutes: null
batch_size: 32
micro_batch_size: null
phases: null
lr: 0.1
select_on: val
seed: 0
device: cpu
precision: float32
accelerate: auto
suite: standard
checkpoint_minutes: 5.0
tensorboard: false
parts:
  attack: {kind: pgd, steps: 10, size: null, start: uniform, noise: 1.0, objective: cross-entropy, mode: eval}
  loss:
  - {kind: cross-entropy, view: adversarial, weight: 1.0, smoothing: 0.0}
  - {kind: cross-entropy, view: boundary, weight: 1.0, smoothing: 0.0}
  - kind: ensembling
    views: [adversarial, boundary]
    weight: 30.0
    start: 0.45
    ramp: 0.3
    decay: 0.9
  overshoot: 1.0
  warmup: 0.0
  boundary: first-wrong
  watchdog: null
  perturbation: null
  averaging: {decay: 0.9998}
  optimiser: {kind: sgd, momentum: 0.9, weight_decay: 0.0005, decay_batch_norm: true}
  schedule:
    points:
    - [0.0, 1.0]
    - [0.5, 0.1]
    - [0.75, 0.01]
    moves: per-step
    kind: stairs
  selection: {attack: pgd, steps: 20, images: null, by: robust, leeway: 0.0, stop_on_drop: null}
  light_augmentation: false
