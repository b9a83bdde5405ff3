"""With this directory on PYTHONPATH, a run saves a checkpoint every second."""

from trainables import config

config.CHECKPOINT_SECONDS = 1
