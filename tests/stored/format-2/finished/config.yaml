format: 2
model: <python object>
activation: null
weights: null
mean: [0.4]
std: [0.3]
data: <python object>
image_size: 2
limit: null
val: 20
test: null
augment: none
eps: 0.05
norm: linf
method: fast
epochs: 4
minutes: null
batch_size: 32
micro_batch_size: null
phases: null
lr: 0.01
select_on: val
seed: 0
device: cpu
precision: float32
accelerate: auto
suite: standard
checkpoint_minutes: 5.0
tensorboard: false
parts:
  attack: {kind: pgd, steps: 1, size: 1.75, start: uniform, noise: 1.0, objective: cross-entropy, mode: eval}
  loss:
  - {kind: cross-entropy, view: adversarial, weight: 1.0, smoothing: 0.3}
  overshoot: 1.1
  warmup: 0.0
  boundary: first-wrong
  watchdog:
    stronger:
    - {kind: pgd, steps: 2, size: 0.75, start: uniform, noise: 1.0, objective: cross-entropy, mode: eval}
    - {kind: pgd, steps: 3, size: 0.55, start: uniform, noise: 1.0, objective: cross-entropy, mode: eval}
    - {kind: pgd, steps: 5, size: 0.4, start: uniform, noise: 1.0, objective: cross-entropy, mode: eval}
    - {kind: pgd, steps: 10, size: 0.25, start: uniform, noise: 1.0, objective: cross-entropy, mode: eval}
    every: 32
    tolerance: 0.28
    collapse: 0.5
  perturbation: null
  averaging: null
  optimiser: {kind: muon, momentum: 0.9, weight_decay: 0.1}
  schedule:
    points:
    - [0.0, 0.0]
    - [0.1, 1.0]
    - [1.0, 0.0]
    moves: per-step
    kind: ramp
  selection: {attack: margin, steps: 5, images: null, by: robust, leeway: 0.02, stop_on_drop: null}
  light_augmentation: true
