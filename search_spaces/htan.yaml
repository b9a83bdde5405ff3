# The ranges are this project's. Each contains the paper's value, if it specifies one.
lr: {low: 0.001, high: 0.1, log: true}
augment: {low: 0, high: 1.5}
dropout: {low: 0, high: 0.6}
alpha: {low: 0.1, high: 3, log: true}
beta: {low: 0.001, high: 1, log: true}
orth: {low: 0.001, high: 1, log: true}
order: {low: 1, high: 8}
rank: {low: 4, high: 32, log: true}
tau: {low: 0.5, high: 0.99}  # for self-training
