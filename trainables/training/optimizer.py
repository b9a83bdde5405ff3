"""SGD and AdamW for adversarial training, in which each loss updates only some of the modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from trainables.method import Method, Move

MOMENTUM = 0.9
ADAMW_BETA2, ADAMW_EPSILON = 0.999, 1e-8


class Optimizer:
    """The `update` argument of `Method.step`.

    It uses the functional optimizers, because the classes import the compiler, which takes 2 s.
    """

    def __init__(self, method: Method) -> None:
        self.method = method
        self.lr = torch.tensor(method.settings.lr, device=method.network.classifier.weight.device)
        # For each child of the method, its parameters by (lr multiplier, weight decay multiplier).
        self.groups: dict[nn.Module, dict[tuple[float, float], list[nn.Parameter]]] = {}
        for module in method.children():
            groups = self.groups[module] = {}
            for submodule in module.children() if module is method.network else [module]:
                groups.setdefault(method.pace(submodule), []).extend(submodule.parameters())
        self.momentum_buffers = {param: torch.zeros_like(param) for param in method.parameters()}
        self.uses_adamw = method.settings.get_builtin("optimizer") == "adamw"
        adamw_params = list(method.parameters()) if self.uses_adamw else []
        self.second_moments = {param: torch.zeros_like(param) for param in adamw_params}
        self.step_counts = {param: self.lr.new_zeros(()) for param in adamw_params}
        self.params = {module: list(module.parameters()) for module in method.children()}

    def get_state_tensors(self) -> list[Tensor]:
        """Return the optimizer's state, in checkpoint order."""
        states = self.momentum_buffers, self.second_moments, self.step_counts
        return [tensor for state in states for tensor in state.values()]

    def __call__(self, *moves: Move) -> None:
        """Compute the gradients of all `moves`, then update their modules."""
        with torch.autocast(moves[0].loss.device.type, enabled=False):
            for move in moves:
                params = [param for module in move.modules for param in self.params[module]]
                if params := [param for param in params if param.requires_grad]:
                    move.loss.backward(inputs=params, retain_graph=move is not moves[-1])
            for move in moves:
                for module in move.modules:
                    self._update_parameters(module)

    @torch.no_grad()
    def _update_parameters(self, module: nn.Module) -> None:
        settings = self.method.settings
        for (lr_multiplier, decay_multiplier), group in self.groups[module].items():
            # Frozen blocks and the unused head of a timm model have no gradient.
            if not (params := [param for param in group if param.grad is not None]):
                continue
            tensors: list[Any] = [
                params,
                [param.grad for param in params],
                [self.momentum_buffers[param] for param in params],
            ]
            options: dict[str, Any] = {
                "lr": self.lr * lr_multiplier,
                "weight_decay": settings.weight_decay * decay_multiplier,
                "fused": True,
                "maximize": False,
            }
            if self.uses_adamw:
                tensors += [[self.second_moments[param] for param in params], []]
                tensors += [[self.step_counts[param] for param in params]]
                options |= {"beta1": MOMENTUM, "beta2": ADAMW_BETA2, "eps": ADAMW_EPSILON}
                adamw(*tensors, **options, amsgrad=False)
            else:
                sgd(*tensors, **options, momentum=MOMENTUM, nesterov=settings.nesterov, dampening=0)
            for param in params:
                param.grad = None
