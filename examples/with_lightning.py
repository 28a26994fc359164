"""Lightning. Optimizing `training_step` puts the loss under the budget too."""

import lightning
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import memfit


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = memfit.models.DenseNet(28)

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.network(images), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def build():
    return Classifier()


def train(model, budget="24MiB"):
    if budget:
        model.training_step = memfit.optimize(model.training_step, budget=budget)

    data = TensorDataset(torch.randn(30, 3, 32, 32), torch.randint(10, (30,)))
    trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(data, batch_size=8))


if __name__ == "__main__":
    train(build())
