title: "NuAT paper: the weight of the nuclear norm, in the attack, the loss and both"
settings: {like: nuat-resnet18, method: nuat}
columns:
  Clean:
  GAMA-100: {attack: gama}
figures:
  - {title: Accuracy against the final λ, columns: [Clean, GAMA-100]}
notes:
  - The paper gives these as plots, and prints only the values shown here.
tables:
  λ of the attack, with 5 in the loss:
    settings: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 5}}}}}}
    rows:
      3: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 3}}}}}
      3.5: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 3.5}}}}}
      4: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 4}}}}}
      4.5: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 4.5}}}}}
      5: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 5}}}}}
      5.5: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 5.5}}}}}
      6: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 6}}}}}
      6.5: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 6.5}}}}}
      7: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 7}}}}}
    published: {6.5: [81.11, 49.66]}
  λ of the loss, with 5 in the attack:
    settings: {parts: {attack: {weight: {kind: ramp, points: {0: 0, 0.9: 5}}}}}
    rows: &in_the_loss
      3: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 3}}}}}}
      3.5: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 3.5}}}}}}
      4: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 4}}}}}}
      4.5: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 4.5}}}}}}
      5: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 5}}}}}}
      5.5: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 5.5}}}}}}
      6: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 6}}}}}}
      6.5: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 6.5}}}}}}
      7: {parts: {loss: {1: {weight: {kind: ramp, points: {0: 0, 0.9: 7}}}}}}
  λ of both:
    rows: *in_the_loss
    published: {4.5: [81.01, 49.46]}
