# Extends every method's space for the svhn recipe: house numbers are both dark and light.
invert: {low: 0, high: 0.5}
