"""A plug-in whose training step raises for any learning rate but the default."""

from trainables.baselines.methods import SourceOnly


class Failing(SourceOnly):
    def step(self, batch, update):
        if self.settings.lr != 0.01:
            raise ValueError("injected error")
        return super().step(batch, update)
