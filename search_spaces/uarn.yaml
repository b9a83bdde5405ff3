# The ranges are this project's. Each contains the paper's value.
lr: {low: 0.003, high: 0.1, log: true}
augment: {low: 0, high: 1.5}
dropout: {low: 0, high: 0.6}
mu: {low: 0.01, high: 30, log: true}
lam: {low: 0.001, high: 1, log: true}
tau: {low: 0.5, high: 0.99}
alpha: {low: 10, high: 200, log: true}
beta: {low: 0.01, high: 0.99}
