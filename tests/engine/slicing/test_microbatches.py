"""`gradcost.microbatches`, on the models and the habits of real training loops."""

import copy
import gc
import random
import warnings
from collections import ChainMap
from functools import cache
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import gradcost
from benchmarks import yardstick
from gradcost import SlicingWarning, SpecError, microbatches

pytestmark = pytest.mark.filterwarnings("error::gradcost.SlicingWarning")

LENGTHS = torch.tensor([6, 6, 6, 6, 5, 4, 2, 2])
MASK = torch.arange(6) < LENGTHS[:, None]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Linear(4, 5).double()


@pytest.fixture
def batch():
    torch.manual_seed(1)
    return torch.randn(8, 6, 4).double(), torch.randint(5, (8, 6)).masked_fill(~MASK, -100)


def loss_of(model):
    return lambda x, y: F.cross_entropy(model(x).transpose(1, 2), y)


def assert_like_the_whole(model, batch, compute_loss=None, tolerance=1e-12, **options):
    total = 0
    model.zero_grad()
    for piece in microbatches(model, batch, 4, compute_loss, **options):
        (loss := piece.loss()).backward()
        total += loss.detach()
    ours = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    whole = model(**batch).loss if compute_loss is None else compute_loss(*batch)
    whole.backward()
    expected = [whole.detach(), *(parameter.grad for parameter in model.parameters())]
    torch.testing.assert_close([total, *ours], expected, rtol=tolerance, atol=tolerance)


def test_a_slice_weighs_its_share_of_the_labels(model, batch):
    pieces = microbatches(model, list(batch), 4, loss_of(model))
    assert [piece.weight for piece in pieces] == pytest.approx([12 / 37, 12 / 37, 9 / 37, 4 / 37])
    assert torch.equal(pieces[2].batch[1], batch[1][4:6])


def test_a_slice_without_labels_weighs_nothing_and_a_short_batch_has_fewer(model, batch):
    batch[1][:2] = -100
    assert microbatches(model, batch, 4, loss_of(model))[0].loss() == 0
    assert len(microbatches(model, [tensor[-3:] for tensor in batch], 4, loss_of(model))) == 3
    assert_like_the_whole(model, batch, loss_of(model))


def test_finding_the_weights_leaves_no_tensor_for_the_collector(model, batch):
    def alive():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    microbatches(model, batch, 4, loss_of(model))
    gc.collect()
    gc.disable()
    try:
        before = alive()
        microbatches(model, batch, 4, loss_of(model))
        assert alive() == before
    finally:
        gc.enable()


SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
EXPERTS = {"num_key_value_heads": 2, "experts_implementation": "eager"}


@pytest.mark.parametrize(
    ("kind", "head", "config", "more"),
    [
        ("llama", "CausalLM", SIZES, {}),
        ("llama", "CausalLM", SIZES, {"num_items_in_batch": torch.tensor(29)}),
        ("mixtral", "CausalLM", SIZES | EXPERTS, {}),
        ("bert", "MaskedLM", SIZES, {}),
        ("bert", "SequenceClassification", SIZES, {"labels": LENGTHS % 2}),
        ("t5", "Seq2SeqLM", {"d_model": 16, "num_layers": 1, "decoder_start_token_id": 0}, {}),
    ],
)
def test_library_models_take_their_own_loss_on_padded_text(kind, head, config, more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **config)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).double().eval()
    ids = torch.randint(3, 50, (8, 6))
    batch = {
        "input_ids": ids,
        "attention_mask": MASK.long(),
        "labels": ids.masked_fill(~MASK, -100),
    }
    # They take the loss in float32.
    assert_like_the_whole(model, transformers.BatchEncoding(batch | more), tolerance=1e-5)


def test_packed_sequences_and_ctc_read_their_lengths(model, batch):
    layer = nn.GRU(4, 5, batch_first=True).double()

    def packed(x, lengths):
        output = layer(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[0]
        return rnn.pad_packed_sequence(output, True)[0].square().sum() / lengths.sum()

    def ctc(x, lengths):
        scores, ones = model(x).log_softmax(-1).transpose(0, 1), torch.ones_like(lengths)
        return F.ctc_loss(scores, ones[:, None], lengths, ones)

    assert_like_the_whole(layer, (batch[0], LENGTHS), packed)
    assert_like_the_whole(model, (batch[0], LENGTHS), ctc)


def test_a_penalty_counts_once_or_is_warned_of(model, batch):
    def penalised(reduction):
        return lambda x, y: (
            F.cross_entropy(model(x).mT, y, reduction=reduction) + model.weight.square().sum()
        )

    assert_like_the_whole(model, batch, penalised("mean"))
    with pytest.warns(SlicingWarning, match="different counts"):
        microbatches(model, batch, 4, penalised("sum"))


def test_a_loss_may_take_gradients_cache_a_mask_and_add_a_thousand_terms(model, batch):
    mask = cache(lambda size: torch.ones(size, size, dtype=torch.float64).tril_())

    def compute_loss(x, _):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad((mask(6) @ model(x)).tanh().sum(), x, create_graph=True)
        return sum([slope.square().mean()] * 1000)

    assert_like_the_whole(model, batch, compute_loss, tolerance=1e-10)


def test_noise_is_no_reason_to_warn_and_hides_no_mixing(model, batch):
    def noisy(mix):
        return lambda x, _: (model(x + torch.randn_like(x)) - mix(x)[..., :1]).square().mean()

    assert [piece.weight for piece in microbatches(model, batch, 2, noisy(abs))] == [0.5, 0.5]
    with pytest.warns(SlicingWarning, match="mixes samples"):
        microbatches(model, batch, 2, noisy(lambda x: x.flip(0)))


@pytest.mark.parametrize(
    ("layer", "words"),
    [(nn.BatchNorm1d(6), "BatchNorm"), (nn.LSTM(4, 4), "mixes samples")],
    ids=["batch norm", "a recurrent layer along the batch"],
)
def test_a_model_that_mixes_samples_is_warned_of_in_every_step(batch, layer, words):
    for _ in range(2):
        with pytest.warns(SlicingWarning, match=words):
            microbatches(layer, batch[0].float(), 4, lambda x: layer(x)[0].square().mean())


@pytest.mark.parametrize("way", ["autocast", "bfloat16", "a head of zeros", "checkpointed"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_mixing_shows_also_where_the_losss_value_hides_it(way, batch_first):
    torch.manual_seed(0)
    tokens, head = nn.Embedding(50, 16), nn.Linear(16, 50)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    model, ids = nn.Sequential(tokens, layer, nn.Dropout(), head), torch.randint(50, (16, 9))
    model.to(torch.bfloat16 if way == "bfloat16" else torch.float32)
    if way in ("a head of zeros", "checkpointed"):
        nn.init.zeros_(head.weight)

    def compute_loss(x, y):
        with torch.autocast("cpu", enabled=way == "autocast"):
            is_kept = way != "checkpointed"
            logits = model(x) if is_kept else checkpoint(model, x, use_reentrant=False)
            return F.cross_entropy(logits.mT, y)

    with warnings.catch_warnings(record=True, action="always") as caught:
        microbatches(model, (ids[:, :-1], ids[:, 1:]), 4, compute_loss)
    assert ["mixes samples" in str(w.message) for w in caught] == [True] * (not batch_first)


def test_the_trial_holds_no_activations_before_a_tied_head():
    tokens, head = nn.Embedding(8, 64), nn.Linear(64, 8)
    head.weight = tokens.weight
    model, ids = nn.Sequential(tokens, *[nn.Tanh()] * 100, head), torch.randint(8, (8, 256))
    peak_bytes = yardstick.step_peak_bytes(
        lambda: microbatches(model, (ids, ids), 8, loss_of(model))
    )
    assert peak_bytes < 100 * 256 * 64 * 4 / 4


def test_a_term_that_mixes_samples_leaves_the_main_one_its_weights(model, batch):
    def balanced(x, y):
        return loss_of(model)(x, y) + 0.01 * model(x).softmax(-1).mean((0, 1)).square().sum()

    with pytest.warns(SlicingWarning, match="mixes samples"):
        pieces = microbatches(model, batch, 4, balanced)
    assert [piece.weight for piece in pieces] == pytest.approx([12 / 37, 12 / 37, 9 / 37, 4 / 37])


def test_a_branch_on_the_output_is_warned_of_if_it_changes_the_weights(model, batch):
    def by_size(x, y):
        reduction = "mean" if model(x).abs().max() < 1e3 else "sum"
        return F.cross_entropy(model(x).mT, y, reduction=reduction)

    with pytest.warns(SlicingWarning, match="another way depending on the model's output"):
        microbatches(model, batch, 4, by_size)


@pytest.mark.parametrize(
    "kind", [transformers.BatchEncoding, ChainMap, lambda items: SimpleNamespace(**items)]
)
def test_tensors_are_cut_inside_any_mapping_and_the_users_stay_whole(model, batch, kind):
    def x_of(nest):
        return nest.x if isinstance(nest, SimpleNamespace) else nest["x"]

    nested = kind({"x": batch[0]}), batch[1]
    assert_like_the_whole(model, nested, lambda nest, y: loss_of(model)(x_of(nest), y))
    assert x_of(nested[0]) is batch[0]


def test_a_mapping_without_tensors_reaches_each_slice_as_it_is(model, batch):
    options = ChainMap({"label_smoothing": 0.1})
    pieces = microbatches(
        model, (*batch, options), 4, lambda x, y, own: F.cross_entropy(model(x).mT, y, **own)
    )
    assert [piece.batch[2] is options for piece in pieces] == [True] * 4


def test_a_loss_that_cannot_be_followed_is_warned_of_and_weighted_by_samples(model, batch):
    def native(x, _):
        (output := model(x)).data_ptr()
        return output.mean()

    with pytest.warns(SlicingWarning, match="cannot follow .* past torch's dispatcher"):
        assert [piece.weight for piece in microbatches(model, batch, 3, native)] == [
            3 / 8,
            3 / 8,
            1 / 4,
        ]


def test_a_tensor_that_the_loss_kept_is_warned_of_when_it_is_used(model, batch):
    kept = []
    microbatches(model, batch, 4, lambda x, y: kept.append(model(x).mean()) or kept[-1])
    with pytest.warns(SlicingWarning, match="reads as zeros"):
        assert kept[0].item() == 0


def test_the_model_the_batch_and_the_generators_stay_as_they_were(batch):
    model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 5)), nn.Dropout()).double()
    model.calls = 0

    def compute_loss(x, y):
        model.calls += 1
        y[y == 0] = -100
        return loss_of(model)(x.mul_(2 + random.random()), y)

    def state():
        return copy.deepcopy(
            [model.state_dict(), batch, torch.get_rng_state(), random.getstate()[1]]
        )

    before = state()
    microbatches(model, batch, 4, compute_loss)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (model.calls, model[0].weight_orig.grad) == (0, None)


def test_lazy_and_compiled_models_and_autocast_work(batch):
    lazy = nn.LazyLinear(5, dtype=torch.float64)
    for model in (lazy, torch.compile(lazy, backend="eager")):
        assert_like_the_whole(model, batch, loss_of(model))
    x, y = batch[0].bfloat16(), batch[1]
    narrow = torch.autocast("cpu")(loss_of(lazy.float()))
    assert_like_the_whole(lazy, (x, y), narrow, tolerance=2e-2)


def test_finding_the_weights_holds_far_less_than_the_whole_batch():
    model, x = nn.Linear(4, 4096), torch.randn(256, 6, 4)
    labels = torch.randint(4096, (256, 6))
    peak_bytes = yardstick.step_peak_bytes(
        lambda: microbatches(model, (x, labels), 32, loss_of(model))
    )
    assert peak_bytes < 256 * 6 * 4096 * 4 / 16


def test_finding_the_weights_makes_no_copy_of_large_targets():
    model, x, y = nn.Linear(4, 4096), torch.randn(2048, 4), torch.randn(2048, 4096)
    peak_bytes = yardstick.step_peak_bytes(
        lambda: microbatches(model, (x, y), 32, lambda x, y: F.mse_loss(model(x), y))
    )
    assert peak_bytes < y.nbytes / 16


def test_a_static_graph_is_followed_once_and_counts_each_batchs_own_labels(model, batch):
    calls = []

    def compute_loss(x, y):
        calls.append(len(x))
        return loss_of(model)(x, y)

    microbatches(model, batch, 4, compute_loss, static_graph=True)
    calls.clear()
    pieces = microbatches(model, (batch[0], batch[1].flip(0)), 4, compute_loss, static_graph=True)
    assert (calls, pieces[0].weight) == ([], pytest.approx(4 / 37))


@pytest.mark.parametrize("static_graph", [False, True])
def test_a_term_that_warms_up_from_zero_is_looked_at_once_it_counts(model, batch, static_graph):
    def compute_loss(x, _):
        return (model(x) + share * model(x).roll(1, 0)).square().mean()

    share = 0.0
    assert_like_the_whole(model, batch, compute_loss, static_graph=static_graph)
    share = 0.5
    with pytest.warns(SlicingWarning, match="mixes samples"):
        microbatches(model, batch, 4, compute_loss, static_graph=static_graph)


def test_without_that_promise_a_loss_may_change_between_steps(model, batch):
    loss_fn = nn.CrossEntropyLoss()
    for loss_fn.reduction in ("mean", "sum"):
        assert_like_the_whole(model, batch, lambda x, y: loss_fn(model(x).mT, y))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"count": 0}, SpecError, "count: should be a number of slices"),
        ({"batch": ()}, SpecError, "no inputs"),
        (
            {"batch": (torch.ones(4, 1, 4).double(), torch.full((4, 1), -100))},
            SpecError,
            "only ignored",
        ),
        ({"batch": torch.ones(4, requires_grad=True) * 2}, SpecError, "history"),
        ({"model": len}, TypeError, "takes an nn.Module"),
    ],
)
def test_bad_arguments_are_named(model, batch, change, error, words):
    given = {"model": model, "batch": batch, "count": 2, "compute_loss": loss_of(model)}
    with pytest.raises(error, match=words):
        gradcost.microbatches(**given | change)


@pytest.mark.parametrize("draw", [torch.rand, lambda size: torch.tensor(numpy.random.rand(*size))])
def test_a_count_of_random_draws_is_warned_of(model, batch, draw):
    def masked(x, _):
        mask = draw((len(x), 6, 500)) < 0.5
        return (model(x).square().sum(-1, keepdim=True) * mask).sum() / mask.sum()

    numpy.random.seed(3)
    with pytest.warns(SlicingWarning, match="random draws"):
        assert [piece.weight for piece in microbatches(model, batch, 2, masked)] == [0.5, 0.5]


def _steps_under_ddp():
    torch.manual_seed(0)
    model = nn.Linear(4, 5).double()
    model.register_buffer("count", torch.zeros(()))
    plain, wrapped = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
    batches = [(torch.randn(8, 6, 4).double(), torch.randint(5, (8, 6))) for _ in range(2)]
    batches[0][1][:4] = -100
    (sum(loss_of(plain)(*batch) for batch in batches) / 2).backward()
    for _ in range(3):
        model.zero_grad()
        with warnings.catch_warnings(action="error", category=SlicingWarning):
            pieces = microbatches(
                wrapped, batches[torch.distributed.get_rank()], 4, loss_of(wrapped)
            )
        for piece in pieces:
            piece.loss().backward()
        torch.testing.assert_close(model.weight.grad, plain.weight.grad)


def test_data_parallel_ranks_stay_in_step_although_their_labels_differ(ranks):
    ranks(2).run(_steps_under_ddp)


def test_class_weights_from_the_labels_are_right_one_sample_at_a_time_and_else_warned_of(model):
    def balanced(x, y):
        return F.cross_entropy(model(x), y, 1 / y.bincount(minlength=5).clamp(min=1).double())

    x, y = torch.randn(8, 4).double(), torch.tensor([0, 0, 0, 1, 0, 0, 0, 2])
    assert_like_the_whole(model, (x[4:], y[4:]), balanced)
    with pytest.warns(SlicingWarning, match="mixes samples"):
        microbatches(model, (x, y), 4, balanced)
