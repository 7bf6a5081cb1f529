"""The models that the benchmarks and the end-to-end tests train, each with a batch and a scalar loss."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class ResidualBlock(nn.Module):
    def __init__(self, channels_in, channels, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(channels_in, channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.shortcut = nn.Identity()
        if stride != 1:
            self.shortcut = nn.Sequential(
                nn.Conv2d(channels_in, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        out += self.shortcut(x)
        return out.relu_()


class ResNet18(nn.Module):
    """The 18-layer network of He et al. (2015), so that nothing here needs torchvision."""

    def __init__(self, classes=1000):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        )
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.blocks = nn.Sequential(*(ResidualBlock(a, b, b // a) for a, b in itertools.pairwise(widths)))
        self.fc = nn.Linear(512, classes)

    def forward(self, image):
        return self.fc(F.adaptive_avg_pool2d(self.blocks(self.stem(image)), 1).flatten(1))


class Classifier(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, image, label):
        return F.cross_entropy(self.net(image), label)


class LanguageModel(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, tokens):
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss


class Forecaster(nn.Module):
    """A small model whose loss needs guards, so that fixed costs show."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2))

    def forward(self, features, observed):
        mean, raw = self.net(features).unbind(-1)
        scale = F.softplus(raw)
        return (scale.log() + 0.5 * ((observed - mean) / scale) ** 2).mean()


class VisionTransformer(nn.Module):
    """ViT-Tiny's width and heads, from torch's own layers."""

    def __init__(self, size, layers, width=192, classes=1000):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.summary = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (size // 16) ** 2 + 1, width))
        block = nn.TransformerEncoderLayer(width, 3, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(block, layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, classes)

    def forward(self, image):
        patches = self.patches(image).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.summary.expand(len(image), -1, -1), patches], 1) + self.positions
        return self.head(self.encoder(tokens)[:, 0])


class LlamaBlock(nn.Module):
    """RMS norms, causal attention with rotary positions, and a gated feed-forward layer."""

    def __init__(self, width, head=128):
        super().__init__()
        self.head = head
        self.first_norm, self.second_norm = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        normed = self._normed(x) * self.first_norm
        heads = (
            each(normed).unflatten(2, (-1, self.head)).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        query, key, value = heads
        mixed = F.scaled_dot_product_attention(self._rotated(query), self._rotated(key), value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self._normed(x) * self.second_norm
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def _normed(self, x):
        return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    def _rotated(self, x):
        rates = 1e4 ** -torch.linspace(0, 1, self.head // 2, device=x.device)
        angles = torch.arange(x.shape[2], device=x.device)[:, None] * rates
        cos, sin, (first, second) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def gpt2(**sizes):
    from transformers import GPT2Config, GPT2LMHeadModel

    net = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
    net.loss_type = "ForCausalLM"  # or it logs that it takes this one, which breaks the graph
    return net


def resnet18_job(batch=8, size=112):
    return Classifier(ResNet18()), (torch.randn(batch, 3, size, size), torch.randint(1000, (batch,)))


def gpt2_job(batch=4, length=128, layers=4, width=256, vocabulary=8192):
    net = gpt2(n_layer=layers, n_embd=width, n_head=4, vocab_size=vocabulary)
    return LanguageModel(net), (torch.randint(vocabulary, (batch, length)),)


def vit_job(batch=4, size=224, layers=6):
    return Classifier(VisionTransformer(size, layers)), (
        torch.randn(batch, 3, size, size),
        torch.randint(1000, (batch,)),
    )


def mlp_job(batch=128):
    return Forecaster(), (torch.randn(batch, 64), torch.randn(batch))


def logits_job(batch=8, length=2048, width=768, vocabulary=128256):
    """A language model's last layer, whose result leaves the graph when the loss is not compiled."""
    return nn.Linear(width, vocabulary, bias=False), (torch.randn(batch, length, width, requires_grad=True),)


def llama_block_job(batch=4, length=2048, width=2048):
    return LlamaBlock(width), (torch.randn(batch, length, width, requires_grad=True),)
