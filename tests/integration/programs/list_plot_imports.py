"""Load the study in argv[1], draw its plots, and print the name of every imported module."""

import sys

import tuner

tuner.load(sys.argv[1]).plots()
print(*sys.modules)
