"""Fits layers to frozen features with an L2 penalty on the distance from their initial weights (L2-SP)."""

import copy
import math
from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, nn

PENALTIES = (100, 30, 10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)  # weights of the squared distance
EARLY_STOPPING_PATIENCE = 2  # penalties without a lower validation loss, after which the search stops
MAX_ITERATIONS = 20  # for each penalty; each fit is warm-started from the previous one

type LossTerms = Callable[[], Iterable[Tensor]]  # yields the summands of a loss, so that one is in memory at a time


def fit_regularized(
    layers: nn.Module, unpenalized: Collection[Tensor], train_loss: LossTerms, validation_loss: LossTerms
) -> float:
    """Fit `layers` in place to `train_loss`, and return the penalty that gave the lowest `validation_loss`.

    The `unpenalized` parameters are the output biases, because a site's prevalence differs from the parent's.
    """
    unpenalized_ids = {id(parameter) for parameter in unpenalized}
    penalized = [
        (parameter, parameter.detach().clone())
        for parameter in layers.parameters()
        if id(parameter) not in unpenalized_ids
    ]
    best_loss, best_index, best_weights = math.inf, 0, copy.deepcopy(layers.state_dict())
    for index, penalty in enumerate(PENALTIES):
        _minimize_loss(layers, train_loss, penalized, penalty)
        with torch.no_grad():
            loss = sum(term.item() for term in validation_loss())
        if loss < best_loss:
            best_loss, best_index, best_weights = loss, index, copy.deepcopy(layers.state_dict())
        elif index - best_index >= EARLY_STOPPING_PATIENCE:
            break
    layers.load_state_dict(best_weights)
    layers.zero_grad()
    return PENALTIES[best_index]


def compute_mean_and_scale(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the scale that standardise `features` along the first axis.

    On standardised features, a penalty has the same effect for every backbone, and L-BFGS converges quickly.
    """
    deviation, mean = torch.std_mean(features, dim=0)
    return mean, deviation + 0.01 * deviation.mean() + 1e-12


@torch.no_grad()
def fold_input_transform(layer: nn.Linear, shift: Tensor, scale: Tensor) -> None:
    """Change `layer` in place so that its output for z is its previous output for `shift` + `scale` * z."""
    layer.bias.add_(layer.weight @ shift)
    layer.weight.mul_(scale)


def _minimize_loss(
    layers: nn.Module, loss: LossTerms, penalized: list[tuple[nn.Parameter, Tensor]], penalty: float
) -> None:
    optimizer = torch.optim.LBFGS(
        layers.parameters(), max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def evaluate_objective() -> float:
        optimizer.zero_grad()
        distances = [(parameter - initial_value).square().sum() for parameter, initial_value in penalized]
        penalty_term = penalty * torch.stack(distances).sum()
        torch.autograd.backward(penalty_term)
        total = penalty_term.item()
        for term in loss():
            torch.autograd.backward(term)
            total += term.item()
        return total

    optimizer.step(evaluate_objective)  # type: ignore[no-untyped-call]
