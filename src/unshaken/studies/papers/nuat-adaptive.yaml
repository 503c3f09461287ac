title: "NuAT paper: attacks that maximise the nuclear norm too"
settings: {like: nuat-resnet18, method: nuat}
rows:
  λ = -5: {measure: {options: {weight: -5}}}
  λ = -3: {measure: {options: {weight: -3}}}
  λ = -2: {measure: {options: {weight: -2}}}
  λ = -1: {measure: {options: {weight: -1}}}
  λ = 0: {measure: {options: {weight: 0}}}
  λ = 1: {measure: {options: {weight: 1}}}
  λ = 2: {measure: {options: {weight: 2}}}
  λ = 3: {measure: {options: {weight: 3}}}
  λ = 5: {measure: {options: {weight: 5}}}
  λ = 10: {measure: {options: {weight: 10}}}
  λ = 20: {measure: {options: {weight: 20}}}
  λ = 30: {measure: {options: {weight: 30}}}
columns:
  Cross-entropy, 20 steps: {attack: "nuclear:steps=20"}
  Margin, 20 steps: {attack: "nuclear:steps=20,loss=margin"}
  Cross-entropy, 100 steps: {attack: "nuclear:steps=100,fading=true"}
  Margin, 100 steps: {attack: "nuclear:steps=100,fading=true,loss=margin"}
published:
  λ = -5: [79.93, 79.39, 52.45, 50.01]
  λ = -3: [79.52, 78.58, 52.46, 50.00]
  λ = -2: [79.30, 76.19, 52.41, 49.99]
  λ = -1: [76.30, 54.60, 52.39, 50.20]
  λ = 0: [53.16, 51.17, 52.45, 50.60]
  λ = 1: [54.50, 50.92, 52.40, 50.06]
  λ = 2: [57.01, 52.33, 52.43, 49.97]
  λ = 3: [59.37, 53.70, 52.53, 50.14]
  λ = 5: [61.91, 57.26, 52.52, 50.25]
  λ = 10: [64.28, 61.82, 52.43, 50.62]
  λ = 20: [65.36, 64.26, 52.46, 50.68]
  λ = 30: [65.90, 65.01, 52.49, 50.84]
