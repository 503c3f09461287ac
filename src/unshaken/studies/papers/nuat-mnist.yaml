title: "NuAT paper: MNIST with M-LeNet"
settings: {like: mnist-nuat-wa}
rows:
  NuAT: {measure: {live: true}}
  NuAT-WA:
columns:
  Clean:
  Standard suite: {attack: standard}
  Square: {attack: square}
  PGD-1000: {attack: "pgd:steps=1000,step_size=0.01"}
  PGD-50, 1000 restarts: {attack: "pgd:steps=50,step_size=0.01,restarts=1000"}
published:
  NuAT: [99.37, null, 93.22, 96.46, 94.42]
  NuAT-WA: [99.36, null, 93.30, 96.33, 94.45]
notes:
  - The best epoch is chosen on 500 of the 10,000 validation images. The paper gives no learning rate for MNIST.
tables:
  Peak learning rate 0.1: {}
  Peak learning rate 0.01: {settings: {lr: 0.01}}
