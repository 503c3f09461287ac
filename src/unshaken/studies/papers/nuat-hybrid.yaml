title: "NuAT paper: Hybrid NuAT by length of training"
rows:
  50 epochs: {like: wrn-hybrid-50}
  60 epochs: {like: wrn-hybrid-60}
  70 epochs: {like: wrn-hybrid-70}
  80 epochs: {like: wrn-hybrid-80}
  90 epochs: {like: wrn-hybrid-90}
  100 epochs: {like: wrn-hybrid-100}
columns:
  Net epochs: {metric: net_epochs}
  Clean, live: {live: true}
  GAMA-100, live: {attack: gama, live: true}
  Clean, averaged:
  GAMA-100, averaged: {attack: gama}
published:
  50 epochs: [55, 84.58, 51.93, 84.41, 53.69]
  60 epochs: [66, 86.29, 49.86, 84.93, 54.28]
  70 epochs: [88, 86.65, 52.05, 85.31, 54.79]
  80 epochs: [112, 87.19, 50.85, 85.4, 55.35]
  90 epochs: [137, 86.18, 51.47, 85.43, 55.18]
  100 epochs: [153, 86.39, 51.34, 85.83, 55.13]
