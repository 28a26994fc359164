"""An LSTM that takes its steps one by one in Python, so that each can be recomputed."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn


class UnrolledLSTM(nn.Module):
    """Classifies `(batch, steps, input_size)` by its last state. An image's steps are its rows."""

    def __init__(
        self,
        input_size: int = 256,
        hidden_size: int = 256,
        num_layers: int = 2,
        *,
        num_classes: int = 10,
    ) -> None:
        super().__init__()
        if min(input_size, hidden_size, num_layers, num_classes) < 1:
            raise ValueError("The sizes, num_layers and num_classes must be at least 1.")
        sizes = [input_size] + [hidden_size] * (num_layers - 1)
        self.cells = nn.ModuleList(nn.LSTMCell(size, hidden_size) for size in sizes)
        self.classifier = nn.Linear(hidden_size, num_classes)

    def forward(self, sequences: Tensor) -> Tensor:
        if sequences.dim() == 4:
            sequences = sequences.transpose(1, 2).flatten(2)
        if sequences.dim() != 3 or not sequences.shape[1]:
            raise ValueError(
                f"UnrolledLSTM takes (batch, steps, features), not {tuple(sequences.shape)}."
            )
        states: list[Any] = [None] * len(self.cells)
        for signal in sequences.unbind(1):
            for layer, cell in enumerate(self.cells):
                signal, _ = states[layer] = cell(signal, states[layer])
        logits: Tensor = self.classifier(signal)
        return logits
