"""jax_sn's study: what a transport sweep costs, alone and with its gradient in the cross sections."""

import torch

from dryfit import LinearOperator, OperatorAnalysis, OperatorThetaParametrised, operators

CELLS = 20_000


class ByCrossSection(OperatorThetaParametrised):
    """The cross sections are on the diagonal. The other bands stay as they are."""

    @staticmethod
    def theta_base(operator: LinearOperator) -> torch.Tensor:
        return operator.parameters[0]

    @staticmethod
    def reconstruct_operator(operator: LinearOperator, theta: torch.Tensor) -> LinearOperator:
        return operators.with_parameters(operator, [theta, *operator.parameters[1:]])


if __name__ == "__main__":
    # Upwind differences: each cell absorbs some of the flux, and hands the rest on.
    sweep = operators.tridiagonal(1 + torch.rand(CELLS), -torch.ones(CELLS - 1), torch.zeros(CELLS - 1))
    for method in ("mv", "inv"):
        print(method, OperatorAnalysis.analyze_memory(sweep, method))
        memories = ByCrossSection.analyze_grad_memory(sweep, method)
        times = ByCrossSection.analyze_grad_timing(sweep, method, n_samples=10, ignore_n=1)
        for label, memory, seconds in zip(("summed", "with gradient"), memories, times, strict=True):
            print(f"  {label:14}{memory['peak']:6.2f} MB{seconds * 1e3:8.2f} ms")
