# The initial config that a search tries after the paper's, by recipe. Omitted values are the paper's.
# These values come from the runs that docs/search.md and docs/reproduction.md describe.
digits:
  all: {lr: 0.04, augment: 0.8}
  uarn: {lr: 0.03, augment: 1, dropout: 0.3, tau: 0.9, augment_target: 0, distort: 1.1, nu: 1}
  htan: {tau: 0.9, augment_target: 0.5, distort: 1.1, nu: 1}
  dann: {tau: 0.9, augment_target: 0.5, distort: 1.1, nu: 1}
svhn:
  all: {lr: 0.02, augment: 0.6, dropout: 0.3, invert: 0.5}
  uarn: {tau: 0.9, augment_target: 0, distort: 1, nu: 1}
  htan: {tau: 0.9, augment_target: 0.5, distort: 1, nu: 1}
  dann: {tau: 0.9, augment_target: 0.5, distort: 1, nu: 1}
frozen:
  all: {lr: 0.002, temperature: 0.08, augment: 0.4, tau: 0.75, distort: 1, nu: 1, centering: 1,
    class_confusion: 1, marginal_entropy: 0.5, neighbor_consistency: 2}
  uarn: {reversal: 0.05}
  htan: {alpha: 0.05}
  dann: {alpha: 0.05}
