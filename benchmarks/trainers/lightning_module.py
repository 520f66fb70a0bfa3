"""A Lightning module that calls its parts itself, with clipping and validation."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 16))
        self.decoder = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 784))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.decoder(self.encoder(batch[0])), batch[0])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("error", nn.functional.mse_loss(self.decoder(self.encoder(batch[0])), batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
data = TensorDataset(torch.randn(3072, 784))
trainer = lightning.Trainer(max_epochs=100, accelerator="cpu", gradient_clip_val=1.0, logger=False)
trainer.fit(Autoencoder(), DataLoader(data, 256, shuffle=True), DataLoader(data, 1024))
