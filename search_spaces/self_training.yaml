# Added to the space of every adaptation method. The papers' values are 1, 0 and 0.
augment_target: {low: 0, high: 1}
distort: {low: 0, high: 1.5}
nu: {low: 0, high: 2}
