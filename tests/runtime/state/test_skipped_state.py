"""A run with a skipped batch ends bit for bit like the run without that batch, or fxnan raises and says why not."""

import contextlib
from collections import deque

import pytest
import torch
from torch import nn
from torch.ao import quantization

import fxnan

pytestmark = pytest.mark.filterwarnings("ignore")
GOOD = [torch.linspace(0.2, 0.8, 12).view(4, 3).roll(shift, 1) + shift for shift in range(3)]
BAD = torch.zeros(4, 3)


def rebound(self, new):
    self.average = 0.9 * self.average + 0.1 * new


def through_data(self, new):
    self.average.data = 0.9 * self.average + 0.1 * new


def in_place(self, new):
    self.average.lerp_(new, 0.1)


def codebook(self, new):
    self.codebook.lerp_(new, 0.1)


def plain_attribute(self, new):
    self.plain = 0.9 * self.plain + 0.1 * new


def attribute_in_place(self, new):
    self.plain.lerp_(new, 0.1)


def set_at_first(self, new):
    self.later = new if self.later is None else 0.9 * self.later + 0.1 * new


def in_a_dict(self, new):
    self.table["inner"]["mean"] = 0.9 * self.table["inner"]["mean"] + 0.1 * new


def in_a_queue(self, new):
    self.queue.append(new)


def in_an_embedding(self, new):
    self.embedding.weight.data.lerp_(new, 0.1)


def counted(self, new):
    self.count = self.count + 1


def observed(self, new):
    self.observer(new)


class Logs(nn.Linear):
    def __init__(self, keep=in_place, size=1):
        torch.manual_seed(0)
        super().__init__(3, 3)
        self.keep = keep
        self.register_buffer("average", torch.ones(size, 3))
        self.register_buffer("count", torch.tensor(0))
        self.shown = torch.ones(3).expand(2, 3)
        self.embedding = nn.Embedding.from_pretrained(torch.ones(2, 3))
        self.plain, self.later, self.queue = torch.ones(size, 3), None, deque(maxlen=2)
        self.table, self.observer = {"inner": {"mean": torch.ones(3)}}, quantization.MovingAverageMinMaxObserver()
        self.codebook = nn.Parameter(torch.ones(size, 3), requires_grad=False)

    def forward(self, x):
        features = super().forward(x.log())
        self.keep(self, features.detach().mean(0))
        return features.square().mean()


def plain_loop(model, step, make, batches):
    optimizer = make([model.weight, model.bias])
    for batch in batches:
        optimizer.zero_grad()
        step(batch).backward()
        optimizer.step()


def master_copies(model, step, make, batches):
    weights = [model.weight, model.bias]
    masters = [each.detach().double().requires_grad_() for each in weights]
    optimizer = make(masters)
    for batch in batches:
        model.zero_grad()
        step(batch).backward()
        for master, weight in zip(masters, weights, strict=True):
            master.grad = weight.grad.double()
        optimizer.step()
        with torch.no_grad():
            for master, weight in zip(masters, weights, strict=True):
                weight.copy_(master)


def masters_in_two_optimizers(model, step, make, batches):
    weights = [model.weight, model.bias]
    masters = [each.detach().clone().requires_grad_() for each in weights]
    optimizers = [make([each]) for each in reversed(masters)]
    for batch in batches:
        model.zero_grad()
        step(batch).backward()
        for master, weight in zip(masters, weights, strict=True):
            master.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        with torch.no_grad():
            for master, weight in zip(masters, weights, strict=True):
                weight.copy_(master)


def inside_backward(model, step, make, batches):
    optimizers = {weight: make([weight]) for weight in (model.weight, model.bias)}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda w: (optimizers[w].step(), optimizers[w].zero_grad())[0])
    for batch in batches:
        step(batch).backward()


OPTIMIZERS = [lambda w: torch.optim.SGD(w, 0.01, momentum=0.9), torch.optim.AdamW, torch.optim.RMSprop]


def train(entry, model, loop, make, batches, guard=None):
    """Runs that are given the same `guard` share their compiled graphs."""
    if guard is None:
        torch.compiler.reset()
        guard = fxnan.Guard(compiler="aot_eager", on_fault="skip")
    compiled = {"guard": model, "guarded function": lambda x: model(x)}
    step = torch.compile(compiled[entry], backend=guard) if entry in compiled else model
    blocks = {"watch": fxnan.watch, "run": fxnan.run}
    with blocks[entry](on_fault="skip") if entry in blocks else contextlib.nullcontext():
        loop(model, step, make, batches)
    return state_of(model)


def state_of(model):
    return model.state_dict() | {name: getattr(model, name) for name in ("plain", "later", "queue", "table")}


ENTRIES = ["guard", "guarded function", "watch", "run"]
KEEPS = [in_place, rebound, through_data, codebook, plain_attribute, attribute_in_place, set_at_first, in_a_dict]
KEEPS += [in_a_queue, in_an_embedding, counted, observed]


@pytest.mark.parametrize("keep", KEEPS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_skipped_batch_leaves_no_trace(entry, keep, long):
    """Each form of loop meets the bad batch at each place. With `--long` it does so under each optimizer too."""
    backend = fxnan.Guard(compiler="aot_eager", on_fault="skip")
    for number, loop in enumerate([plain_loop, master_copies, inside_backward]):
        for at in range(3):
            for make in OPTIMIZERS if long else [OPTIMIZERS[(number + at) % 3]]:
                without = train(None, Logs(keep), loop, make, GOOD, backend)
                skipped = train(entry, Logs(keep), loop, make, [*GOOD[:at], BAD, *GOOD[at:]], backend)
                torch.testing.assert_close(skipped, without, rtol=0, atol=0)


@pytest.mark.parametrize("loop", [master_copies, masters_in_two_optimizers, inside_backward])
@pytest.mark.parametrize("entry", ENTRIES)
def test_each_form_of_loop_is_skipped(entry, loop):
    without = train(entry, Logs(), loop, torch.optim.Adam, GOOD[:2])
    torch.testing.assert_close(train(entry, Logs(), loop, torch.optim.Adam, [GOOD[0], BAD, GOOD[1]]), without)


@pytest.mark.parametrize("keep", [in_place, rebound, through_data, codebook])
@pytest.mark.parametrize("entry", ENTRIES)
def test_large_state_is_put_back(entry, keep):
    without = train(None, Logs(keep, size=2**15), plain_loop, torch.optim.Adam, GOOD)
    skipped = train(entry, Logs(keep, size=2**15), plain_loop, torch.optim.Adam, [*GOOD[:2], BAD, GOOD[2]])
    torch.testing.assert_close(skipped, without, rtol=0, atol=0)


@pytest.mark.parametrize("keep", [rebound, set_at_first, in_a_queue, counted])
@pytest.mark.parametrize("entry", ["watch", "run"])
def test_under_warn_the_diagnosis_leaves_the_state_as_the_step_did(entry, keep):
    plain, warned = Logs(keep), Logs(keep)
    plain(BAD)
    with getattr(fxnan, entry)(on_fault="warn"):
        warned(BAD).backward()
    torch.testing.assert_close(state_of(warned), state_of(plain), equal_nan=True)


@pytest.mark.parametrize(("keep", "name"), [(in_place, "average"), (attribute_in_place, "plain")])
def test_state_of_which_there_is_no_copy_is_named(keep, name):
    with pytest.raises(fxnan.NonFiniteError, match=f"cannot mend `{name}`"):
        train("run", Logs(keep, size=2**15), plain_loop, torch.optim.Adam, [BAD * torch.nan])


@pytest.mark.parametrize("entry", ENTRIES)
def test_the_loop_can_still_read_a_result_that_the_model_keeps(entry):
    class Keeping(Logs):
        def forward(self, x):
            self.later = super().forward(x)
            return self.later

    assert train(entry, Keeping(), plain_loop, torch.optim.Adam, [BAD])["later"] is not None


@pytest.mark.parametrize("entry", ENTRIES)
def test_an_update_that_was_taken_inside_backward_is_not_called_skipped(entry):
    class Apart(Logs):
        def forward(self, x):
            return self.bias.sum() + (x.log() @ self.weight).sum()

    with pytest.raises(fxnan.NonFiniteError, match="has already updated some weights"):
        train(entry, Apart(), inside_backward, torch.optim.Adam, [GOOD[0], BAD])


@pytest.mark.parametrize("entry", ENTRIES)
def test_an_optimizer_of_master_weights_skips_although_its_own_gradients_are_finite(entry):
    class Apart(Logs):
        def forward(self, x):
            return self.bias.square().sum() + (x.log() @ self.weight).sum()

    without = train(entry, Apart(), masters_in_two_optimizers, torch.optim.Adam, GOOD[:2])
    skipped = train(entry, Apart(), masters_in_two_optimizers, torch.optim.Adam, [GOOD[0], BAD, GOOD[1]])
    torch.testing.assert_close(skipped, without, rtol=0, atol=0)


@pytest.mark.parametrize("trained", [0, 2])
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_layer_that_no_optimizer_holds_does_not_take_the_statistics_back_to_the_first_step(entry, trained):
    class Partly(nn.Sequential):
        plain = later = queue = table = None

        def forward(self, x):
            return super().forward(x.log()).square().mean()

    def loop(model, step, make, batches):
        plain_loop(model[trained], step, make, batches)

    def model():
        torch.manual_seed(0)
        return Partly(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False), nn.Linear(3, 1))

    without = train(None, model(), loop, torch.optim.Adam, GOOD[:2])
    torch.testing.assert_close(train(entry, model(), loop, torch.optim.Adam, [*GOOD[:2], BAD]), without)


def test_the_optimizer_of_another_model_is_not_taken_for_one_of_master_weights():
    abandoned, other = Logs(), nn.Linear(3, 3).double()
    with fxnan.watch(on_fault="skip"):
        abandoned(BAD).backward()
    before = other.bias.detach().clone()
    other(GOOD[0].double()).sum().backward()
    torch.optim.SGD(other.parameters(), 0.25).step()
    assert torch.equal(other.bias, before - 1)


def test_a_wider_twin_with_a_backward_of_its_own_is_not_taken_for_master_weights():
    abandoned, twin = Logs(), Logs().double()
    with fxnan.watch(on_fault="skip"):
        abandoned(BAD).backward()
        twin(GOOD[0].double()).backward()
        torch.optim.SGD([twin.weight, twin.bias], 0.25).step()
    assert not torch.equal(twin.bias.float(), abandoned.bias)


def test_a_capture_keeps_what_trains_and_says_what_it_left_out(tmp_path):
    model = Logs()
    model.base = nn.Parameter(torch.zeros(10**6), requires_grad=False)
    with (
        pytest.warns(fxnan.NonFiniteWarning, match="leaves out the frozen weights"),
        fxnan.watch(on_fault="skip", capture_dir=tmp_path, max_capture_bytes=10**6),
    ):
        model(BAD).backward()
    capture = fxnan.load_capture(tmp_path)
    assert {"weight", "bias", "average"} <= set(capture.state) and "codebook" not in capture.state
    assert capture.omitted == ("frozen weights",)


@pytest.mark.parametrize("entry", ["guard", "watch", "run"])
def test_the_observers_of_quantisation_aware_training_are_put_back(entry):
    class Quantised(Logs):
        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 1))
            self.head.qconfig = quantization.get_default_qat_qconfig("x86")
            quantization.prepare_qat(self.head, inplace=True)

        def forward(self, x):
            return super().forward(x) + self.head(x.log()).sum()

    without = train(None, Quantised(), plain_loop, torch.optim.Adam, GOOD[:2])
    skipped = train(entry, Quantised(), plain_loop, torch.optim.Adam, [GOOD[0], BAD, GOOD[1]])
    torch.testing.assert_close(skipped, without, rtol=0, atol=0)
