title: "NuAT paper: targeted attacks, long attacks and restarts"
tables:
  CIFAR-10:
    settings: {like: nuat-resnet18}
    rows:
      NuAT: {method: nuat}
      NuAT-WA: {method: nuat-wa}
    columns:
      Least likely, 500: {attack: "pgd:steps=500,target=least-likely"}
      Least likely, 1000: {attack: "pgd:steps=1000,target=least-likely"}
      Random target, 500: {attack: "pgd:steps=500,target=random"}
      Random target, 1000: {attack: "pgd:steps=1000,target=random"}
      Untargeted, 500: {attack: "pgd:steps=500"}
      Untargeted, 1000: {attack: "pgd:steps=1000"}
      PGD-50: {attack: "pgd:steps=50", limit: 1000}
      1000 restarts: {attack: "pgd:steps=50,restarts=1000", limit: 1000}
    published:
      NuAT: [77.20, 77.20, 73.70, 73.60, 52.97, 52.97, 51.30, 50.60]
      NuAT-WA: [79.50, 79.50, 75.50, 75.50, 53.95, 53.95, 54.20, 53.20]
  ImageNet-100:
    settings: {like: imagenet100-nuat-wa}
    rows:
      NuAT: {measure: {live: true}}
      NuAT-WA:
    columns:
      Least likely, 500: {attack: "pgd:steps=500,target=least-likely,step_size=1/255"}
      Least likely, 1000: {attack: "pgd:steps=1000,target=least-likely,step_size=1/255"}
      Random target, 500: {attack: "pgd:steps=500,target=random,step_size=1/255"}
      Random target, 1000: {attack: "pgd:steps=1000,target=random,step_size=1/255"}
      Untargeted, 500: {attack: "pgd:steps=500,step_size=1/255"}
      Untargeted, 1000: {attack: "pgd:steps=1000,step_size=1/255"}
      PGD-50: {attack: "pgd:steps=50,step_size=1/255", limit: 1000}
      1000 restarts: {attack: "pgd:steps=50,restarts=1000,step_size=1/255", limit: 1000}
    published:
      NuAT: [65.70, 65.50, 64.90, 64.00, 37.60, 37.60, 37.80, 37.30]
      NuAT-WA: [64.50, 64.10, 63.50, 63.00, 38.70, 38.60, 39.40, 38.20]
  MNIST:
    settings: {like: mnist-nuat-wa}
    rows:
      NuAT: {measure: {live: true}}
      NuAT-WA:
    columns:
      Least likely, 500: {attack: "pgd:steps=500,target=least-likely,step_size=0.01"}
      Least likely, 1000: {attack: "pgd:steps=1000,target=least-likely,step_size=0.01"}
      Random target, 500: {attack: "pgd:steps=500,target=random,step_size=0.01"}
      Random target, 1000: {attack: "pgd:steps=1000,target=random,step_size=0.01"}
      Untargeted, 500: {attack: "pgd:steps=500,step_size=0.01"}
      Untargeted, 1000: {attack: "pgd:steps=1000,step_size=0.01"}
      PGD-50: {attack: "pgd:steps=50,step_size=0.01"}
      1000 restarts: {attack: "pgd:steps=50,restarts=1000,step_size=0.01"}
    published:
      NuAT: [98.99, 98.99, 98.81, 98.72, 96.46, 96.46, 96.71, 94.42]
      NuAT-WA: [98.92, 98.92, 98.77, 98.75, 96.33, 96.33, 96.70, 94.45]
