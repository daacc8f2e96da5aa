"""torchrun -m benchmarks.surface.opt_job LAYERS STEPS: a script that knows nothing of dplab."""

import sys

import torch
from transformers import OPTConfig, OPTForCausalLM

layers, steps = map(int, sys.argv[1:])
torch.distributed.init_process_group("gloo")
shape = {"hidden_size": 64, "word_embed_proj_dim": 64, "ffn_dim": 256, "num_attention_heads": 2, "vocab_size": 2000}
model = OPTForCausalLM(OPTConfig(**shape, num_hidden_layers=layers, max_position_embeddings=32))
model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.25)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for tokens in torch.utils.data.DataLoader(torch.randint(2000, (2 * steps, 32)), batch_size=2):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
torch.distributed.barrier()
del model  # or gloo's threads outlive the interpreter, and may abort it
torch.distributed.destroy_process_group()
