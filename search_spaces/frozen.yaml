# Overrides every method's space in the frozen recipe. A single value removes a hyperparameter from
# the search, and a method ignores those that it lacks.
all:
  lr: {low: 0.0003, high: 0.008, log: true}
  temperature: {low: 0.02, high: 0.2, log: true}
  augment: {low: 0, high: 2}
  dropout: {low: 0, high: 0.5}
  augment_target: 0
  # These are not in the papers, whose methods have 0 for each.
  centering: {low: 0, high: 1}
  class_confusion: {low: 0, high: 5}
  marginal_entropy: {low: 0, high: 1.5}
  neighbor_consistency: {low: 0, high: 5}
uarn:
  reversal: {low: 0.01, high: 1, log: true}  # the paper has 1
htan:
  rank: {low: 4, high: 16, log: true}
  alpha: {low: 0.01, high: 1, log: true}
dann:
  alpha: {low: 0.01, high: 1, log: true}
