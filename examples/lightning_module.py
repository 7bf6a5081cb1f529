"""A regressor under Lightning, with bfloat16 and gradient accumulation. One sample has no reading to average.

Needs the extra: pip install ".[lightning]"
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fxnan.integrations.lightning import FxnanCallback


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)

    def training_step(self, batch):
        readings, present, target = batch
        mean = (readings * present).sum(1) / present.sum(1)
        return nn.functional.mse_loss(self.head(mean), target)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
present = torch.ones(32, 6, 1)
present[14] = 0
loader = DataLoader(TensorDataset(torch.randn(32, 6, 4), present, torch.randn(32, 1)), batch_size=4)

model = Regressor()
trainer = lightning.Trainer(
    accelerator="cpu",
    precision="bf16-mixed",
    accumulate_grad_batches=2,
    max_epochs=1,
    callbacks=[FxnanCallback(on_fault="skip")],
    logger=False,
    enable_checkpointing=False,
    enable_model_summary=False,
    enable_progress_bar=False,
)
trainer.fit(model, loader)
print("The weights are still finite:", all(weight.isfinite().all() for weight in model.parameters()))
