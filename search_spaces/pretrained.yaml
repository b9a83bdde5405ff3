# Overrides every method's space, for the recipes that start from ImageNet weights.
lr: {low: 0.0002, high: 0.003, log: true}  # the head uses 10x this, and diverges above it
augment: {low: 0, high: 0.6}
dropout: {low: 0, high: 0.5}
schedule: [poly, inverse]  # inverse hardly decays in a short run
