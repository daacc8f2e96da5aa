"""A GAN with two DDP models, two optimizers and a running average of the generator."""

import own_clock
import torch
import torch.distributed as dist
import torch.nn.functional as F
from stand_ins import Files, finish, labelled, mlp
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)

data = Files(labelled(16 * 2 * 20), ms=1)
sampler = DistributedSampler(data)
loader = DataLoader(
    data, batch_size=16, sampler=sampler, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
)
G = DDP(mlp(ms=14, inputs=8, outputs=32, depth=2))
D = DDP(mlp(ms=9, outputs=1, depth=2))
G_ema = AveragedModel(G.module, multi_avg_fn=get_ema_multi_avg_fn(0.99))
opt_g = torch.optim.Adam(G.parameters(), lr=2e-4, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(D.parameters(), lr=2e-4, betas=(0.5, 0.999))

with own_clock.training():
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for i, (real, _) in enumerate(loader):
            fake = G(torch.randn(len(real), 8))

            on_real, on_fake = D(torch.cat([real, fake.detach()])).chunk(2)
            loss_d = F.softplus(-on_real).mean() + F.softplus(on_fake).mean()
            opt_d.zero_grad()
            loss_d.backward()
            opt_d.step()

            # The discriminator is frozen here, so it has nothing to synchronize.
            D.requires_grad_(False)
            loss_g = F.softplus(-D.module(fake)).mean()
            opt_g.zero_grad()
            loss_g.backward()
            opt_g.step()
            D.requires_grad_(True)
            G_ema.update_parameters(G.module)

            if rank == 0 and i % 10 == 0:
                print(f"[{epoch}/{i}] D {loss_d.item():.3f} G {loss_g.item():.3f}")
        if rank == 0:
            torch.save(G_ema.state_dict(), "generator.pt")
own_clock.report(rank, 2 * len(loader), G, D)
finish()
