format: 1
method: uarn
task: demo
recipe: digits
steps: 18
seed: 0
paper:
  lr: 0.01
  augment: 0.0
  augment_target: 1.0
  dropout: 0.5
  weight_decay: 0.0005
  nesterov: false
  batch_size: 16
  balance: false
  flip: false
  crop: 1.0
  erase: 0.0
  invert: 0.0
  grey: false
  normalise: fixed
  backbone: lenet
  weights: pretrained
  bottleneck: 0
  image_size: 28
  head_lr: 1.0
  schedule: poly
  precision: auto
  engine: auto
  mu: 0.3
  lam: 0.005
  tau: 0.95
  alpha: 100.0
  beta: 0.55
  transform: rotation
  distort: 0.0
  nu: 0.0
  threshold_ac: true
  threshold_as: true
  weigh_entropy: true
space:
  lr:
    low: 0.003
    high: 0.1
    log: true
  augment:
    low: 0.0
    high: 1.5
    log: false
  dropout:
    low: 0.0
    high: 0.6
    log: false
  mu:
    low: 0.01
    high: 30.0
    log: true
  lam:
    low: 0.001
    high: 1.0
    log: true
  tau:
    low: 0.5
    high: 0.99
    log: false
  alpha:
    low: 10.0
    high: 200.0
    log: true
  beta:
    low: 0.01
    high: 0.99
    log: false
  augment_target:
    low: 0.0
    high: 1.0
    log: false
  distort:
    low: 0.0
    high: 1.5
    log: false
  nu:
    low: 0.0
    high: 2.0
    log: false
  batch_size: 16
objective: accuracy
first_rung: 6
trials: 9
confirm: 1
command: uda-tuner uarn --steps 18 --trials 9 --confirm 1 --set batch_size=16 --workers 1 --out study
id: e13d3ea7-0942-48bf-9f3f-f7ca8d62187f
versions:
  uda-tuner: 0.1.0
  python: 3.11.7
  numpy: 2.4.6
  optuna: 5.1.0
  ray: 2.61.0
  timm: 1.1.0
  torch: 2.14.1
places: {}
chosen: {}
fingerprint: d5b528d9d5aa664b
sizes:
  source: 4500
  source_validation: 500
  target: 897
  validation: 400
  test: 500
built_in:
  lr:
    low: 0.003
    high: 0.1
    log: true
  augment:
    low: 0.0
    high: 1.5
    log: false
  dropout:
    low: 0.0
    high: 0.6
    log: false
  mu:
    low: 0.01
    high: 30.0
    log: true
  lam:
    low: 0.001
    high: 1.0
    log: true
  tau:
    low: 0.5
    high: 0.99
    log: false
  alpha:
    low: 10.0
    high: 200.0
    log: true
  beta:
    low: 0.01
    high: 0.99
    log: false
  augment_target:
    low: 0.0
    high: 1.0
    log: false
  distort:
    low: 0.0
    high: 1.5
    log: false
  nu:
    low: 0.0
    high: 2.0
    log: false
described: null
elastic: false
starts:
- lr: 0.03
  augment: 1.0
  dropout: 0.3
  mu: 0.3
  lam: 0.005
  tau: 0.9
  alpha: 100.0
  beta: 0.55
  augment_target: 0.0
  distort: 1.1
  nu: 1.0
