"""Functions whose backward pass is not the derivative of their forward pass."""

import torch


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, *_):
        return a.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        return a

    @staticmethod
    def backward(ctx, gradient):
        return -gradient
