"""Barlow Twins (Zbontar et al., 2021) as a custom method. Usage: python custom_loss.py DATA"""

import sys

import torch

import fastssl


class BarlowTwins(fastssl.LossTerm):
    redundancy_weight = 5e-3  # a hyperparameter: the paper's lambda

    def forward(self, outputs: fastssl.ForwardOutputs) -> dict[str, torch.Tensor]:
        embeddings = self.all_gather(outputs.student["global"].projections, dim=1)  # [2, global batch, D]
        variance, mean = torch.var_mean(embeddings, 1, correction=0, keepdim=True)
        first, second = (embeddings - mean) / (variance + 1e-5).sqrt()
        correlation = first.T @ second / len(first)
        diagonal = correlation.diagonal()
        return {
            "invariance": (1 - diagonal).square().sum(),
            "redundancy": self.redundancy_weight * (correlation.square().sum() - diagonal.square().sum()),
        }


if __name__ == "__main__":
    fastssl.train(data=sys.argv[1], method=BarlowTwins.configure(redundancy_weight=0.01), out="runs/barlow")
