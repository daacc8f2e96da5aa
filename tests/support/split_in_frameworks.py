"""Under torchrun: prints how far split_embeddings moves the weights that Lightning and Trainer train."""

import lightning
import torch
import torch.distributed as dist
import transformers

import dplab
from support import models

TOKENS = torch.randint(50, (16, 5), generator=torch.Generator().manual_seed(0))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = models.Tied(tied=False)

    def forward(self, tokens):
        return self.net(tokens)

    def training_step(self, tokens):
        """It calls itself within its own call, and more often on one rank."""
        return sum(self(tokens).square().mean() for _ in range(1 + self.global_rank)) + self.net.embed(tokens).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning(prepare):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, accumulate_grad_batches=2, **quiet
    )
    trainer.fit(model := prepare(Module()), torch.utils.data.DataLoader(TOKENS, batch_size=2))
    return model


def with_trainer(prepare):
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.1}
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", save_strategy="no", disable_tqdm=True, **batches
    )
    samples = [{"input_ids": own, "labels": own} for own in TOKENS]
    transformers.Trainer(
        model := prepare(transformers.GPT2LMHeadModel(config)), arguments, train_dataset=samples
    ).train()
    return model


differences = []
for train in (with_lightning, with_trainer):
    weights = []
    for prepare in (lambda model: model, dplab.split_embeddings):
        torch.manual_seed(0)
        weights.append(torch.nn.utils.parameters_to_vector(train(prepare).parameters()))
    differences.append((weights[0] - weights[1]).abs().max().item())
dist.barrier()
if dist.get_rank() == 1:
    print(max(differences))
dist.destroy_process_group()
