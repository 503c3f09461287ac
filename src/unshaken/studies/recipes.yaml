# The papers' settings where they differ from a method's preset, which is CIFAR-10 with ResNet-18.
# A study's row takes one with `like`. Positions in schedules are shares of the run.

boundary: {model: resnet18, eps: 8/255, select_on: test}
boundary-cifar10: {like: boundary, data: cifar10}
boundary-cifar100: {like: boundary, data: cifar100}
boundary-svhn: {like: boundary, data: svhn, augment: none, lr: 0.01, parts: {attack: {size: 0.125}}}

nuat-resnet18: {data: cifar10, eps: 8/255, model: resnet18-nuat}

wrn: {data: cifar10, eps: 8/255, model: wrn-34-10-nuat}
wrn-nuat:  # up for 20 epochs, down towards 0 at 40, still from 35, and tenths from 41 and 46
  like: wrn
  method: nuat
  epochs: 55
  parts:
    schedule: {peak: 0.363636, end: 0.727273, freeze: 0.636364, drops: [0.745454, 0.836363]}
    loss: {1: {weight: {kind: ramp, points: {0: 0, 1: 4}}}}
wrn-nuat2: {like: wrn-nuat, method: nuat2}
wrn-nuat-wa:
  like: wrn
  method: nuat-wa
  epochs: 50
  parts: {schedule: {peak: 0.4}, loss: {1: {weight: {kind: ramp, points: {0: 0, 1: 3.5}}}}}
wrn-nuat2-wa: {like: wrn, method: nuat2-wa, epochs: 80}
wrn-gat:  # tenths from epochs 60 and 73
  like: wrn
  method: gat
  epochs: 85
  parts:
    schedule: {points: {0: 1, 0.705882: 0.1, 0.858823: 0.01}}
    loss: {1: {weight: {kind: stairs, moves: per-epoch, points: {0: 10, 0.858823: 40}}}}

# Hybrid: the learning rate peaks, and the weight reaches 1.4, at epoch 20.
wrn-hybrid-25: {like: wrn-nuat-wa, method: nuat-hybrid, epochs: 25}
wrn-hybrid-50: {like: wrn-nuat-wa, method: nuat-hybrid}
wrn-hybrid-60:
  like: wrn-hybrid-50
  epochs: 60
  parts:
    attack: {bar: [0.7, 1]}
    schedule: {peak: 0.333333}
    loss: {1: {weight: {kind: ramp, points: {0: 0, 0.333333: 1.4, 1: 3.5}}}}
wrn-hybrid-70:
  like: wrn-hybrid-50
  epochs: 70
  parts:
    attack: {bar: [0.9, 1]}
    schedule: {peak: 0.285714}
    loss: {1: {weight: {kind: ramp, points: {0: 0, 0.285714: 1.4, 1: 3.5}}}}
wrn-hybrid-80:
  like: wrn-hybrid-50
  epochs: 80
  parts:
    attack: {bar: [0.9, 1.1]}
    schedule: {peak: 0.25}
    loss: {1: {weight: {kind: ramp, points: {0: 0, 0.25: 1.4, 1: 3.5}}}}
wrn-hybrid-90:
  like: wrn-hybrid-50
  epochs: 90
  parts:
    attack: {bar: [0.9, 1.2]}
    schedule: {peak: 0.222222}
    loss: {1: {weight: {kind: ramp, points: {0: 0, 0.222222: 1.4, 1: 3.5}}}}
wrn-hybrid-100:
  like: wrn-hybrid-50
  epochs: 100
  parts:
    attack: {bar: [0.9, 1.2]}
    schedule: {peak: 0.2}
    loss: {1: {weight: {kind: ramp, points: {0: 0, 0.2: 1.4, 1: 3.5}}}}

# Where NuAT and NuAT-WA share a schedule, NuAT is the live weights of the same run.
mnist-nuat-wa:
  data: mnist
  eps: 0.3
  model: m-lenet
  method: nuat-wa
  val: 0.166667  # 10,000 images, of which 500 choose the epoch
  epochs: 20  # the paper gives no learning rate for MNIST, so this keeps CIFAR-10's
  parts:
    attack: {noise: 1.0}
    averaging: {decay: 0.9995}
    schedule: {peak: 0.4}
    selection: {attack: i-fgsm, steps: 40, images: 500}
    loss: {1: {weight: {kind: ramp, points: {0: 0, 1: 1}}}}

imagenet100-nuat-wa:  # up for 30 epochs
  data: imagenet100
  eps: 8/255
  model: imagenet-resnet18
  method: nuat-wa
  epochs: 110
  parts:
    optimiser: {weight_decay: 0.0001}
    schedule: {peak: 0.272727, end: 1, freeze: 1, drops: []}
    selection: {attack: pgd, steps: 20}
    loss: {1: {weight: {kind: ramp, points: {0: 0, 1: 1.5}}}}

imagenet-fbf:  # the image and batch sizes of each phase come with the data
  data: imagenet
  eps: 4/255
  model: imagenet-resnet50
  method: fbf
  epochs: 15
  lr: 0.4
  parts:
    optimiser: {weight_decay: 0.0001, decay_batch_norm: false}
    schedule: {kind: ramp, moves: per-step, points: {0: 0, 0.066667: 1, 0.4: 0.1, 0.8: 0.01, 1: 0.001}}
    selection: {attack: pgd, steps: 20}
imagenet-nuat-wa:
  like: imagenet-fbf
  method: nuat-wa
  parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 1: 1.5}}}}}
