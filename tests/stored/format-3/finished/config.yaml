format: 3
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
method: fast
epochs: 4
minutes: null
batch_size: 16
micro_batch_size: null
phases: null
lr: 0.01
select_on: val
seed: 0
device: cpu
precision: bfloat16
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
  guard: {gap: 0.1}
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
  calibrate: true
  light_augmentation: true
  fine_tuning_loss:
  - {kind: cross-entropy, view: clean, weight: 1.0, smoothing: 0.0}
  - {kind: consistency, distance: kl, weight: 3.0, view: adversarial}
  gpu_activation: silu
