"""Whole runs that fail, each written as a user would. `expect` holds what the diagnosis must say."""

import itertools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

RUNS = {}


def expect(cause, *, says=(), early=False, culprit=False, **diagnosis):
    def register(run):
        RUNS[run.__name__] = run, cause, says, early, culprit, diagnosis
        return run

    return register


def mlp(*widths, activation=nn.ReLU):
    layers = (each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), activation()))
    return nn.Sequential(*list(layers)[:-1])


def table(rows=200, columns=6):
    x = torch.randn(rows, columns)
    return x, x.sum(1, keepdim=True) / 2


def fit(model, batches, optimizer=None, loss=F.mse_loss, epochs=1):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()


def shuffled(*tensors, size=10, **options):
    return DataLoader(TensorDataset(*tensors), size, shuffle=True, **options)


@expect("data", dataset_indices=(137,), field="x", columns=(4,))
def a_hole_behind_subsets_and_persistent_workers():
    x, y = table()
    inner = Subset(TensorDataset(x, y), torch.arange(199, -1, -1))
    x[137, 4] = torch.nan
    loader = DataLoader(Subset(inner, range(0, 200, 2)), 10, shuffle=True, num_workers=2, persistent_workers=True)
    next(iter(loader))
    fit(mlp(6, 8, 1), loader)


@expect("data", dataset_indices=(215,), field="y")
def an_infinite_target_in_the_second_of_two_data_sets():
    first, second = table(), table()
    second[1][15] = torch.inf
    fit(mlp(6, 8, 1), DataLoader(ConcatDataset([TensorDataset(*first), TensorDataset(*second)]), 16, shuffle=True))


@expect("data", dataset_indices=(21,), field="frames")
def a_collate_function_that_sorts_and_pads():
    clips = [torch.randn(random.randint(3, 12), 4) for _ in range(60)]
    clips[21][1, 2] = torch.nan

    def collate(samples):
        return {"frames": nn.utils.rnn.pad_sequence(sorted(samples, key=len, reverse=True), batch_first=True)}

    model = nn.GRU(4, 4, batch_first=True)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in DataLoader(clips, 6, shuffle=True, collate_fn=collate):
        optimizer.zero_grad()
        model(batch["frames"].to(torch.float32) / 2)[0].square().mean().backward()
        optimizer.step()


@expect("data", dataset_indices=(77,), says=["`features`"], columns=(2,))
def batches_drawn_by_hand():
    features, targets = table()
    features[77, 2] = torch.inf
    model = mlp(6, 8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for rows in torch.randperm(200).split(20):
        loss = F.mse_loss(model((features[rows] - 1) / 2), targets[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@expect("data", dataset_indices=(123,))
def batches_that_are_slices():
    x, y = table()
    y[123] = 1e30
    fit(mlp(6, 8, 1), zip(x.split(16), y.split(16), strict=True))


@expect("data", dataset_indices=(), says=["row 3 of the batch"])
def a_stream_has_no_indices():
    class Stream(IterableDataset):
        def __iter__(self):
            for count in range(100):
                yield np.full(6, np.nan if count == 43 else 1, "float32"), np.ones(1, "float32")

    fit(mlp(6, 8, 1), DataLoader(Stream(), 10))


@expect("data", dataset_indices=(150,), says=["thrown off"])
def an_absurd_sample_that_takes_some_steps_to_overflow():
    x, y = table()
    y[150] = 3e7
    fit(mlp(6, 32, 32, 1), shuffled(x, y), epochs=2)


@expect("data", dataset_indices=(31,), says=["-999"])
def a_placeholder_under_a_logarithm():
    x, y = table()
    y = y.exp()
    y[31] = -999
    fit(mlp(6, 8, 1), shuffled(x, y), loss=lambda guess, y: F.mse_loss(guess, y.log()))


@expect("data", dataset_indices=(64,), says=["above 1"])
def a_label_that_bce_refuses():
    x, y = table()
    y = (y > 0).float()
    y[64] = 2
    fit(nn.Sequential(mlp(6, 8, 1), nn.Sigmoid()), shuffled(x, y, size=20), loss=nn.BCELoss())


@expect("data", dataset_indices=(9,), says=["no label but -100"])
def a_row_without_labels():
    tokens = torch.randint(20, (30, 5))
    labels = tokens.clone()
    labels[9] = -100
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    fit(model, shuffled(tokens, labels, size=1), loss=lambda logits, y: F.cross_entropy(logits.mT, y))


@expect("data", dataset_indices=(12,))
def an_augmented_sample():
    class Noisy(Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return torch.randn(6) / (index != 12), torch.zeros(1)

    fit(
        mlp(6, 8, 1), DataLoader(Noisy(), 8, shuffle=True, collate_fn=lambda all: torch.utils.data.default_collate(all))
    )


@expect("data", dataset_indices=(5,))
def inference_alone():
    x, _ = table()
    x[5, 0] = torch.nan
    model = mlp(6, 8, 3).eval()
    with torch.inference_mode():
        return [model(batch).argmax(1) for (batch,) in DataLoader(TensorDataset(x), 16)]


@expect("data", dataset_indices=(7,), field="y")
def a_validation_loss():
    x, y = table()
    y[7] = torch.nan
    model = mlp(6, 8, 1)
    fit(model, shuffled(x[100:], y[100:]))
    with torch.no_grad():
        return sum(F.mse_loss(model(x), y).item() for x, y in DataLoader(TensorDataset(x, y), 16))


@expect("data", says=["observation"])
def an_environment_that_returns_nan():
    policy = mlp(4, 8, 2)
    for step in range(50):
        observation = torch.as_tensor(np.array([0.1, np.nan if step == 30 else 0.2, 0, 1], "float32"))
        torch.distributions.Categorical(logits=policy(observation)).sample()


@expect("code", culprit=True)
def a_mask_on_the_result_of_missing_targets():
    x, y = table()
    y[torch.rand(200) < 0.3] = torch.nan

    def loss(guess, y):
        return torch.where(y.isnan(), 0, (guess - y) ** 2).mean()  # culprit

    fit(mlp(6, 8, 1), shuffled(x, y), loss=loss)


@expect("code", culprit=True)
def preparation_that_divides_by_zero():
    x, y = table()
    x[:, 3] = 1
    model = mlp(6, 8, 1)
    for features, target in shuffled(x, y):
        scaled = (features - features.mean(0)) / features.std(0)  # culprit
        F.mse_loss(model(scaled), target).backward()


@expect("code", culprit=True, dataset_indices=(44,))
def a_mask_that_is_all_padding():
    x, _ = table()
    keep = torch.ones(200, 6)
    keep[44] = 0

    def loss(out, keep):
        return ((out * keep).sum(1) / keep.sum(1)).square().mean()  # culprit

    fit(mlp(6, 6), shuffled(x, keep), loss=loss)


@expect("code", culprit=True)
def a_root_of_zero_behind_dropout():
    x, y = table()
    model = nn.Sequential(nn.Linear(6, 8), nn.Softplus(), nn.Dropout(0.002))
    fit(model, shuffled(x, y), loss=lambda out, y: out.sqrt().mean(), epochs=9)  # culprit


@expect("code", culprit=True)
def a_loss_that_a_module_keeps_as_an_attribute():
    class Sparse(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            self.penalty = out.relu().log().mean()  # culprit
            return out

    model = Sparse(6, 1)
    fit(model, shuffled(*table()), loss=lambda out, y: F.mse_loss(out, y) + model.penalty)


@expect("code", culprit=True)
def a_temperature_that_counts_down_to_zero():
    class Annealed(nn.Linear):
        left = 0

        def forward(self, x):
            self.left -= 1
            return (super().forward(x) / self.left).tanh() / self.left  # culprit

    model = Annealed(6, 1)
    model.left = 12
    fit(model, shuffled(*table()))


@expect("code", culprit=True)
def a_function_with_its_own_gradient():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(root := x.sqrt())
            return root

        @staticmethod
        def backward(context, gradient):
            return gradient / (2 * context.saved_tensors[0])  # culprit

    fit(mlp(6, 4), shuffled(*table()), loss=lambda out, y: Root.apply(out.relu() * out).mean())


@expect("code", culprit=True)
def weights_outside_any_module():
    x, y = table()
    weight = torch.ones(6, 1, requires_grad=True)
    for _ in range(200):
        (((x @ weight.sqrt()) + y) ** 2).mean().backward()  # culprit
        with torch.no_grad():
            weight -= 0.05 * weight.grad
            weight.grad.zero_()


@expect("code", culprit=True)
def the_generator_of_a_gan():
    generator, critic = mlp(4, 8, 2), mlp(2, 8, 1)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
    for step in range(20):
        fake = generator(torch.randn(16, 4)) * (10 - step)
        fake = fake / fake.norm(dim=1, keepdim=True).sqrt().clamp_min(1e-3)  # culprit
        for optimizer, loss in zip(optimizers, (lambda: critic(fake.detach()), lambda: -critic(fake)), strict=True):  # noqa: B023
            optimizer.zero_grad()
            loss().mean().backward()
            optimizer.step()


@expect("code", culprit=True)
def the_scripts_own_assertion():
    model = mlp(6, 1)
    for x, _ in shuffled(*table()):
        loss = model(x).log().mean()  # culprit
        assert loss.isfinite()


@expect("code", culprit=True)
def a_closure():
    model, (x, _) = mlp(6, 1), table()
    optimizer = torch.optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = model(x).acos().mean()  # culprit
        loss.backward()
        return loss

    optimizer.step(closure)


@expect("code", culprit=True)
def an_infinite_slope_under_a_scaler():
    model, scaler = mlp(6, 4), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x, _ in shuffled(*table()):
        optimizer.zero_grad()
        out = model(x)
        scaler.scale((out - out.detach()).square().sum().sqrt()).backward()  # culprit
        scaler.step(optimizer)
        scaler.update()


@expect("divergence", early=True, says=["learning rate of 0.5"])
def too_high_a_rate():
    model = mlp(6, 32, 32, 1, activation=nn.GELU)
    fit(model, shuffled(*table()), torch.optim.SGD(model.parameters(), 0.5), epochs=9)


@expect("divergence", early=True, says=["learning rate"])
def slow_growth_of_a_linear_model():
    model, (x, y) = nn.Linear(6, 1), table()
    rate = 1.02 / torch.linalg.eigvalsh((wide := F.pad(x, (0, 1), value=1)).T @ wide / 200).max().item()
    fit(model, [(x, y)], torch.optim.SGD(model.parameters(), rate), epochs=3000)


@expect("divergence", says=["unscaled", "fix, tried: standardise"])
def unscaled_inputs():
    x, y = table()
    fit(nn.Linear(6, 1), shuffled(x * 300 + 2000, y), epochs=3)


@expect("divergence", early=True, says=["zero_grad"])
def gradients_that_are_never_zeroed():
    model, (x, y) = mlp(6, 32, 32, 1), table()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for _ in range(500):
        F.mse_loss(model(x), y).backward()
        optimizer.step()


@expect("divergence", early=True, says=["sign"])
def a_loss_with_the_wrong_sign():
    fit(mlp(6, 8, 1), shuffled(*table()), loss=lambda out, y: -F.mse_loss(out, y), epochs=40)


@expect("divergence", early=True, says=["learning rate"])
def an_update_by_hand_that_is_too_long():
    model, (x, y) = nn.Linear(6, 1), table()
    for _ in range(500):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for weight in model.parameters():
            weight.data -= 1.5 * weight.grad


@expect("divergence", says=["learning rate"])
def a_divergence_that_overflows_float16_first():
    model = mlp(6, 32, 32, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.4)
    for x, y in itertools.chain(*[shuffled(*table())] * 9):
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x).float(), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@expect("precision", early=True, says=["bfloat16"])
def activations_that_outgrow_float16():
    model = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for step in range(400):
        x, y = table(32)
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x * 300 * 1.02**step).float(), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@expect("precision", culprit=True)
def an_epsilon_that_is_zero_in_half():
    x, y = table()

    def loss(out, y):
        return (out.relu() + 1e-8).log().float().mean() * 1e-9  # culprit

    fit(mlp(6, 2).half(), shuffled(x.half(), y), loss=loss)


@expect("optimizer", says=["learning rate is NaN"])
def a_rate_that_becomes_nan_late():
    model = mlp(6, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, (x, y) in enumerate(shuffled(*table())):
        optimizer.param_groups[0]["lr"] = 0.01 if step < 19 else float("nan")
        fit(model, [(x, y)], optimizer)


@expect("optimizer", culprit=True)
def an_update_by_hand_that_divides_by_zero():
    model, (x, y) = nn.Linear(6, 1), table()
    for step in range(20):
        model.zero_grad()
        F.mse_loss(model(x * (step < 10)), y).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad / weight.grad.norm()  # culprit


@expect("optimizer", says=["between backward()"])
def gradients_that_are_spoiled_after_backward():
    model, (x, y) = nn.Linear(6, 1), table()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(30):
        optimizer.zero_grad()
        F.mse_loss(model(x * (step < 12)), y).backward()
        model.weight.grad /= model.weight.grad.norm()
        optimizer.step()


@expect("optimizer", culprit=True)
def an_update_that_fails_in_a_calm_run_before_a_rollout():
    model, (x, y) = nn.Linear(6, 1), table()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(60):
        with torch.no_grad():
            torch.distributions.Normal(model(x), 1).sample()
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        model.bias.grad /= step != 43  # culprit
        optimizer.step()


@expect("weights", says=["optimizer's state"])
def an_optimizer_that_resumes_from_a_spoiled_state():
    model = mlp(6, 1)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.state[model[0].bias] = {
        "step": torch.tensor(9.0),
        "exp_avg": torch.ones(1),
        "exp_avg_sq": torch.ones(1) * torch.nan,
    }
    fit(model, shuffled(*table()), optimizer)


@expect("weights", says=["`0.weight`"])
def a_frozen_layer_with_a_nan():
    model = mlp(6, 8, 1)
    model[0].requires_grad_(False).weight[2, 2] = torch.nan
    fit(model, shuffled(*table()), torch.optim.SGD(model[2].parameters()))


@expect("weights", says=["running_var"])
def a_spoiled_statistic_that_only_evaluation_reads():
    model, (x, y) = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1)), table()
    model[0].running_var[1] = torch.nan
    fit(model, shuffled(x, y))
    with torch.no_grad():
        model.eval()(x)


@expect("weights", says=["initial"])
def an_initialisation_that_is_too_wide():
    model = mlp(6, *[64] * 40, 1)
    for weight in model.parameters():
        nn.init.normal_(weight)
    fit(model, shuffled(*table()))


def flaky(where):
    calls = itertools.count()

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * (torch.nan if where == "forward" and next(calls) == 12 else 1)

        @staticmethod
        def backward(context, gradient):
            return gradient * (torch.nan if where == "backward" and next(calls) == 12 else 1)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(6, 6), nn.Sequential(nn.Dropout(), nn.Linear(6, 1))

        def forward(self, x):
            hidden = Kernel.apply(self.first(x))  # culprit
            return self.last(hidden.tanh())

    fit(Net(), shuffled(*table()))


@expect("transient", culprit=True)
def a_kernel_that_fails_once_in_forward():
    flaky("forward")


@expect("transient", culprit=True)
def a_kernel_that_fails_once_in_backward():
    flaky("backward")


def miscompiling(graph, inputs):
    def run(*args):
        return [each / (each.abs().max() < 5) for each in graph(*args)]

    return run


@expect("compiler")
def a_compiler_that_is_wrong_on_large_values():
    x, y = table()
    x[100] = 90
    fit(torch.compile(mlp(6, 8, 8), backend=miscompiling), shuffled(x, y.expand(-1, 8)))


@expect("code", culprit=True)
def a_compiled_function_that_is_the_whole_step():
    model = mlp(6, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @torch.compile(backend="eager")
    def step(x, count):
        optimizer.zero_grad()
        (model(x).sum() / count).backward()  # culprit
        optimizer.step()

    for count in (3.0, 2.0, 1.0, 0.0):
        step(torch.randn(4, 6), torch.tensor(count))


class Recurrent(nn.Linear):
    def __init__(self, holder=None):
        super().__init__(6, 1)
        self.holder = lambda: holder or self
        self.holder().state = torch.tensor(5.0)
        self.inner = holder

    def forward(self, x):
        old = self.holder().state
        self.holder().state = old - 1
        return super().forward(x) / old  # culprit


@expect("code")
def a_state_that_the_step_has_replaced():
    fit(Recurrent(), shuffled(*table()))


@expect("unknown", says=["changes `state`"])
def a_state_on_one_of_pytorchs_layers_of_which_there_is_no_copy():
    fit(Recurrent(nn.Identity()), shuffled(*table()))
