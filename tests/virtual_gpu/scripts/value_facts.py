"""What a script reads where values are real, spread or placeholders."""

import gc

import torch
from probing import answer, empty, fact, gpu
from torch import nn

from virtual_gpu import CannotPredict
from virtual_gpu.capture import values

lines = []
gpu.unknown_reads.listeners.append(lambda file, line: lines.append(line))


def scores(*shape):
    return empty(*shape, dtype=torch.float32).softmax(-1)


@fact
def host_data():
    weights = torch.zeros(3_000_000, dtype=torch.double)
    weights[-1000:] = 1
    masked = torch.full((64, 2048), 0.15).bernoulli().bool().float().mean().item()
    drawn = torch.empty(100_000).uniform_().mean().item()
    image = torch.full((3, 1024, 1024), 51, dtype=torch.uint8).div(255).mean().item()
    return [
        torch.multinomial(weights, 64, True).min().item() >= 2_999_000,
        *(round(x, 1) for x in (2 * masked, drawn, image)),
    ]


@fact
def weights_have_values():
    model, loose = nn.Linear(4096, 4096), nn.Parameter(torch.randn(4096, 4096) * 0.02)
    return [values.has_values(each) for each in (model.weight, loose, model.weight.half(), empty(4096, 4096).cpu())]


@fact
def tokens_per_expert():
    gates = scores(4096, 8)
    ways = (
        gates.topk(2)[1],
        gates.argmax(-1),
        gates.max(-1)[1],
        gates.t().argmin(0),
        gates.sort()[1][:, :2],
        gates.cpu().argmax(1),
    )
    return [sorted(set(chosen.flatten().bincount(minlength=8).tolist())) for chosen in ways]


@fact
def counted_as_floats():
    chosen, biased = scores(4096, 8).argmax(-1), (scores(4096).view(512, 8).sum(0) * torch.ones(64, 1, device="cuda"))
    small = (biased + 1e-3 * torch.arange(8, device="cuda")).argmax(-1)
    counts = torch.histc(chosen.float(), 8, 0, 7), nn.functional.one_hot(chosen, 8).float().sum(0), small.bincount()
    return [sorted(set(each.tolist())) for each in counts]


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.arange(100_000).ge(99_000).float().pow(0.75)


@fact
def a_modules_table_and_a_computed_empty_mask():
    none = empty(64, 4096)[torch.zeros(64, device="cuda") > 1]
    return [Sampler().weights.multinomial(64, True).min().item() >= 99_000, len(none)]


@fact
def sampled_tokens():
    probabilities = scores(1, 50_000)
    drawn = [probabilities.multinomial(1).item() for _ in range(20)]
    return [len(set(drawn)) > 15, 0 not in drawn, 100 < probabilities.argmax().item() < 49_900]


@fact
def real_scores_decide():
    return torch.tensor([[0.0, 3, 1], [5, 0, 1]], device="cuda").argmax(1).tolist()


@fact
def finite():
    sizes = (8, 4096, 2**22)
    return [
        [bool(test(empty(n) * scores(4096).mean())) for n in sizes]
        for test in (lambda x: x.isfinite().all(), lambda x: x.isnan().any())
    ]


@fact
def constants_like_a_large_tensor():
    return empty(4096, 4096).new_ones(3).tolist()


@fact
def kept_alive_by_a_read():
    def step():
        large = scores(4096, 4096)
        return large.mean().item(), torch.rand(4096)

    gc.disable()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.memory_allocated() - before


def change_of(x):
    return x.abs().mean().item()


@fact
def lines_that_act():
    del lines[:]
    loss, known = scores(4096).mean() * 2, torch.ones(4, device="cuda").sum()
    print(f"{loss:.3f}", loss.item())
    for acts in (lambda: scores(8) if torch.isnan(loss) else None, lambda: scores(8) if known > 1 else None):
        acts()
    quiet = len(lines)
    if change_of(loss) < 1:
        scores(8)
    (scores(64, 64).sum(1) > 0).nonzero()
    loss.fill_(3)
    if loss > 1:
        scores(8)
    return [quiet, len(lines)]


def is_noticed(choose):
    """Whether a shape that follows from the choice is reported."""
    del lines[:]
    gpu.unknown_reads._told.clear()
    (choose() == 1).nonzero()
    return bool(lines)


def first_two(options):
    return torch.arange(options, device="cuda") < 2


@fact
def masked_choices():
    def assigned():
        logits = scores(4, 5001)
        logits[:, 2:] = -torch.inf
        return logits.softmax(-1).multinomial(1)

    def allowed():
        mask = torch.full((5002,), -torch.inf, device="cuda")
        mask[torch.arange(2, device="cuda")] = 0
        return (scores(4, 5002) + mask).argmax(-1)

    ways = (
        lambda: scores(4096, 9).masked_fill(first_two(9), -torch.inf).softmax(-1).topk(2)[1],
        lambda: torch.where(first_two(10), scores(4096, 10), -1e9).argmax(-1),
        lambda: (scores(4096, 11) + first_two(11).float().log()).argmax(-1),
        lambda: (scores(4, 5003) + torch.arange(5003).lt(2).float().log().cuda()).argmax(-1),
        lambda: (scores(4096, 12).mean(0) + first_two(12).float().log()).softmax(-1).multinomial(1),
        assigned,
        allowed,
    )
    return list(map(is_noticed, ways))


@fact
def filtered_choices():
    def top_k():
        logits = scores(4, 5004)
        logits[logits < logits.topk(50)[0][:, -1:]] = -torch.inf
        return logits.softmax(-1).multinomial(1)

    def sparse_gates():
        gates = scores(4096, 13)
        best, chosen = gates.topk(2)
        torch.full_like(gates, -torch.inf).scatter(-1, chosen, best)
        return scores(4096, 13).topk(2)[1]

    return list(map(is_noticed, (top_k, sparse_gates)))


@fact
def draws_and_uploads():
    ways = (
        lambda: scores(64, 64).bernoulli(),
        lambda: torch.full((64, 2048), 0.15, device="cuda").bernoulli(),
        lambda: empty(64, 2048, dtype=torch.bool).bernoulli_(scores(64, 2048)),
        lambda: torch.ones(64, 2048).cuda().mean(1),
        lambda: torch.ones(64, 2048).cuda().cpu().mean(1),
    )

    def is_noticed_or_refused(way):
        try:
            return is_noticed(way)
        except CannotPredict:
            return True

    return list(map(is_noticed_or_refused, ways))


answer()
