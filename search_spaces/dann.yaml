lr: {low: 0.003, high: 0.1, log: true}
augment: {low: 0, high: 1.5}
dropout: {low: 0, high: 0.6}
alpha: {low: 0.1, high: 3, log: true}
tau: {low: 0.5, high: 0.99}  # for self-training
