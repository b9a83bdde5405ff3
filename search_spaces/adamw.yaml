# Overrides the space when AdamW trains a backbone, because the other ranges are for SGD.
scratch:
  lr: {low: 0.0001, high: 0.01, log: true}
pretrained:
  lr: {low: 0.000003, high: 0.0003, log: true}
