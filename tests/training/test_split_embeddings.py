"""split_embeddings in bare scripts against plain DDP, and in the lab, the simulator and the diagnosis."""

import contextlib
import copy
import io
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import bare, hosts, models
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import dplab
from dplab.timeline.lookups import Lookups
from dplab.tracing import torch_private

VOCABULARY = 60


class Net(nn.Module):
    """`use(net, tokens)` gives the vectors that go into the body."""

    def __init__(self, head="tied", use=lambda net, tokens: net.embed(tokens), kind=nn.Embedding, **options):
        super().__init__()
        self.embed, self.position = kind(VOCABULARY, 8, **options), nn.Embedding(12, 8)
        self.body, self.use = nn.Linear(8, 8), use
        self.head = None if head == "functional" else nn.Linear(8, VOCABULARY)
        if head == "tied":
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.use(self, tokens)
        hidden += self.position(torch.arange(tokens.shape[1], device=tokens.device))
        hidden = self.body(hidden).tanh()
        return self.head(hidden) if self.head else hidden @ self.embed.weight.T


class Shifted(nn.Embedding):
    def forward(self, tokens):
        return super().forward((tokens + 7) % VOCABULARY) * 3


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens)


def hugging_face(kind):
    import transformers as hf

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    if kind == "T5":
        return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, d_kv=4, d_ff=8, decoder_start_token_id=0))
    if kind == "BERT":
        return hf.BertForMaskedLM(hf.BertConfig(**sizes, intermediate_size=8))
    if kind == "GPT-2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes))
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=8))


def language_loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1).flatten())


def train(rank, device, split, make=Net, loss=language_loss, wrap=lambda own: own, loop=(), **ddp):
    loop = {"accumulate": 1, "no_sync": True, "autocast": False, "set_to_none": True} | dict(loop)
    torch.manual_seed(rank)  # DDP must bring the ranks' weights together
    module = make().to(device)
    model = DistributedDataParallel(wrap(dplab.split_embeddings(module) if split else module), **ddp)
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5, weight_decay=0.01)
    for _ in range(4):
        for index in range(1, loop["accumulate"] + 1):
            with model.no_sync() if loop["no_sync"] and index < loop["accumulate"] else contextlib.nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=loop["autocast"]):
                    value = loss(model, (torch.rand(2, 5 + rank) ** 2 * VOCABULARY).long().to(device))
                value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(loop["set_to_none"])
    return {name: own.cpu() for name, own in module.state_dict().items()}


def twice(net, tokens):
    return net.embed(tokens) * net.embed(tokens.flip(1).int() // 2)


def reentrant(net, tokens):
    return checkpoint(lambda scale: net.embed(tokens) * scale, torch.ones((), requires_grad=True), use_reentrant=True)


def thawed(model, tokens):
    """Frozen in the first step only."""
    model.module.embed.weight.requires_grad_(model.module.body.weight.grad is not None)
    return language_loss(model, tokens)


def only_on_rank_0(net, tokens):
    return net.embed(tokens) if dist.get_rank() == 0 else torch.ones(*tokens.shape, 8, device=tokens.device)


BOTH = {
    "plain": {},
    "several lookups": {"net": {"use": twice}},
    "two forwards": {"loss": lambda model, tokens: language_loss(model, tokens) + language_loss(model, tokens // 3)},
    "no_sync": {"loop": {"accumulate": 3}},
    "accumulation without no_sync": {"loop": {"accumulate": 2, "no_sync": False}},
    "bucket views": {
        "gradient_as_bucket_view": True,
        "bucket_cap_mb": 1e-4,
        "loop": {"accumulate": 2, "set_to_none": False},
    },
    "autocast": {"loop": {"autocast": True}},
    "padding": {"net": {"padding_idx": 0, "scale_grad_by_freq": True}},
    "a subclass": {"net": {"kind": Shifted}},
    "a rank without lookups": {"net": {"use": only_on_rank_0}, "find_unused_parameters": True},
    "static_graph": {"static_graph": True},
    "checkpointed": {"net": {"use": lambda net, tokens: checkpoint(net.embed, tokens, use_reentrant=False)}},
    "a reentrant checkpoint": {"net": {"use": reentrant}},
    "inside another module": {"wrap": Outer},
}
CASES = {
    f"{head}, {name}": {key: own for key, own in case.items() if key != "net"}
    | {"make": partial(Net, head, **case.get("net", {}))}
    for head in ("tied", "untied")
    for name, case in BOTH.items()
    if (head, name) != ("tied", "a reentrant checkpoint")  # which DDP itself refuses
} | {
    "frozen at first": {
        "make": partial(Net, "untied"),
        "loss": thawed,
        "find_unused_parameters": True,
        "loop": {"set_to_none": False},
    },
    "tied by a product": {"make": partial(Net, "functional")},
    "compiled": {"wrap": lambda model: torch.compile(model, backend="eager")},
    **{
        kind: {"make": partial(hugging_face, kind), "loss": lambda model, tokens: model(tokens, labels=tokens).loss}
        for kind in ("GPT-2", "BERT", "T5", "Llama")
    },
}


def check_case(lab, case):
    plain, split = (lab.call(partial(train, split=own, **CASES[case])) for own in (False, True))
    assert list(split[0]) == list(plain[0])
    torch.testing.assert_close(split[0], plain[0], atol=3e-3 if "autocast" in case else 1e-6, rtol=0)
    torch.testing.assert_close(split[-1], split[0], atol=0, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_plain_ddps(lab, case):
    check_case(lab, case)


@pytest.mark.namespaces
def test_under_lightning_and_trainer(tmp_path):
    assert (
        float(
            hosts.torchrun(Path(__file__).parents[1] / "support" / "split_in_frameworks.py", cwd=tmp_path).split()[-1]
        )
        < 1e-6
    )


def test_on_three_ranks(lab3):
    check_case(lab3, "tied, no_sync")


def test_of_the_lookups_only_rows_are_sent_by_torchs_own_profiler(lab):
    def sent(rank, device, head):
        model = DistributedDataParallel(dplab.split_embeddings(Net(head)), bucket_cap_mb=1e-5)
        tokens = torch.tensor([[rank, 2, 2]])
        for _ in range(2):
            language_loss(model, tokens).backward()
        with torch.profiler.profile(record_shapes=True) as profile:
            language_loss(model, tokens).backward()
            time.sleep(0.05)  # gloo's thread closes its record after it has woken us
        return [nbytes for _, nbytes in bare.gloo_events(profile)]

    for head in ("tied", "untied"):
        mask, rows, layers = VOCABULARY + 12, 4 * (3 + 3) * 8, [4 * own for own in (VOCABULARY, VOCABULARY * 8, 8, 64)]
        assert lab.call(partial(sent, head=head))[0] == sorted([mask, rows, *layers])


def test_outside_ddp_it_is_the_same_model_and_can_be_copied():
    torch.manual_seed(0)
    plain, tokens = Net("untied", use=twice), torch.arange(6).view(2, 3)
    split = dplab.split_embeddings(dplab.split_embeddings(copy.deepcopy(plain)))
    split(tokens)
    torch.save(split, saved := io.BytesIO())
    for own in (
        plain,
        split,
        twin := copy.deepcopy(split),
        loaded := torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        language_loss(own, tokens).backward()
    for own in (split, twin, loaded):
        torch.testing.assert_close([p.grad for p in own.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (nn.Linear(2, 2), "found no nn.Embedding"),
        (nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 2)), "not sparse"),
        (nn.Sequential(nn.Embedding(4, 2)), "besides the untied"),
    ],
)
def test_models_that_it_cannot_help_are_refused(model, words):
    with pytest.raises(ValueError, match=words):
        dplab.split_embeddings(model)


def hooked(model, tokens):
    model.module.embed.weight.register_hook(lambda gradient: gradient * 2)
    model(tokens)


def joined(model, tokens):
    with model.join():
        model(tokens)


def regularised(model, tokens):
    (model(tokens).sum() + model.module.embed.weight.norm()).backward()


def backward_in_forward(model, tokens):
    model.module.body.register_forward_hook(lambda _, __, output: output.sum().backward())
    model(tokens)


def with_powersgd(model, tokens):
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
    model(tokens)


INEXACT = {
    "A backward inside forward": ("untied", backward_in_forward),
    "bypass powerSGD_hook": ("tied", with_powersgd),
    "A hook on embed.weight": ("tied", hooked),
    "Under join": ("tied", joined),
    "autograd.grad": ("tied", lambda model, tokens: torch.autograd.grad(model(tokens).sum(), model.parameters())),
    "outside DDP's forward": ("untied", regularised),
    "has a gradient from outside": ("untied", lambda model, tokens: model.module(tokens).sum().backward()),
    "already wrapped": ("tied", lambda model, tokens: dplab.split_embeddings(DistributedDataParallel(Net()))),
}


@pytest.mark.parametrize("words", INEXACT)
def test_what_would_not_be_exact_is_refused(lab, words):
    def refusal(rank, device):
        head, use = INEXACT[words]
        group = dist.new_group()  # it may be left in the middle of a step
        model = DistributedDataParallel(dplab.split_embeddings(Net(head)), process_group=group)
        with pytest.raises(ValueError) as caught:
            use(model, torch.arange(4).view(1, 4))
        return str(caught.value)

    assert words in lab.call(refusal)[0]


@pytest.mark.parametrize("spread", ["even", "Zipf"])
def test_the_rows_of_many_batches_follow_from_one(spread):
    generator = torch.Generator().manual_seed(0)
    chances = torch.ones(30_000) if spread == "even" else 1 / torch.arange(1, 30_001)
    tokens = torch.multinomial(chances, 16 * 2048, replacement=True, generator=generator)
    counts = tokens[:2048].unique(return_counts=True)[1]
    seen = Lookups(0, len(counts), int((counts == 1).sum()), dense=False)
    for batches in (1, 2, 16):
        assert seen.distinct_in(batches, 30_000) == pytest.approx(len(tokens[: batches * 2048].unique()), rel=0.15)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("more", [{}, {"accumulate": 3}], ids=str)
def test_the_lab_measures_it_and_the_simulator_predicts_it_both_ways(lab, tied, more):
    def all_reduces(run):
        spans = run.spans.query("kind == 'all_reduce' and rank == 0 and step == step.max()").sort_values("order")
        return list(spans["name"]), list(spans["nbytes"])

    workload, settings = models.tied(4000, 16, tied), {"bucket_cap_mb": 0.001, **more}
    plain = lab.run(workload, steps=2, **settings)
    weights = lab.state_dict()
    split = lab.run(workload, steps=2, split_embeddings=True, **settings)
    torch.testing.assert_close(lab.state_dict(), weights, atol=1e-6, rtol=0)
    assert split.buckets["parameters"].iloc[-1] == ["embed.weight"] and not split.facts.has_unused_parameters
    assert split.buckets["parameters"].iloc[0] == ["embed.weight" if tied else "head.weight"]
    assert split.buckets["nbytes"].iloc[-1] <= 2 * 8 * 16 * 4 * (1 if tied else more.get("accumulate", 1))
    for source, target in ((plain, split), (split, plain)):
        names, sizes = all_reduces(dplab.predict(source, split_embeddings=target.settings.split_embeddings))
        assert (names, sizes) == (all_reduces(target)[0], pytest.approx(all_reduces(target)[1], rel=0.1))
    assert "rows of embed.weight" in dplab.gantt(split).to_json()
    estimated = dplab.estimate(workload, step_ms=10, split_embeddings=True, **settings)
    assert estimated.buckets["parameters"].iloc[-1] == ["embed.weight"]


def test_a_recording_shows_it_and_the_diagnosis_offers_it_where_it_pays(lab, tmp_path):
    workload = models.with_slow_backward(models.tied(4000, 64), lambda net: net.blocks)

    def script(rank, device, split):
        made = workload.model()
        _, step, _ = bare.trainer(
            dplab.Workload(lambda: dplab.split_embeddings(made) if split else made, workload.data, workload.loss),
            rank,
            device,
            bucket_cap_mb=0.5,
        )
        with dplab.record(folder=tmp_path / str(split)):
            for _ in range(5):
                step()

    for split in (False, True):
        lab.call(partial(script, split=split))
    plain, split = (dplab.load(tmp_path / str(own)) for own in (False, True))
    assert split.settings.split_embeddings and split.buckets["nbytes"].iloc[-1] <= 16 * 64 * 4
    assert dplab.predict(plain, split_embeddings=True).facts.buckets[-1] == split.facts.buckets[-1]

    def fixes(run):
        return " ".join(own.fix for own in dplab.diagnose(dplab.predict(run, link=dplab.Link(gbps=0.2))))

    assert "dplab.split_embeddings(model)" in fixes(plain) and "split_embeddings" not in fixes(split)


@pytest.fixture(scope="module")
def nccl_lab():
    with dplab.Lab(2, "cuda", "nccl") as lab:
        yield lab


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu_too(nccl_lab, case):
    check_case(nccl_lab, case)


@pytest.mark.gpu
def test_backward_never_waits_for_the_gpu_and_forward_only_for_the_lookups(nccl_lab):
    def train(rank, device):
        net = dplab.split_embeddings(Net(padding_idx=0).to(device))
        net.body.register_forward_hook(lambda *_: torch.cuda._sleep(400_000_000))
        model, tokens = DistributedDataParallel(net), torch.arange(8, device=device).view(2, 4)
        torch_private.stop_logger_synchronising(model)
        for _ in range(3):
            torch.cuda.synchronize()
            loss = language_loss(model, tokens)
            forward_ended = torch.cuda.current_stream().record_event()
            loss.backward()
        return forward_ended.query()

    assert nccl_lab.call(train) == [False, False]
